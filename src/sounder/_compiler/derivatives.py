"""Differentiation turns a graph into a graph, so an engine only ever runs forward. Nothing here knows a rule."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence

from sounder._compiler.operations.elementwise import for_each_step
from sounder._compiler.operations.lists import indices
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.reductions import total
from sounder._compiler.operations.rows import load, recall
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.order import dependants, reachable
from sounder._compiler.values import Placed, Value


def _sum(parts: list[Placed], like: Value) -> Value:
    """Parts that lie side by side are joined, and only what overlaps is added."""
    ends = {end for offset, part in parts for end in (offset, offset + part.width)}
    segments = []
    for begin, end in itertools.pairwise(sorted(ends | {0, like.width})):
        terms = [
            columns(part, begin - at, end - begin) for at, part in parts if at <= begin < at + part.width
        ]
        segments.append(functools.reduce(operator.add, terms) if terms else indices(0, (end - begin, 0)))
    return for_each_step(join(*segments)) if like.per_step else join(*segments)


def _fitted(gradient: Value, x: Value) -> Placed:
    """A shared input was used by every step, and perhaps by several columns."""
    if x.per_step:
        return Placed(0, for_each_step(gradient))
    return Placed(0, total(gradient, x.width) if gradient.per_step or gradient.width > x.width else gradient)


def gradients(seeds: Iterable[tuple[Value, Value]], of: Sequence[Value]) -> list[Value]:
    """The gradients of these values, when each seed's first has its second as its gradient."""
    parts: defaultdict[Value, list[Placed]] = defaultdict(list)
    for value, seed in seeds:
        parts[value].append(_fitted(seed, value))
    values = reachable(parts)
    active = dependants(values, set(of).__contains__)
    # What a step recalls of the one before, that one's gradient recalls of it.
    returning: dict[Value, Value] = {}
    for value in values:
        if value.operation is recall and value in active:
            returning[value] = recall(NOTHING, 0, value.width, -value.settings[-1])
            parts[value.inputs[1]].append(Placed(0, returning[value]))
    for y in reversed(values):
        if y in returning:
            recall.feed(returning[y], _sum(parts[y], y))
        elif parts[y] and not active.isdisjoint(y.inputs):
            dy = _sum(parts[y], y)
            for k, x in enumerate(y.inputs):
                if (
                    x in active
                    and (dx := y.operation.derivative(k, dy, y, *y.inputs, *y.settings)) is not None
                ):
                    parts[x].append(dx if isinstance(dx, Placed) else _fitted(dx, x))
    return [_sum(parts[value], value) for value in of]


def gauss_newton(
    seed: tuple[Value, Value], outputs: Value, parameters: Sequence[Value], directions: Sequence[Value]
) -> list[Value]:
    """`Jᵀ H J v`, for the Jacobian `J` of `outputs` and the Hessian `H` of a function of them, which `seed` weighs.

    At that function's minimum, this is its Hessian with respect to the parameters, times the `directions` `v`.
    """
    # The backward pass is linear in what it is given, so its own gradient is `J v`. `anything` is never read.
    anything = load("anything", outputs.width)
    (change,) = gradients(
        zip(gradients([(outputs, anything)], parameters), directions, strict=True), [anything]
    )
    (slope,) = gradients([seed], [outputs])
    return gradients([(slope, change)], parameters)
