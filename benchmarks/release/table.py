"""The saved comparison with the release, as a table."""

from collections.abc import Mapping
from typing import Any

from benchmarks import harness
from benchmarks.speed.table import Case, Goal, median, show


def _cells(goal: Goal, sides: Mapping[str, Any]) -> list[object]:
    value = median(sides[goal.side.name], goal.quantity)
    assert value is not None
    cells: list[object] = [goal.side.name, show(value, goal.quantity)]
    if goal.against is None:
        return [*cells, None, None]
    other = median(sides[goal.against.name], goal.quantity)
    assert other is not None
    name = goal.against.name.removeprefix(f"{goal.side.name}, ")
    return [*cells, f"{name}: {show(other, goal.quantity)}", f"{value / other:.2f}"]


def table(cases: Mapping[str, Case], results: Mapping[str, Any]) -> str:
    """For the cases that have results."""
    return harness.table(
        ["case", "Sounder", "measured", "against", "ratio"],
        (
            [case.title, *_cells(goal, results[name]["sides"])]
            for name, case in cases.items()
            if name in results
            for goal in case.goals
        ),
    )
