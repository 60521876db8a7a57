"""The columns of an evaluation, with a value for each episode."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from sounder._config import schema
from sounder._config.measure import EVAL_RATE, EVAL_TOTAL, Measure, read_best_by
from sounder._envs.infos import numbers_in
from sounder._rollout.outcomes import Evaluation, flags_among
from sounder._tools.limits import incurred_in
from sounder.errors import ConfigError, _unknown

RETURN, LENGTH, INFO = "eval_return", "eval_length", "eval_info/"
_OF_TRAINING = {"return_mean": RETURN, "length_mean": LENGTH}
"""The columns of training that have another name in an evaluation."""


def read_measure(given: Any) -> Measure:
    """Return the measure that `best_by` would name so. A column may be named with or without `eval_`."""
    if given is None:
        return Measure(RETURN)
    column, sign, *_ = Measure.of({"best_by": schema.read("measure", read_best_by, given).strip()})
    column = _OF_TRAINING.get(column, "eval_" + column.removeprefix("eval_"))
    if column not in (RETURN, LENGTH, EVAL_RATE) and not column.startswith((INFO, EVAL_TOTAL, f"{RETURN}/")):
        raise ConfigError(
            f"measure must be {RETURN}, {LENGTH}, {EVAL_RATE}, {INFO}NAME (a number in an episode's last info) or "
            f"{EVAL_TOTAL}NAME (its sum over the episode), after a - if lower is better. It cannot be {given!r}."
        )
    return Measure(column, sign)


class Columns:
    """It reads all the evaluations of one comparison in the same way."""

    def __init__(self, evaluations: Iterable[Evaluation], duration: str | None = None) -> None:
        every, self._duration = list(evaluations), duration
        self._flags = dict.fromkeys(flags_among(info for each in every for info in each.infos), 0.0)
        self._names = list(dict.fromkeys(name for each in every for name in self._all(each)))
        self.incurred = incurred_in(every)

    def require(self, column: str) -> None:
        if column not in self._names:
            raise _unknown("column of the episodes", column, self._names)

    def values(self, evaluations: Sequence[Evaluation], column: str) -> np.ndarray:
        """Return `[evaluation, episode]`. A flag or a total that is absent is 0, and any other number NaN."""
        absent = 0.0 if column.startswith(EVAL_TOTAL) else math.nan
        return np.array(
            [self._all(each).get(column, [absent] * len(each.returns)) for each in evaluations], float
        )

    def _all(self, evaluation: Evaluation) -> Mapping[str, Sequence[float]]:
        last = [self._flags | numbers_in(info) for info in evaluation.infos]
        names = dict.fromkeys(name for info in last for name in info)
        times = evaluation.totals.get(self._duration, []) if self._duration else []
        rates = [
            x / time if time > 0 else math.nan for x, time in zip(evaluation.returns, times, strict=False)
        ]
        return {
            **({EVAL_RATE: rates} if rates else {}),
            RETURN: evaluation.returns,
            LENGTH: evaluation.lengths,
            **{INFO + name: [info.get(name, math.nan) for info in last] for name in names},
            **{EVAL_TOTAL + name: sums for name, sums in evaluation.totals.items()},
            **{
                f"{RETURN}/{name}": own.returns
                for name, own in evaluation.by_agent.items()
                if len(own.returns) == len(evaluation.returns)
            },
        }
