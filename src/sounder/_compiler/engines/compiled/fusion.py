"""Rewriting a graph, once it has been differentiated, into one that the kernels compute more quickly."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from sounder._compiler.engines.compiled.interpreter import OPERANDS
from sounder._compiler.graph import substitute_all
from sounder._compiler.operations.elementwise import Elementwise, detach, for_each_step
from sounder._compiler.operations.movement import transpose
from sounder._compiler.operations.products import dots, linear, outer, sparse_linear
from sounder._compiler.order import reachable
from sounder._compiler.sizes import Size
from sounder._compiler.values import Value
from sounder._kernels.simd import LANES

Expression = int | tuple[Any, ...]
"""An input's place, or an element-wise operation followed by the expressions of its operands."""
_NARROW, _LARGE = LANES // 4, 1024
"""Columns too few for a tile's lanes; and for each so many weights, one more row is not worth transposing them for."""
_WORTH_FUSING, _LONGEST_CHAIN = 16, 12
"""Columns, and operations. Each chain is compiled by itself, which narrower ones would never pay for."""


class Chain(Elementwise):
    """Element-wise operations in one pass over memory. Each rounds as it would alone."""

    def __init__(self, expression: Expression, arity: int) -> None:
        self.name = " ".join(str(getattr(part, "name", part)) for part in parts_of(expression))
        self.expression, self.arity = expression, arity
        self.formula = lambda *inputs: _evaluate(expression, inputs)


def _evaluate(expression: Expression, inputs: Sequence[Any]) -> Any:
    if isinstance(expression, int):
        return inputs[expression]
    return expression[0].formula(*(_evaluate(each, inputs) for each in expression[1:])).rounded()


def parts_of(expression: Expression) -> list[Elementwise | int]:
    """Return the operations and the inputs' places, in prefix order."""
    if isinstance(expression, int):
        return [expression]
    return [expression[0], *(part for each in expression[1:] for part in parts_of(each))]


_chain = functools.cache(Chain)


def _expression(operation: Any, operands: Sequence[Expression]) -> Expression:
    def filled(expression: Expression) -> Expression:
        if isinstance(expression, int):
            return operands[expression]
        return expression[0], *map(filled, expression[1:])

    return filled(operation.expression) if isinstance(operation, Chain) else (operation, *operands)


def _merged(operation: Any, inputs: Sequence[Value], absorbed: Sequence[bool]) -> Value | None:
    """Return one chain for an operation and those of its inputs that are `absorbed`, unless that is too much."""
    places: dict[Value, int] = {}

    def place(x: Value) -> int:
        return places.setdefault(x, len(places))

    operands = [
        _expression(x.operation, [*map(place, x.inputs)]) if within else place(x)
        for x, within in zip(inputs, absorbed, strict=True)
    ]
    expression = _expression(operation, operands)
    length = sum(not isinstance(part, int) for part in parts_of(expression))
    if len(places) >= OPERANDS or length > _LONGEST_CHAIN:
        return None
    return _chain(expression, len(places)).node(tuple(places), ())


def _fuse(roots: list[Value]) -> list[Value]:
    """An operation takes in those of its inputs that nothing else reads."""
    readers = Counter([*roots, *(x for value in reachable(roots) for x in value.inputs)])

    def is_link(value: Value) -> bool:
        is_wide = isinstance(value.width, Size) or value.width >= _WORTH_FUSING
        return is_wide and isinstance(value.operation, Elementwise) and value.operation is not for_each_step

    def replacement(value: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not is_link(value):
            return None
        absorbed = [readers[x] == 1 and is_link(x) and x.per_step == value.per_step for x in value.inputs]
        return _merged(value.operation, inputs, absorbed) if any(absorbed) else None

    return substitute_all(roots, replacement)


def _orient(value: Value, inputs: tuple[Value, ...], rows: int | None) -> Value | None:
    """Turn a product so that its long side fills the lanes, and so that its weights need no transposing."""
    if value.operation is detach:
        return inputs[0]
    if value.operation in (linear, sparse_linear):
        (x, w, start), (depth, width) = inputs, value.settings
        turned = transpose(w, depth, width)
        is_known = rows is not None and not isinstance(x.width, Size)
        is_few = is_known and (rows or 0) * x.width // depth <= max(depth // 8, w.width // _LARGE)
        if width == 1 or (depth >= LANES and (width <= _NARROW or (is_few and turned in w.inputs))):
            return dots(x, turned, start, depth, width)
    if value.operation is outer and 1 < value.settings[1] <= _NARROW and value.settings[0] >= LANES:
        return transpose(outer(*inputs[::-1], *value.settings[::-1]), *value.settings[::-1])
    if value.operation is transpose:
        (x,), (depth, width) = inputs, value.settings
        if x.operation is outer and x.settings == value.settings and depth % LANES == 0:
            return outer(*x.inputs[::-1], width, depth)
        return transpose(x, depth, width)
    return None


def quickened(roots: Sequence[Value], rows: int | None) -> list[Value]:
    """Return values that compute the same. They will be given so many `rows` at most, if that is known."""
    return _fuse(substitute_all(roots, functools.partial(_orient, rows=rows)))
