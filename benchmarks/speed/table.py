"""The speed benchmark's goals, and the Markdown tables that set saved measurements against them."""

import dataclasses
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks import harness
from benchmarks.speed.sides import Side
from benchmarks.speed.trials import PHASES

# For each quantity: its format, the scale that it is shown in, and whether more is better.
_QUANTITIES = {
    "rate": ("{:,.0f} steps/s", 1, True),
    "seconds": ("{:.1f} s", 1, False),
    "process_seconds": ("{:.2f} s", 1, False),
    "megabytes": ("{:.0f} MB", 1, False),
    "compiled_files": ("{:.0f} added to the cache", 1, False),
    "cores": ("{:.2f} cores busy", 1, True),
    "flops": ("{:,.1f} GFLOP/s", 1e-9, True),
    "seconds_per_rollout": ("{:,.0f} µs a rollout", 1e6, False),
}


@dataclasses.dataclass(frozen=True)
class Goal:
    """A row of the table. `target` is the least ratio to `against`, or else a bound on `quantity`."""

    side: Side
    against: Side | None = None
    target: float | None = None
    quantity: str = "rate"


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    goals: Sequence[Goal]
    extra: bool = False

    @property
    def sides(self) -> list[Side]:
        return list(dict.fromkeys(side for goal in self.goals for side in (goal.side, goal.against) if side))


def median(side: Mapping[str, Any], quantity: str) -> float | None:
    values = [trial[quantity] for trial in side["trials"] if trial.get(quantity) is not None]
    return statistics.median(values) if values else None


def _measured(side: Mapping[str, Any], quantity: str) -> tuple[float | None, bool]:
    """The median, and whether it is only a lower bound since the median trial stopped short of its target."""
    if not quantity.endswith("seconds"):
        return median(side, quantity), False
    trials = side["trials"]
    finished = statistics.median(t[quantity] if t.get("reached", True) else math.inf for t in trials)
    return (finished, False) if finished < math.inf else (median(side, quantity), True)


def show(value: float, quantity: str, cut: bool = False) -> str:
    form, scale, _ = _QUANTITIES[quantity]
    return "over " * cut + form.format(value * scale)


def _ratio(value: float, against: Side) -> str:
    return f"{value:.0%}" if against.name == "the limit" or value < 1 else f"{value:.3g}×"


def _row(title: str, goal: Goal, sides: Mapping[str, Any]) -> list[object]:
    ours = sides[goal.side.name]
    value, cut = _measured(ours, goal.quantity)
    if value is None:
        return [title, goal.side.name, "not reported", *[None] * 5]
    reached = median(ours, "return")
    more_is_better = _QUANTITIES[goal.quantity][2]
    peer = ratio = target = met = None
    if goal.against is None:
        if goal.target is not None:
            target = f"{'at least' if more_is_better else 'under'} {show(goal.target, goal.quantity)}"
            met = value >= goal.target if more_is_better else value < goal.target
    elif goal.against.name in sides:
        theirs, they_were_cut = _measured(sides[goal.against.name], goal.quantity)
        assert theirs is not None
        gain = value / theirs if more_is_better else theirs / value
        peer = f"{goal.against.name}: {show(theirs, goal.quantity, they_were_cut)}"
        ratio = "over " * they_were_cut + _ratio(gain, goal.against)
        if goal.target is not None:
            target, met = _ratio(goal.target, goal.against), gain >= goal.target
    verdict = None if met is None else "met" if met else "**missed**"
    if cut or (goal.side.learns is not None and (reached is None or reached < goal.side.learns)):
        verdict = "**missed**: did not learn"
    shown = None if reached is None else f"{reached:,.0f}"
    return [title, goal.side.name, show(value, goal.quantity, cut), shown, peer, ratio, target, verdict]


def _phase_rows(title: str, sides: Mapping[str, Any]) -> Iterator[list[object]]:
    for name, side in sides.items():
        shares = [median(side, phase) for phase in PHASES]
        if any(shares):
            yield [title, name, *(None if share is None else f"{share:.0%}" for share in shares)]


def _taken(cases: Mapping[str, Case], results: Mapping[str, Any]) -> list[tuple[Case, Mapping[str, Any]]]:
    return [(case, results[name]["sides"]) for name, case in cases.items() if name in results]


def table(cases: Mapping[str, Case], results: Mapping[str, Any]) -> str:
    """A row for each goal of the cases that have results."""
    return harness.table(
        ["case", "Sounder", "measured", "return reached", "against", "ratio", "target", "verdict"],
        (
            _row(case.title, goal, sides)
            for case, sides in _taken(cases, results)
            for goal in case.goals
            if goal.side.name in sides
        ),
    )


def tables(cases: Mapping[str, Case], results: Mapping[str, Any]) -> str:
    """The table of goals, and Sounder's time split."""
    phases = harness.table(
        ["case", "Sounder", "environment", "acting", "learning", "waiting"],
        (row for case, sides in _taken(cases, results) for row in _phase_rows(case.title, sides)),
    )
    return f"{table(cases, results)}\n\n{phases}"
