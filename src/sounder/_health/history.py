"""What symptoms are read from: the facts of a run, its metrics, and whether it is getting anywhere."""

import itertools
import math
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

Words = tuple[str, str, str] | None
"""A symptom's evidence, likely cause and advice; None if the run does not have it."""

_OPEN_ENDED_STEPS = 1_000_000
_SMOOTHED_ROWS = 5
_STANDARD_ERRORS = 2.5


@dataclass(frozen=True, kw_only=True)
class Facts:
    """`options` and `algorithm` are the resolved settings, by name."""

    options: dict[str, Any]
    algorithm: dict[str, Any]
    in_step: bool
    central: bool
    """These two are as the run's `SchemeKind` has them."""
    cores: int
    pixels: bool
    own_code: bool
    own_network: bool
    uniform_entropy: float
    """Of a uniform choice among the discrete actions."""
    continuous_actions: int
    masked: bool
    layers: dict[str, bool]
    """The user's dropout and batch-norm layers, and whether each acts in spite of evaluation mode."""


class RandomPlay(NamedTuple):
    mean: float
    std: float
    episodes: int


class History:
    def __init__(self, facts: Facts, rows: list[dict[str, Any]], first_returns: list[float] | None) -> None:
        self.facts, self.rows, self.latest = facts, rows, rows[-1]
        self.steps: int = self.latest["steps"]
        self.untrained = first_returns is not None
        self._first_returns = first_returns or []

    def recent(self, column: str, count: int) -> list[Any]:
        """The column's last `count` values, newest first; none until there are that many."""
        rows = itertools.islice(reversed(self.rows), 2 * count)
        values = [value for row in rows if (value := row.get(column)) is not None][:count]
        return values if len(values) == count else []

    def column(self, name: str) -> list[Any]:
        return [value for row in self.rows if (value := row.get(name)) is not None]

    @cached_property
    def spent(self) -> float:
        """The share of the budget that is used up."""
        steps, seconds = self.facts.options["steps"], self.facts.options["seconds"]
        if not (steps or seconds):
            return self.steps / (_OPEN_ENDED_STEPS * (10 if self.facts.pixels else 1))
        return float(max(self.steps / (steps or math.inf), self.latest["seconds"] / (seconds or math.inf)))

    @cached_property
    def baseline(self) -> RandomPlay | None:
        """The untrained agent's score, once there are later episodes to compare it with."""
        first = self._first_returns
        if len(first) < 2 or self.latest["episodes"] < 2 * len(first):
            return None
        mean = math.fsum(first) / len(first)
        return RandomPlay(mean, math.sqrt(sum((r - mean) ** 2 for r in first) / (len(first) - 1)), len(first))

    @cached_property
    def score(self) -> float | None:
        values = self.recent("return_mean", min(_SMOOTHED_ROWS, len(self.rows)))
        return statistics.median(values) if values else None

    @cached_property
    def stalled(self) -> bool:
        """Whether the return is known to be no better than at first.

        Much that looks like a fault is also what a solved task looks like, and counts only if this holds.
        """
        if self.baseline is None or self.score is None:
            return False
        mean, std, episodes = self.baseline
        window = min(self.latest["episodes"], self.facts.options["target_window"])
        error = math.sqrt(std**2 / episodes + (self.latest.get("return_std") or 0.0) ** 2 / window)
        return self.score <= mean + _STANDARD_ERRORS * error

    @cached_property
    def rising(self) -> bool:
        """Whether the last quarter of the rows beats the first: a gain that noise may hide from `stalled`."""
        rows = [row for row in self.rows if row["return_mean"] is not None]
        if (quarter := len(rows) // 4) < 2:
            return False
        (before, first_error), (after, last_error) = map(self._pooled, (rows[:quarter], rows[-quarter:]))
        return after - before > _STANDARD_ERRORS * math.hypot(first_error, last_error)

    def _pooled(self, rows: list[dict[str, Any]]) -> tuple[float, float]:
        """The mean return and its standard error. Windows overlap unevenly, so half the episodes count."""
        seen = rows[-1]["episodes"] - rows[0]["episodes"]
        episodes = min(seen, len(rows) * self.facts.options["target_window"]) / 2
        variance = statistics.fmean((row.get("return_std") or 0.0) ** 2 for row in rows)
        error = math.sqrt(variance / episodes) if episodes >= 10 and variance else math.inf
        return statistics.fmean(row["return_mean"] for row in rows), error
