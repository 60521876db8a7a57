"""In what order a graph's values can be computed. Only those on a cycle through time go one step at a time."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from sounder._compiler.operations.rows import recall
from sounder._compiler.values import Value, inputs_first


class Stage(NamedTuple):
    """One value for all steps at once if `direction` is 0; otherwise a loop, forward (1) or backward (-1) in time."""

    values: tuple[Value, ...]
    direction: int


def within_a_step(value: Value) -> tuple[Value, ...]:
    """Its inputs, but for what it recalls of another step."""
    return value.inputs[:1] if value.operation is recall else value.inputs


def reachable(roots: Iterable[Value]) -> list[Value]:
    """All that the roots depend on, each after its inputs `within_a_step`."""
    return inputs_first(inputs_first(roots, lambda value: value.inputs), within_a_step)


def dependants(values: list[Value], is_origin: Callable[[Value], bool]) -> set[Value]:
    """Those of the `reachable` values that are an origin or depend on one, at any step."""
    found, count = set(filter(is_origin, values)), -1
    while count < len(found):
        count = len(found)
        for value in values:
            if not found.isdisjoint(value.inputs):
                found.add(value)
    return found


def stages(roots: Iterable[Value]) -> list[Stage]:
    roots = list(roots)
    values = reachable(roots)
    stage_of: dict[Value, Stage] = {}
    for value in values:
        if value.operation is recall and value not in stage_of:
            cycle = dependants(reachable([value]), {value}.__contains__)
            loop = Stage(tuple(each for each in values if each in cycle), value.settings[-1])
            stage_of |= dict.fromkeys(loop.values, loop)
    stage_of |= {value: Stage((value,), 0) for value in values if value not in stage_of}
    return inputs_first(
        (stage_of[root] for root in roots),
        lambda stage: [stage_of[each] for value in stage.values for each in value.inputs],
    )
