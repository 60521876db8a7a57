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
    """

    returns: list[float]
    lengths: list[int]
    capped: int = 0
    _last_infos: InitVar[Iterable[dict[Any, Any]]] = ()
    _each: InitVar["Mapping[Any, Evaluation] | None"] = None

    def __post_init__(
        self, _last_infos: Iterable[dict[Any, Any]], _each: "Mapping[Any, Evaluation] | None"
    ) -> None:
        # No field, since an info may hold anything, and evaluations are compared and written as JSON.
        vars(self)["_infos"] = list(_last_infos)
        vars(self)["_by_agent"] = dict(_each or {})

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
        count = len(self.returns)
        return f"return {self.mean:,.2f} ± {self.std:,.2f} over {count} episode{'s' * (count != 1)}{capped}"


def mean_numbers(last_infos: Iterable[Mapping[Any, Any]]) -> dict[str, float]:
    """Of each number, over the infos that have it."""
    found = defaultdict(list)
    for info in last_infos:
        for name, number in infos.numbers_in(info).items():
            found[name].append(number)
    return {name: sum(numbers) / len(numbers) for name, numbers in found.items()}
