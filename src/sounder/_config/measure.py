"""The column of the metrics by which a run is judged."""

import bisect
import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sounder._config.schema import number, read

EVALUATED = ("eval_return", "eval_reward_rate", "eval_capped", "eval_info/", "eval_info_total")
"""How the columns of an evaluation begin."""
INFO, INFO_COUNT = "info/", "info_count/"
"""How the columns begin that have the mean of a number in `info` and, if only some episodes had it, how many did."""
TOTAL, EVAL_TOTAL, EVAL_TOTAL_HIGH = "info_total/", "eval_info_total/", "eval_info_total_high/"
"""How the columns begin that have the mean of episodes' sums of a number in `info`, and an upper bound on that mean."""
MULTIPLIER, RETURN_ERROR = "multiplier/", "eval_return_error"
OF_EPISODES = INFO, TOTAL
"""How the columns begin that are means over the training episodes since the last row."""
ENV_CHANGES = "env_changes"
RATE, EVAL_RATE, TERMINATIONS = "reward_rate", "eval_reward_rate", "terminations"
"""With `duration`: the reward for each unit of time, and how many training episodes have terminated."""
_RATE_FOR = {"return_mean": RATE, "eval_return": EVAL_RATE}
_OF_THE_WINDOW = ("return_mean", "return_std", "length_mean", RATE)
_WINDOW, _FEWEST_EPISODES = 100, 30
_LARGEST, _ROUNDING = 1e30, 1e-6
_LEVEL = (
    r"(?i:(.*/)?((curriculum|current|difficulty|task|terrain)_)?(level|stage|difficulty|lesson|curriculum))"
)
"""The names under which environments report how hard they have made themselves."""

_Rows = Sequence[Mapping[str, Any]]


def read_best_by(value: Any) -> str:
    if not isinstance(value, str) or not value.removeprefix("-").strip():
        raise ValueError("the name of a column of the metrics, after a - if lower is better")
    return value


def read_limits(value: Any) -> dict[str, float] | None:
    """Read a dict, or text such as `cost=25,heat=3`. The names come out in alphabetical order."""
    form = 'a dict from names in info to finite numbers, such as {"cost": 25}, or cost=25 as a flag'
    if isinstance(value, str):
        pairs = (pair.partition("=") for pair in value.split(","))
        value = {name.strip(): limit.strip() for name, _, limit in pairs}
    if not isinstance(value, Mapping) or not all(isinstance(name, str) and name for name in value):
        raise ValueError(form)
    if any(part.startswith("_") for name in value for part in name.split("/")):
        raise ValueError("on names that do not begin with _, since such entries of info are private")
    try:
        return {name: number(-_LARGEST, _LARGEST)(value[name]) for name in sorted(value)} or None
    except ValueError:
        raise ValueError(form) from None


def is_within(total: float, limit: float) -> bool:
    """A sum that is over by a rounding, as ten tenths may be over 1, is within."""
    return total <= limit + _ROUNDING * abs(limit)


def never_ends(*rows: Mapping[str, Any]) -> bool:
    """Return whether, by the latest rows of some runs with `duration`, episodes end only by being cut short."""
    has_rate = any(row.get(RATE) is not None for row in rows)
    return has_rate and not any(row.get(TERMINATIONS) for row in rows)


