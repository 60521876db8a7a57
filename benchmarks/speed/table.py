"""The speed benchmark's goals, and the Markdown tables of its saved measurements."""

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
    "seconds_per_call": ("{:,.0f} µs", 1e6, False),
    "bytes_per_rollout": ("{:,.1f} KB a rollout", 1e-3, False),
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


def _gain(goal: Goal, sides: Mapping[str, Any]) -> float | None:
    """How many times better than the other side, or else than the bound."""
    value, _ = _measured(sides[goal.side.name], goal.quantity)
    if goal.against and goal.against.name not in sides:
        return None
    other = _measured(sides[goal.against.name], goal.quantity)[0] if goal.against else goal.target
    if value is None or other is None:
        return None
    return value / other if _QUANTITIES[goal.quantity][2] else other / value if value else math.inf


def _learnt(goal: Goal, sides: Mapping[str, Any]) -> bool:
    ours, least = sides[goal.side.name], goal.side.learns
    reached = median(ours, "return")
    enough = least is None or (reached is not None and reached >= least)
    return enough and not _measured(ours, goal.quantity)[1]


def _row(title: str, goal: Goal, sides: Mapping[str, Any]) -> tuple[object, ...]:
    ours, peer, ratio = sides[goal.side.name], None, None
    value, cut = _measured(ours, goal.quantity)
    if value is None:
        return title, goal.side.name, "not reported", None, None, None
    if goal.against and (gain := _gain(goal, sides)) is not None:
        theirs, they_were_cut = _measured(sides[goal.against.name], goal.quantity)
        assert theirs is not None
        peer = f"{goal.against.name}: {show(theirs, goal.quantity, they_were_cut)}"
        ratio = "over " * they_were_cut + _ratio(gain, goal.against)
    reached = median(ours, "return")
    shown = ("" if reached is None else f"{reached:,.0f}") + " (did not learn)" * (not _learnt(goal, sides))
    return title, goal.side.name, show(value, goal.quantity, cut), shown, peer, ratio


def _phase_rows(title: str, sides: Mapping[str, Any]) -> Iterator[list[object]]:
    for name, side in sides.items():
        shares = [median(side, phase) for phase in PHASES]
        if any(shares):
            yield [title, name, *(None if share is None else f"{share:.0%}" for share in shares)]


def _taken(cases: Mapping[str, Case], results: Mapping[str, Any]) -> list[tuple[Case, Mapping[str, Any]]]:
    return [(case, results[name]["sides"]) for name, case in cases.items() if name in results]


def _goals(cases: Mapping[str, Case], results: Mapping[str, Any]) -> Iterator[tuple[str, Goal, Any]]:
    for case, sides in _taken(cases, results):
        yield from ((case.title, goal, sides) for goal in case.goals if goal.side.name in sides)


def table(cases: Mapping[str, Case], results: Mapping[str, Any]) -> str:
    """A row for each goal of the cases that have results, but none for a bound on a figure that is also compared."""
    header = ["case", "Sounder", "measured", "return reached", "against", "ratio"]
    rows = [_row(*each) for each in _goals(cases, results)]
    compared = {row[:3] for row in rows if row[-1]}
    return harness.table(header, (row for row in rows if row[-1] or row[:3] not in compared))


def _comparisons(goals: Sequence[Goal], sides: Mapping[str, Any]) -> str:
    """Return the ratio to each other side. Of a peer's forms, which are named after a comma, the fastest counts."""
    ratios: dict[str, tuple[float, str]] = {}
    for goal in goals:
        if goal.against and (gain := _gain(goal, sides)) is not None:
            name = goal.against.name.partition(",")[0] if goal.against.peer else goal.against.name
            name, ratio = name.removeprefix("on "), _ratio(gain, goal.against)
            text = f"{ratio} of {name}" if ratio.endswith("%") else f"{ratio} {name}"
            if _measured(sides[goal.against.name], goal.quantity)[1]:
                text = f"over {text}"
            ratios[name] = min((gain, text), ratios.get(name, (math.inf, "")))
    return "; ".join(text for _, text in ratios.values())


def summary(benchmark: str, cases: Mapping[str, Case], titles: Mapping[str, str]) -> str:
    """Return a short table with a row for each title that has a result.

    A title maps to "CASE/SIDE", or to "CASE" for that case's first side.
    """
    results, rows = harness.load(benchmark), []
    for title, path in titles.items():
        name, _, side = path.partition("/")
        if name not in results:
            continue
        goals, sides = cases[name].goals, results[name]["sides"]
        first = next(goal for goal in goals if side in ("", goal.side.name))
        value, cut = _measured(sides[first.side.name], first.quantity)
        assert value is not None
        shown = show(value, first.quantity, cut) + ("" if _learnt(first, sides) else " (did not learn)")
        alike = [goal for goal in goals if goal.side is first.side and goal.quantity == first.quantity]
        rows.append([title, shown, _comparisons(alike, sides), harness.generation(results[name])])
    return harness.table(["case", "Sounder", "relative speed", "CPU"], rows)


def shortfalls(cases: Mapping[str, Case], results: Mapping[str, Any]) -> Iterator[str]:
    for title, goal, sides in _goals(cases, results):
        gain = _gain(goal, sides)
        if goal.target is not None and gain is not None and gain < (goal.target if goal.against else 1):
            wanted = (
                f"{goal.target:g}× {goal.against.name}" if goal.against else show(goal.target, goal.quantity)
            )
            yield f"{title}: {goal.side.name} is short of {wanted}."


def tables(cases: Mapping[str, Case], results: Mapping[str, Any]) -> str:
    """The table of goals, and Sounder's time split."""
    phases = harness.table(
        ["case", "Sounder", "environment", "acting", "learning", "waiting"],
        (row for case, sides in _taken(cases, results) for row in _phase_rows(case.title, sides)),
    )
    return f"{table(cases, results)}\n\n{phases}"
