"""What an evaluation gives."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import Any

from sounder._config.measure import figure
from sounder._envs import infos

MAX_STEPS = 30_000
"""The default cap on an episode, a little above the length of the longest Atari game."""


class _Totals(dict[str, list[float]]):
    def __missing__(self, name: str) -> list[float]:
        raise KeyError(f"No step of these episodes had {name!r} in its info. They had {list(self)}.")


@dataclass(frozen=True)
class Evaluation:
    """The episodes that `evaluate` played. It prints as one line.

    In a game, a return and the numbers in an info are means over the agents.

    Attributes:
        returns, lengths: Each episode's return, and its number of steps.
        capped: How many episodes were stopped at `max_steps` before they ended.
    """

    returns: list[float]
    lengths: list[int]
    capped: int = 0
    _last_infos: InitVar[Iterable[dict[Any, Any]]] = ()
    _each: InitVar["Mapping[Any, Evaluation] | None"] = None
    _remark: InitVar[str] = ""
    _sums: InitVar[Iterable[Mapping[str, float]]] = ()

    def __post_init__(
        self,
        _last_infos: Iterable[dict[Any, Any]],
        _each: "Mapping[Any, Evaluation] | None",
        _remark: str,
        _sums: Iterable[Mapping[str, float]],
    ) -> None:
        # No field, since an info may hold anything, and evaluations are compared and written as JSON.
        vars(self)["_infos"] = list(_last_infos)
        vars(self)["_by_agent"] = dict(_each or {})
        vars(self)["_how"] = _remark
        vars(self)["_each_sum"] = list(_sums)

    @classmethod
    def joined(cls, parts: Sequence["Evaluation"]) -> "Evaluation":
        """Return the episodes of several evaluations as one."""
        if len(parts) == 1:
            return parts[0]
        returns, lengths, last_infos, sums = (
            [each for part in parts for each in vars(part)[name]]
            for name in ("returns", "lengths", "_infos", "_each_sum")
        )
        names = dict.fromkeys(name for part in parts for name in part.by_agent)
        each = {name: cls.joined([x.by_agent[name] for x in parts if name in x.by_agent]) for name in names}
        return cls(returns, lengths, sum(part.capped for part in parts), last_infos, each, "", sums)

    @property
    def totals(self) -> dict[str, list[float]]:
        """For each number in `info`, its sum over each episode."""
        every = vars(self)["_each_sum"]
        names = dict.fromkeys(name for sums in every for name in sums)
        return _Totals({name: [sums.get(name, 0.0) for sums in every] for name in names})

    def knowing(self, costs: Iterable[str]) -> "Evaluation":
        """Return it with totals of 0 for those costs that no step reported."""
        zeros = dict.fromkeys(costs, 0.0)
        sums = [zeros | each for each in vars(self)["_each_sum"]]
        each = {name: own.knowing(zeros) for name, own in self.by_agent.items()}
        return Evaluation(self.returns, self.lengths, self.capped, self.infos, each, vars(self)["_how"], sums)

    @property
    def by_agent(self) -> "dict[Any, Evaluation]":
        """In a game, each agent's own `Evaluation`."""
        return vars(self)["_by_agent"]

    @property
    def infos(self) -> list[dict[Any, Any]]:
        """Each episode's last info."""
        return vars(self)["_infos"]

    @property
    def mean(self) -> float:
        """The mean of the returns."""
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        """The standard deviation of the returns."""
        return statistics.pstdev(self.returns)

    def __str__(self) -> str:
        capped = f"; {self.capped} stopped at {max(self.lengths):,} steps" if self.capped else ""
        count, how = len(self.returns), vars(self).get("_how")
        episodes, remark = "episode" if count == 1 else "episodes", f", {how}" if how else ""
        # Beside a larger mean, a spread too small for two decimals is of no interest.
        spread = figure(self.std) if abs(self.mean) < 0.1 else f"{self.std:,.2f}"
        return f"return {figure(self.mean)} ± {spread} over {count} {episodes}{remark}{capped}"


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
