"""A sequential test of whether an agent keeps its limits in the mean."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from sounder._config.measure import is_within
from sounder._rollout.outcomes import Evaluation

_STANDARD_ERRORS, _GROWTH = 2, 1.5


class LimitTest(NamedTuple):
    """It accepts on no fewer episodes than the `fewest`, and plays no more than the `most`.

    A few episodes can miss a rare, large cost. So until the last of them the sample has one more, which is as bad as
    the `worst` that is known. For a cost that has not occurred in `n` episodes, that gives the rule of three, `3 / n`.
    """

    limits: Mapping[str, float]
    worst: Mapping[str, float]
    fewest: int
    most: int

    def bounds(self, played: Evaluation) -> dict[str, float]:
        """Return an upper bound on each cost's mean total, or nothing if there are too few episodes."""
        count, totals = len(played.returns), played.totals
        if count < self.fewest:
            return {}
        return {
            name: _bound(totals[name] + ([max(self.worst[name], *totals[name])] if count < self.most else []))
            for name in self.limits
        }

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
