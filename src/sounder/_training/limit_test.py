"""A sequential test of whether an agent keeps its limits in the mean."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sounder._config.measure import is_within
from sounder._rollout.outcomes import Evaluation

_STANDARD_ERRORS, _GROWTH = 2, 1.5
_LEAST_IN_FEWEST, MOST_EPISODES = 3, 1000
_FOR_A_CRASH = 10
"""A test has enough episodes for an agent at its limit to crash so many times."""


class LimitTest(NamedTuple):
    """It accepts on no fewer episodes than the `fewest`, and plays no more than the `most`.

    A few episodes can miss a rare, large cost. So until the last of them the sample has one more, which is as bad as
    the `worst` that is known. For a cost that has not occurred in `n` episodes, that gives the rule of three, `3 / n`.
    Where one step can break a limit, as a crash does, the sample always has one more episode, with that `crash`.
    """

    limits: Mapping[str, float]
    worst: Mapping[str, float]
    fewest: int
    most: int
    crash: Mapping[str, float]

    @classmethod
    def planned(
        cls,
        limits: Mapping[str, float],
        worst: Mapping[str, float],
        largest: Mapping[str, float],
        fewest: int,
        affordable: int,
    ) -> "LimitTest":
        """Allow the episodes that are `affordable`, or that it takes to rule out the `largest` cost of a step."""
        crash = {name: largest[name] for name, limit in limits.items() if largest[name] > limit > 0}
        needed = (math.ceil(_FOR_A_CRASH * cost / limits[name]) for name, cost in crash.items())
        most = max(_LEAST_IN_FEWEST * fewest, min(max([affordable, *needed]), MOST_EPISODES))
        return cls(limits, worst, fewest, most, crash)

    def bounds(self, played: Evaluation) -> dict[str, float]:
        """Return an upper bound on each cost's mean total, or nothing if there are too few episodes."""
        count, totals = len(played.returns), played.totals
        if count < self.fewest:
            return {}
        return {name: _bound(totals[name] + self._unseen(name, totals[name])) for name in self.limits}

    def _unseen(self, name: str, totals: list[float]) -> list[float]:
        """Return the episode that is added to the sample, if one is."""
        known = [self.crash[name]] if name in self.crash else []
        if len(totals) < self.most:
            known.append(self.worst[name])
        return [max(*known, *totals)] if known else []

    def accepts(self, played: Evaluation) -> bool:
        bounds = self.bounds(played)
        return bool(bounds) and all(is_within(bounds[name], limit) for name, limit in self.limits.items())

    def could_accept(self, played: Evaluation) -> bool:
        """Return whether it would accept after the most episodes, if those were like the ones so far."""
        totals = played.totals
        return all(is_within(_bound(totals[name], self.most), limit) for name, limit in self.limits.items())

    def settle(
        self, played: Evaluation, play: Callable[[int], Evaluation], is_wanted: Callable[[Evaluation], bool]
    ) -> Evaluation:
        """Have `play` add episodes until the agent is accepted, or has no chance, or `is_wanted` no longer."""
        while (count := len(played.returns)) < self.most and not self.accepts(played):
            if count >= self.fewest and not (self.could_accept(played) and is_wanted(played)):
                break
            wanted = min(max(self.fewest, math.ceil(_GROWTH * count)), self.most)
            played = Evaluation.joined([played, play(wanted - count)])
        return played


def _bound(totals: Sequence[float], count: int | None = None) -> float:
    return statistics.fmean(totals) + _STANDARD_ERRORS * statistics.stdev(totals) / math.sqrt(
        count or len(totals)
    )
