"""What an evaluation gives."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass
from typing import Any

from sounder._envs import infos

MAX_STEPS = 30_000
"""The default cap on an episode, a little above the length of the longest Atari game."""


@dataclass(frozen=True)
class Evaluation:
    """Each episode's return, length and last info, and how many were `capped` at `max_steps` before they ended.

    In a game, a return and the numbers in an info are means over the agents, and `by_agent` has each one's own.
    A remark on how the games were played is shown with it.
    """

    returns: list[float]
    lengths: list[int]
    capped: int = 0
    _last_infos: InitVar[Iterable[dict[Any, Any]]] = ()
    _each: InitVar["Mapping[Any, Evaluation] | None"] = None
    _remark: InitVar[str] = ""

    def __post_init__(
        self, _last_infos: Iterable[dict[Any, Any]], _each: "Mapping[Any, Evaluation] | None", _remark: str
    ) -> None:
        # No field, since an info may hold anything, and evaluations are compared and written as JSON.
        vars(self)["_infos"] = list(_last_infos)
        vars(self)["_by_agent"] = dict(_each or {})
        vars(self)["_how"] = _remark

    @property
    def by_agent(self) -> "dict[Any, Evaluation]":
        return vars(self)["_by_agent"]

    @property
    def infos(self) -> list[dict[Any, Any]]:
        return vars(self)["_infos"]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    def __str__(self) -> str:
        capped = f"; {self.capped} stopped at {max(self.lengths):,} steps" if self.capped else ""
        count, how = len(self.returns), vars(self).get("_how")
        episodes, remark = "episode" if count == 1 else "episodes", f", {how}" if how else ""
        return f"return {self.mean:,.2f} ± {self.std:,.2f} over {count} {episodes}{remark}{capped}"


def mean_numbers(
    last_infos: Iterable[Mapping[Any, Any]], flags: Iterable[str] | None = None
) -> dict[str, float]:
    """Return the mean of each number over the infos that have it, and each flag's share of all of them.

    The `flags` are by default those that `flags_among` finds in these infos.
    """
    every = list(last_infos)
    found = _numbers_by_name(every)
    means = {name: sum(numbers) / len(numbers) for name, numbers in found.items()}
    shared = flags_among(every) if flags is None else flags
    return means | {name: sum(found.get(name, ())) / len(every) for name in shared if every}


def flags_among(last_infos: Iterable[Mapping[Any, Any]]) -> list[str]:
    """Return the names that are true, false, 1 or 0 wherever they appear. An info without one counts as 0."""
    return [name for name, numbers in _numbers_by_name(last_infos).items() if set(numbers) <= {0, 1}]


def _numbers_by_name(last_infos: Iterable[Mapping[Any, Any]]) -> dict[str, list[float]]:
    found = defaultdict(list)
    for info in last_infos:
        for name, number in infos.numbers_in(info).items():
            found[name].append(number)
    return found
