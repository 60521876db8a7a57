"""What symptoms are read from: the facts of a run, its metrics, and whether it is getting anywhere."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from sounder._config.measure import TOTAL, Measure, never_ends

Words = tuple[str, str, str] | None
"""A symptom's evidence, likely cause and advice; None if the run does not have it."""

LAST_SHARE, _FEWEST_EPISODES = 0.2, 10
_OPEN_ENDED_STEPS = 1_000_000
_SMOOTHED_ROWS, _STRETCHES = 5, 8
_STANDARD_ERRORS = 2.5
_STEADY_ROWS, _STEADY_CORRELATION = 8, 0.9
MUCH_LONGER = 1.2


def either(*cures: str | bool | None) -> str:
    """A sentence of those that apply: write each as `applies and "words"`."""
    *others, last = (cure for cure in cures if isinstance(cure, str))
    comma = "," if len(others) > 1 else ""
    sentence = f"{', '.join(others)}{comma} or {last}." if others else f"{last}."
    return sentence[0].upper() + sentence[1:]


def times_differ(rows: Sequence[Mapping[str, Any]], duration: str | None) -> bool:
    """Return whether episodes are cut short after times so different that their returns cannot be compared.

    One row may hide such a change, and so counts as one.
    """
    times = [time for row in rows if (time := row.get(f"{TOTAL}{duration}")) is not None]
    return never_ends(*rows[-1:]) and (len(times) < 2 or max(times) > MUCH_LONGER * min(times))


class LogFacts(NamedTuple):
    """What the log shows that a run learns from."""

    one_action: bool
    only_reward: float | None
    """The reward of every step, if they all have the same and the algorithm learns from it."""
    some_terminate: bool


@dataclass(frozen=True, kw_only=True)
class Facts:
    """`options` and `algorithm` are the resolved settings, by name."""

    options: dict[str, Any]
    algorithm: dict[str, Any]
    in_step: bool
    central: bool
    """These two are as the run's `SchemeKind` has them."""
    cores: int
    goals: bool
    """The observation has an achieved and a desired goal."""
    pixels: bool
    own_code: bool
    own_network: bool
    taught: bool
    """A teacher plays some of the episodes."""
    memory: bool
    uniform_entropy: float
    """The entropy of a uniform choice among the discrete actions."""
    continuous_actions: int
    masked: bool
    layers: dict[str, bool]
    """The user's dropout and batch-norm layers, and whether each acts in spite of evaluation mode."""
    log: LogFacts | None = None
    """It is there if the run has no environment."""


class Episodes(NamedTuple):
    """The returns of `number` episodes."""

    mean: float
    std: float
    number: int

    def overlaps(self, earlier: "Episodes") -> bool:
        """Return whether one of these beats one of the `earlier` by less than a standard deviation, on average."""
        return self.mean - earlier.mean <= math.hypot(self.std, earlier.std)


class Returns(NamedTuple):
    """The mean returns of a stretch of rows."""

    real: float
    discounted: float