class Measure(NamedTuple):
    """`sign` is -1 if lower is better. Only an agent that keeps the `limits` competes.

    If it is `timed`, steps have durations and the user has named no measure.
    """

    column: str
    sign: int = 1
    limits: tuple[tuple[str, float], ...] = ()
    timed: bool = False

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Measure":
        """From the arguments of `train`, or from a run's config."""
        # A report flattens the config's tables.
        flattened = {
            name.removeprefix("limits."): x for name, x in settings.items() if name.startswith("limits.")
        }
        limits = tuple((read("limits", read_limits, settings.get("limits") or flattened) or {}).items())
        if isinstance(best_by := settings.get("best_by"), str):
            return cls(best_by.removeprefix("-"), -1 if best_by.startswith("-") else 1, limits)
        if settings.get("self_play") or settings.get("self_play.pool"):
            return cls("rating", 1, limits)
        evaluates = any(
            settings.get(name) is not None for name in ("eval_every", "eval_env", "eval_env_kwargs")
        )
        column = "eval_return" if evaluates or limits else "return_mean"
        return cls(column, 1, limits, timed=bool(settings.get("duration")))

    def in_view_of(self, *latest: Mapping[str, Any]) -> "Measure":
        """Return the measure that holds, given the latest row of each run that competes.

        The return of an episode that was cut short grows with the time that it was allowed, and so favours a slow agent
        if the cut goes by steps. So a task that never ends is judged by its reward for each unit of time.
        """
        if self.timed and never_ends(*latest):
            return self._replace(column=_RATE_FOR[self.column], timed=False)
        return self

    def has_switched(self, rows: _Rows) -> bool:
        """Return whether the last row has made another column the measure."""
        return self.in_view_of(*rows[-1:]) != self.in_view_of(*rows[-2:-1])

    @property
    def needs_evaluation(self) -> bool:
        return self.column.startswith(EVALUATED)

    @property
    def costs(self) -> list[str]:
        """The numbers in `info` whose sums the run needs. Those with limits come first."""
        judged = [
            self.column.removeprefix(each) for each in (TOTAL, EVAL_TOTAL) if self.column.startswith(each)
        ]
        return list(dict.fromkeys([*dict(self.limits), *judged]))

    def keeps_limits(self, row: Mapping[str, Any]) -> bool:
        """Return whether the row's evaluation has shown that the agent keeps every limit."""
        bounds = ((row.get(EVAL_TOTAL_HIGH + name), limit) for name, limit in self.limits)
        return all(high is not None and is_within(high, limit) for high, limit in bounds)

    def deployed_row(self, rows: _Rows) -> Mapping[str, Any] | None:
        """Return the row of the best agent that keeps the limits, if there is one. The last wins a tie."""
        scores = ((self.standing(rows, {}, n), n) for n, row in enumerate(rows) if self.keeps_limits(row))
        best = max((pair for pair in scores if pair[0] is not None), default=None)
        return best and rows[best[1]]

    def starts_afresh(self, rows: _Rows) -> bool:
        """Return whether earlier scores have stopped counting with the last row, since the task has changed."""
        before = rows[-2].get(ENV_CHANGES) if len(rows) > 1 else None
        changed = rows[-1].get(ENV_CHANGES) != before and not self.needs_evaluation
        return changed or 0 < self.last_rise(rows) == len(rows) - 1

    def score(self, row: Mapping[str, Any]) -> float | None:
        """Higher is better."""
        value = row.get(self.column)
        return self.sign * value if isinstance(value, int | float) else None

    def last_value(self, rows: _Rows) -> float | None:
        """Return the column's last value or, for a number in `info`, its mean over a window of episodes."""
        if self.column.startswith(OF_EPISODES):
            return self._pooled(rows, len(rows) - 1, 0, _WINDOW)[0]
        return next((row[self.column] for row in reversed(rows) if self.score(row) is not None), None)

    def standing(self, rows: _Rows, settings: Mapping[str, Any], at: int = -1) -> float | None:
        """Return the score by which the row `at` competes to be the best, or None if it does not.

        A mean over training episodes counts only if there are enough of them, all from the environment as it now is.
        """
        if (own := self.in_view_of(*rows[-1:])) is not self:
            return own.standing(rows, settings, at)
        at %= len(rows) or 1
        if not rows or (score := self.score(rows[at])) is None or not self.keeps_limits(rows[at]):
            return None
        changes, window = rows[-1].get(ENV_CHANGES, 0), settings.get("target_window") or _WINDOW
        if rows[at].get(ENV_CHANGES, 0) != changes:
            return None
        first = bisect.bisect_left(rows, changes, key=lambda row: row.get(ENV_CHANGES, 0))
        if at < (first := max(first, self.last_rise(rows))):
            return None
        since = 0
        if changes or first:  # The episodes that were under way at the change belong to neither side.
            since = rows[first].get("episodes", 0) + (settings.get("envs") or 0)
        if self.column in _OF_THE_WINDOW:
            enough = window if since else min(window, _FEWEST_EPISODES)
            return score if rows[at].get("episodes", math.inf) - since >= enough else None
        if self.column.startswith(OF_EPISODES):
            mean, episodes = self._pooled(rows, at, since, window)
            return (
                self.sign * mean if mean is not None and episodes >= min(window, _FEWEST_EPISODES) else None
            )
        return self.with_ties(rows[at], rows[first:at]) if self.limits else score

    def with_ties(self, row: Mapping[str, Any], earlier: _Rows) -> float | None:
        """Return a row's score, raised to the best `earlier` one within the limits unless one is clearly better.

        Under limits each evaluation has its own episodes, so a return can lead by luck. The later agent wins a tie.
        """
        if (score := self.score(row)) is None or self.column != "eval_return":
            return score
        rivals = [(self.sign * x[self.column], x[RETURN_ERROR]) for x in earlier if self.keeps_limits(x)]
        if any(other - error > score + row[RETURN_ERROR] for other, error in rivals):
            return score
        return max([score, *(other for other, _ in rivals)])

    def last_rise(self, rows: _Rows) -> int:
        """Return the last row in which the environment reported a higher level in `info`, or 0 if there is none.

        A rise counts if it is over twice any fall so far, so that levels drawn at random are no curriculum.
        """
        pattern, last = re.compile(("eval_info/" if self.needs_evaluation else INFO) + _LEVEL), 0
        latest = next((row for row in reversed(rows) if self.score(row) is not None), {})
        for column in {name for row in (latest, *rows[-2:]) for name in row if pattern.fullmatch(name)}:
            levels = [(n, row[column]) for n, row in enumerate(rows) if row.get(column) is not None]
            if not levels or column == self.column:
                continue
            mark, fall = levels[0][1], 0.0
            for (_, before), (n, level) in itertools.pairwise(levels):
                fall = max(fall, before - level)
                if level > mark + 2 * fall and not math.isclose(level, mark, rel_tol=1e-6):
                    mark, last = level, max(last, n)
        return last

    def _pooled(self, rows: _Rows, at: int, since: int, window: int) -> tuple[float | None, int]:
        """Return the mean and the count of the latest episodes up to a row, leaving out the run's first `since`."""
        means, counts = list[float](), list[int]()
        for n in range(at, -1, -1):
            before = rows[n - 1].get("episodes", 0) if n else 0
            if sum(counts) >= window or before < since:
                break
            if self.score(rows[n]) is not None:
                ended = max(1, rows[n].get("episodes", 0) - before)
                means.append(rows[n][self.column])
                counts.append(rows[n].get(INFO_COUNT + self.column.removeprefix(INFO), ended))
        if len(means) < 2:
            return next(iter(means), None), sum(counts)
        return statistics.fmean(means, counts), sum(counts)


def figure(score: float) -> str:
    """Return a score as text, with two decimals or, where those would hide it, three digits."""
    return f"{score:.3g}" if 0 < abs(score) < 0.1 else f"{score:,.2f}"
