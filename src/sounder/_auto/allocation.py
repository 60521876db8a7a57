"""Which candidate trains next. All amounts are shares of the run's budget, and a higher score is better."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_OPENING, _ALL_OPENINGS = 0.11, 0.3
"""What each candidate gets before its scores count, and the most that they get for that together."""
_LAST_CALL, _HOME_STRETCH = 0.55, 0.65
"""After so much of the run no further candidate starts, and then no candidate gets a turn for being behind."""
_KEPT_UP, _KEPT_UP_IN_A_STALL = 0.35, 1.0
"""The least that the others get between them, for each share that the leader has had."""
_TRUST = 0.5
"""Learning curves flatten, so a forecast counts on only this much of the present rate of gain."""
_FLAT = 0.02
"""A curve has stalled if doubling its budget gained under this share of the range of all scores."""
_FEWEST_POINTS = 3


class Curve(NamedTuple):
    """What a candidate has `spent`, and its `points`: each a score after what it had spent by then.

    Its `training_return` settles ties, which are common until a greedy policy first finds a rare reward.
    """

    spent: float
    points: Sequence[tuple[float, float]]
    training_return: float = -math.inf

    def trend(self) -> tuple[float, float]:
        """Return the present score and its gain for each doubling of the budget, from a line through the later half."""
        if not (points := [point for point in self.points if point[0] > 0]):
            return self.points[-1][1] if self.points else -math.inf, 0.0
        last = points[-1][0]
        count = max(_FEWEST_POINTS, sum(spent >= last / 2 for spent, _ in points))
        doublings = [math.log2(spent / last) for spent, _ in points[-count:]]
        scores = [score for _, score in points[-count:]]
        if len(set(doublings)) < 2 or len(set(scores)) < 2:
            return scores[-1], 0.0
        gain, level = statistics.linear_regression(doublings, scores)
        return min(level, max(scores)), gain

    def promise(self, left: float) -> float:
        """Return the score to expect if this candidate gets all that is `left`."""
        level, gain = self.trend()
        return level + _TRUST * gain * math.log2(1 + max(left, 0) / self.spent) if gain > 0 else level


def leader(curves: Mapping[str, Curve], done: float) -> str:
    """Return the candidate that promises most by the end. Among equals it is the one that has had least."""

    def rank(name: str) -> tuple[float, ...]:
        curve = curves[name]
        return curve.promise(1 - done), curve.training_return, -curve.spent

    return max(curves, key=rank)


def next_turn(curves: Mapping[str, Curve], done: float) -> str:
    """Return the candidate whose turn it is, when so much of the run is `done`."""
    last = min(curves, key=lambda name: curves[name].spent)
    if done < _HOME_STRETCH and _in_opening(curves):
        return last
    first = leader(curves, done)
    least = (_KEPT_UP_IN_A_STALL if _has_stalled(curves, first) else _KEPT_UP) / max(1, len(curves) - 1)
    return last if done < _HOME_STRETCH and curves[last].spent < least * curves[first].spent else first


def in_doubt(curves: Mapping[str, Curve], done: float) -> bool:
    """Return whether to start a further candidate: even the leader has stopped gaining, and there is still time."""
    return done < _LAST_CALL and not _in_opening(curves) and _has_stalled(curves, leader(curves, done))


def _in_opening(curves: Mapping[str, Curve]) -> bool:
    return min(curve.spent for curve in curves.values()) < min(_OPENING, _ALL_OPENINGS / len(curves))


def _has_stalled(curves: Mapping[str, Curve], name: str) -> bool:
    if len(curves[name].points) <= _FEWEST_POINTS:
        return False
    scores = [score for curve in curves.values() for _, score in curve.points]
    return curves[name].trend()[1] <= _FLAT * (max(scores) - min(scores))
