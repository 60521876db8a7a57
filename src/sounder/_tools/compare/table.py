"""The result of a comparison."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sounder._config.measure import Measure, is_within
from sounder._tools.arena import Arena
from sounder._tools.compare.scores import Interval, Scores, combined
from sounder._tools.limits import against, excess, is_surely_within
from sounder.errors import _unknown


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It prints as a table, with the best player first.

    Attributes:
        limits: For each player, the limits that it is held to.
        ratings: Each player's Elo rating in a game with opponents. It is otherwise empty.
        notes: The remarks under the table.
    """

    _scores: Mapping[str, Scores]
    _totals: Mapping[str, Mapping[str, Scores]]
    _measure: Measure
    _arena: Arena
    _seeds: range
    limits: dict[str, dict[str, float]]
    ratings: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def env_kwargs(self) -> dict[str, Any]:
        """The arguments that the environment was made with."""
        return dict(self._arena.kwargs)

    @property
    def means(self) -> dict[str, float]:
        """Each player's mean of the measure, over its seeds and the episodes. It is NaN if no episode had it."""
        return {name: scores.mean for name, scores in self._scores.items()}

    @property
    def totals(self) -> dict[str, dict[str, float]]:
        """For each player, an episode's mean sum of each quantity that has a limit."""
        return {name: {key: each[name].mean for key, each in self._totals.items()} for name in self._scores}

    @property
    def within_limits(self) -> dict[str, bool]:
        """Whether each player's totals are within its limits."""
        return {name: self._excess(name) == 0 for name in self._scores}

    @property
    def ranking(self) -> list[str]:
        """The players by their means, the best first. Those that break a limit come last, by how far they do."""
        means, sign = self.means, self._measure.sign
        return sorted(
            means, key=lambda x: (self._excess(x), math.inf if math.isnan(means[x]) else -sign * means[x])
        )

    @property
    def best(self) -> str | None:
        """The player with the best mean among those within their limits, or None if there is none."""
        first = self.ranking[0]
        return first if self.within_limits[first] and not math.isnan(self.means[first]) else None

    def interval(self, name: str) -> Interval:
        """Return `(mean, low, high)`: a player's mean, with its 95% interval over episodes and seeds."""
        return self._of(name).interval()

    def difference(self, first: str, second: str) -> Interval:
        """Return `(mean, low, high)`: the first player's mean less the second's, with its 95% interval.

        Episodes are paired. For a player with several seeds, the interval also allows for how those differ.
        """
        return combined([self._of(first), self._of(second)], [1, -1]).interval()

    def to_dict(self) -> dict[str, Any]:
        """Return all of this in a form that JSON can hold. A number that is unknown is None."""
        players = {
            name: _known(self.interval(name))
            | {"seeds": self._seed_count(name), "rating": self.ratings.get(name), "totals": self.totals[name]}
            | {"limits": self.limits[name], "within_limits": self.within_limits[name]}
            | {"differences": {x: _known(self.difference(name, x)) for x in self.ranking if x != name}}
            for name in self.ranking
        }
        return {
            "env": self._arena.name,
            "env_kwargs": self.env_kwargs,
            "episodes": len(self._seeds),
            "seed": self._seeds.start,
            "measure": self._measure.column,
            "lower_is_better": self._measure.sign < 0,
            "best": self.best,
            "players": players,
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        ranking, top = self.ranking, self.ranking[0]
        title = self._measure.column.removeprefix("eval_") + (
            " (lower is better)" if self._measure.sign < 0 else ""
        )
        digits = _digits(list(self.means.values()))
        columns = {"player": ranking}
        if any(self._seed_count(name) > 1 for name in ranking):
            columns["seeds"] = [str(self._seed_count(name)) for name in ranking]
        columns[title] = [_with_margin(self.interval(name), digits) for name in ranking]
        if len(ranking) > 1:
            gaps = [_with_margin(self.difference(name, top), digits, "+") for name in ranking[1:]]
            columns[f"difference from {top}"] = ["", *gaps]
        if self.ratings:
            columns["Elo"] = [f"{round(self.ratings[name]):,}" for name in ranking]
        for key, each in self._totals.items():
            own = _digits([scores.mean for scores in each.values()])
            columns[f"total {key}"] = [_with_margin(each[name].interval(), own) for name in ranking]
            columns[f"limit on {key}"] = [self._standing(name, key) for name in ranking]
        played = f"{len(self._seeds):,} episodes from seed {self._seeds.start}"
        heading = f"{self._arena.description}: {played}. ± is a 95% interval."
        return "\n".join([heading, "", *_aligned(columns), "", self._verdict(), *self.notes]).rstrip()

    def _of(self, name: str) -> Scores:
        if str(name) not in self._scores:
            raise _unknown("player", name, self._scores)
        return self._scores[str(name)]

    def _seed_count(self, name: str) -> int:
        return len(self._scores[name].by_seed[name])

    def _excess(self, name: str) -> float:
        return excess(self.totals[name], self.limits[name])

    def _standing(self, name: str, key: str) -> str:
        limit, scores = self.limits[name][key], self._totals[key][name]
        over = sum(not is_within(total, limit) for total in scores.by_seed[name].mean(1))
        if over and is_within(scores.mean, limit):
            return f"within {limit:g}, but {over} of {self._seed_count(name)} seeds OVER"
        totals = scores.by_seed[name].ravel().tolist()
        return against(scores.mean, limit, is_surely_within(totals, scores.interval().high, limit))

    def _verdict(self) -> str:
        """Say whether the first is clear of all the others. That test keeps its 5% although the scores chose it."""
        if (best := self.best) is None:
            return "Nobody is within the limits." if self._totals else ""
        rivals = [name for name in self.ranking[1:] if self.within_limits[name]]
        among = " within the limits" if self._totals else ""
        if not rivals:
            return f"Only {best} is within the limits." if len(self._scores) > 1 else ""
        gaps = {name: self.difference(best, name) for name in rivals}
        if close := [name for name, gap in gaps.items() if not (gap.low > 0 or gap.high < 0)]:
            return f"{best} has the best mean{among}, but cannot be told from {', '.join(close)}."
        return f"{best} is the best{among}."


def _known(interval: Interval) -> dict[str, float | None]:
    return {name: None if math.isnan(value) else value for name, value in interval._asdict().items()}


def _digits(values: Sequence[float]) -> int:
    """Return the decimals that show three figures of the largest value, and at least two."""
    largest = max((abs(value) for value in values if math.isfinite(value)), default=0)
    return max(2, 2 - math.floor(math.log10(largest))) if largest else 2


def _with_margin(interval: Interval, digits: int, sign: str = "") -> str:
    if math.isnan(interval.mean):
        return "–"
    margin = "?" if math.isnan(interval.high) else f"{interval.high - interval.mean:,.{digits}f}"
    return f"{interval.mean:{sign},.{digits}f} ± {margin}"


def _aligned(columns: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the lines of a table. Words are set to the left, numbers to the right, and each ± under the others."""
    padded = []
    for n, (title, cells) in enumerate(columns.items()):
        is_text = n == 0 or title.startswith("limit on ")
        if not is_text:
            tail = max(len(cell.partition(" ± ")[2]) for cell in cells)
            cells = [
                f"{mean}{sign}{margin:>{tail}}" for mean, sign, margin in (x.partition(" ± ") for x in cells)
            ]
        width = max(map(len, [title, *cells]))
        padded.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in (title, *cells)])
    return ["   ".join(row).rstrip() for row in zip(*padded, strict=True)]
