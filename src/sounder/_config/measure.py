"""The column of the metrics by which a run is judged."""

import bisect
import itertools
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

EVALUATED = ("eval_return", "eval_capped", "eval_info/")
"""How the columns of an evaluation begin."""
INFO, INFO_COUNT = "info/", "info_count/"
"""How the columns begin that have the mean of a number in `info` and, if only some episodes had it, how many did."""
ENV_CHANGES = "env_changes"
_OF_THE_WINDOW = ("return_mean", "return_std", "length_mean")
_WINDOW, _FEWEST_EPISODES = 100, 30
_LEVEL = (
    r"(?i:(.*/)?((curriculum|current|difficulty|task|terrain)_)?(level|stage|difficulty|lesson|curriculum))"
)
"""The names under which environments report how hard they have made themselves."""

_Rows = Sequence[Mapping[str, Any]]


def read_best_by(value: Any) -> str:
    if not isinstance(value, str) or not value.removeprefix("-").strip():
        raise ValueError("the name of a column of the metrics, after a - if lower is better")
    return value


class Measure(NamedTuple):
    """`sign` is -1 if lower is better."""

    column: str
    sign: int = 1

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Measure":
        """From the arguments of `train`, or from a run's config."""
        if isinstance(best_by := settings.get("best_by"), str):
            return cls(best_by.removeprefix("-"), -1 if best_by.startswith("-") else 1)
        # A report flattens the config's tables.
        if settings.get("self_play") or settings.get("self_play.pool"):
            return cls("rating")
        evaluates = any(
            settings.get(name) is not None for name in ("eval_every", "eval_env", "eval_env_kwargs")
        )
        return cls("eval_return" if evaluates else "return_mean")

    @property
    def needs_evaluation(self) -> bool:
        return self.column.startswith(EVALUATED)

    def score(self, row: Mapping[str, Any]) -> float | None:
        """Higher is better."""
        value = row.get(self.column)
        return self.sign * value if isinstance(value, int | float) else None

    def last_value(self, rows: _Rows) -> float | None:
        """Return the column's last value or, for a number in `info`, its mean over a window of episodes."""
        if self.column.startswith(INFO):
            return self._pooled(rows, len(rows) - 1, 0, _WINDOW)[0]
        return next((row[self.column] for row in reversed(rows) if self.score(row) is not None), None)

    def standing(self, rows: _Rows, settings: Mapping[str, Any], at: int = -1) -> float | None:
        """Return the score by which the row `at` competes to be the best, or None if it does not.

        A mean over training episodes counts only if there are enough of them, all from the environment as it now is.
        """
        at %= len(rows) or 1
        if not rows or (score := self.score(rows[at])) is None:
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
        if self.column.startswith(INFO):
            mean, episodes = self._pooled(rows, at, since, window)
            return (
                self.sign * mean if mean is not None and episodes >= min(window, _FEWEST_EPISODES) else None
            )
        return score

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