class History:
    """`first_returns` are None unless the agent began untrained.

    `steered` says that the task changes, and `has_ended` that the run is over, whatever stopped it.
    """

    def __init__(
        self,
        facts: Facts,
        rows: list[dict[str, Any]],
        first_returns: list[float] | None,
        steered: bool,
        has_ended: bool = False,
    ) -> None:
        self.facts, self.rows, self.latest, self._steered = facts, rows, rows[-1], steered
        self.has_ended = has_ended
        self.steps: int = self.latest["steps"]
        self.untrained = first_returns is not None
        self.first_returns = first_returns or []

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
    def baseline(self) -> Episodes | None:
        """The untrained agent's score, once there are later episodes to compare it with."""
        first = self.first_returns
        if len(first) < 2 or self.latest["episodes"] < 2 * len(first):
            return None
        mean = math.fsum(first) / len(first)
        return Episodes(mean, math.sqrt(sum((r - mean) ** 2 for r in first) / (len(first) - 1)), len(first))

    @cached_property
    def score(self) -> Episodes | None:
        """Return the score of the latest episodes. The mean is the median of a few rows' means."""
        later = [episodes for row in self.rows[-_SMOOTHED_ROWS:] if (episodes := self._after_baseline(row))]
        return later[-1]._replace(mean=statistics.median(each.mean for each in later)) if later else None

    def _after_baseline(self, row: dict[str, Any]) -> Episodes | None:
        """A row's window of episodes, less those of the baseline that are still in it."""
        window = min(row["episodes"], self.facts.options["target_window"])
        first = self.first_returns[row["episodes"] - window : row["episodes"]]
        if (mean := row["return_mean"]) is None or not (number := window - len(first)):
            return None
        shift = -math.fsum(r - mean for r in first) / number
        squares = window * (row.get("return_std") or 0.0) ** 2 - math.fsum((r - mean) ** 2 for r in first)
        return Episodes(mean + shift, math.sqrt(max(0.0, squares / number - shift**2)), number)

    @cached_property
    def ending(self) -> Episodes | None:
        """Return the score, with the mean of the run's last fifth if its window of episodes reaches further back.

        That of long episodes can span the whole run, and then says little of how it ended.
        """
        mean, number = self.returns_between(1 - LAST_SHARE, 1)
        score = self.score
        return score._replace(mean=mean) if score and _FEWEST_EPISODES <= number < score.number else score

    def returns_between(self, start: float, end: float) -> tuple[float, int]:
        """Return the mean return and the number of the episodes that ended between these shares of the steps."""
        counted = [
            (row["undiscounted_return"], row["episodes"] - before["episodes"])
            for before, row in itertools.pairwise(self.rows)
            if start < row["steps"] / self.steps <= end and row.get("undiscounted_return") is not None
        ]
        number = sum(count for _, count in counted)
        return math.fsum(mean * count for mean, count in counted) / number if number else math.nan, number

    @cached_property
    def stalled(self) -> bool:
        """Whether the agent is known to be no better than at first.

        Much that looks like a fault is also what a solved task looks like, and counts only if this holds.
        """
        return self.no_better_than_at_first(self.score)

    def no_better_than_at_first(self, last: Episodes | None) -> bool:
        if not (first := self.baseline) or not last:
            return False
        error = math.sqrt(first.std**2 / first.number + last.std**2 / last.number)
        return last.mean <= first.mean + _STANDARD_ERRORS * error and not self.return_misleads

    @cached_property
    def return_misleads(self) -> bool:
        """Whether the first returns are no yardstick for later ones.

        The task may seem to change, as under a curriculum; the user's own measure may have improved; or the first
        episodes may have earned their returns by breaking a limit, or by taking longer.
        """
        if times_differ(self.rows, self.facts.options.get("duration")):
            return True
        infos = (name for name in self.latest if name.startswith("info/"))
        limits = Measure.of(self.facts.options).limits
        broke_a_limit = any(
            first > limit for name, limit in limits for first in self.column(TOTAL + name)[:1]
        )
        return self._steered or broke_a_limit or self._measure_improved() or any(map(self._drifts, infos))

    @cached_property
    def has_broken_a_limit(self) -> bool:
        """Whether training has ever been over a limit, after which the return should fall."""
        limits = Measure.of(self.facts.options).limits
        return any(total > limit for name, limit in limits for total in self.column(TOTAL + name))

    def _measure_improved(self) -> bool:
        measure = Measure.of(self.facts.options)
        scores = [score for row in self.rows if (score := measure.score(row)) is not None]
        if measure.column == "return_mean" or len(scores) < 4:
            return False
        noise = statistics.fmean(abs(after - before) for before, after in itertools.pairwise(scores))
        return statistics.median(scores[-(len(scores) // 4) :]) - scores[0] > _STANDARD_ERRORS * noise

    def _drifts(self, column: str) -> bool:
        rows = [row for row in self.rows if row.get(column) is not None]
        values = [row[column] for row in rows]
        if len(values) < _STEADY_ROWS or math.isclose(min(values), max(values), rel_tol=1e-6):
            return False
        return bool(abs(np.corrcoef([row["steps"] for row in rows], values)[0, 1]) > _STEADY_CORRELATION)

    @cached_property
    def discounted_gain(self) -> tuple[Returns, Returns] | None:
        """An earlier and the latest returns, if only the discounted one has clearly risen between them.

        The earlier are the first, if the real return is no higher now, or else those of a stretch since which it has
        clearly fallen. Where all episodes have always had one return, there is nothing that a discount could spoil.
        """
        rows = [row for row in self.rows if row.get("discounted_return") is not None]
        if (size := len(rows) // _STRETCHES) < 2 or not any(row["return_std"] for row in rows):
            return None
        real, discounted = (
            np.array([row[name] for row in rows]) for name in ("undiscounted_return", "discounted_return")
        )

        def mean_from(first: int) -> Returns:
            return Returns(*(float(each[first:][:size].mean()) for each in (real, discounted)))

        def noise(values: np.ndarray) -> float:
            return _STANDARD_ERRORS * float(np.abs(np.diff(values)).mean())

        last, best = mean_from(-size), max(map(mean_from, range(0, len(rows) - size, size)))
        if best.real - last.real > noise(real) and last.discounted - best.discounted > noise(discounted):
            return best, last
        if not self.baseline or self.rising:
            return None
        first = Returns(float(real[:2].mean()), float(discounted[:2].mean()))
        level = last.real - first.real <= self.baseline.std / math.sqrt(self.baseline.number)
        return (first, last) if level and last.discounted - first.discounted > noise(discounted) else None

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
