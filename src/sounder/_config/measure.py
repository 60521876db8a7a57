"""The column of the metrics by which a run is judged."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

EVALUATED = ("eval_return", "eval_capped", "eval_info/")
"""How the columns of an evaluation begin."""
INFO = "info/"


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
        if settings.get("self_play") or settings.get(
            "self_play.pool"
        ):  # A report flattens the config's tables.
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

    def last_value(self, rows: Sequence[Mapping[str, Any]]) -> float | None:
        return next((row[self.column] for row in reversed(rows) if self.score(row) is not None), None)
