"""A candidate's learning curve: where it stands, how fast it gains, and how sure those two are."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

FEWEST_POINTS = 3
_POINTS_FOR_THE_NOISE = 12
_TRUST = 0.5
"""Learning curves flatten, so a forecast counts on only this much of the present rate of gain."""

Points = Sequence[tuple[float, float]]
"""Each is a share of the run's budget that a candidate had spent, and its score by then."""


class Trend(NamedTuple):
    """The present score and its gain for each doubling of the budget, with their standard errors."""

    level: float
    gain: float = 0.0
    level_error: float = 0.0
    gain_error: float = 0.0


class Curve(NamedTuple):
    """What a candidate has `spent`, its scores, and the mean return of the `training` episodes of each turn.

    Its latest `training_return` settles ties, which are common until a greedy policy first finds a rare reward.
    """

    spent: float
    points: Points
    training_return: float = -math.inf
    training: Points = ()

    def trend(self) -> Trend:
        return trend(self.points)

    def promise(self, left: float) -> tuple[float, float]:
        """Return the score to expect if this candidate gets all that is `left`, and its standard error."""
        line = self.trend()
        ahead = _TRUST * math.log2(1 + max(left, 0) / self.spent) if self.spent else 0.0
        return line.level + ahead * max(line.gain, 0), line.level_error + ahead * line.gain_error


def trend(points: Points, since: float = 0.5) -> Trend:
    """Fit a line to the scores against the logarithm of the budget, from this share of the last point's budget on."""
    if not (trained := [point for point in points if point[0] > 0]):
        return Trend(points[-1][1] if points else -math.inf)
    last = trained[-1][0]
    count = max(FEWEST_POINTS, sum(spent >= since * last for spent, _ in trained))
    doublings = [math.log2(spent / last) for spent, _ in trained[-count:]]
    scores = [score for _, score in trained[-count:]]
    if len(set(doublings)) < 2 or len(set(scores)) < 2:
        return Trend(scores[-1])
    gain, level = statistics.linear_regression(doublings, scores)
    noise, middle = _noise([score for _, score in trained]), statistics.fmean(doublings)
    gain_error = noise / math.hypot(*(each - middle for each in doublings))
    level_error = math.hypot(noise / math.sqrt(len(scores)), middle * gain_error)
    return Trend(min(level, max(scores)), gain, level_error, gain_error)


def _noise(scores: Sequence[float]) -> float:
    """Return the standard error of one score, from how far each lies from the mean of its two neighbours.

    That covers both the luck of the episodes and the wavering of the policy, and a steady gain adds nothing to it.
    """
    latest = scores[-_POINTS_FOR_THE_NOISE:]
    bends = [abs(a - 2 * b + c) for a, b, c in zip(latest, latest[1:], latest[2:], strict=False)]
    # Under Gaussian noise with a deviation of 1, a bend has a variance of 6.
    return statistics.fmean(bends) / math.sqrt(6 * 2 / math.pi) if bends else 0.0
