"""A graph cut down for printers: one step, with its weights as constants, in few kinds of operation."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sounder._agent.exports.ports import given
from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.graph import Graph
from sounder._compiler.layout import Layout, zeros
from sounder._compiler.operations.elementwise import (
    Elementwise,
    clamp,
    copy,
    detach,
    equal,
    for_each_step,
    sqrt,
    where,
)
from sounder._compiler.operations.lists import indices
from sounder._compiler.operations.movement import columns, put, take, transpose
from sounder._compiler.operations.normalisation import standardise
from sounder._compiler.operations.products import linear, sparse_linear
from sounder._compiler.operations.reductions import add_up, spread
from sounder._compiler.operations.rows import load, observe, recall
from sounder._compiler.operations.sources import NOTHING, argument, constant, parameter
from sounder._compiler.order import within_a_step
from sounder._compiler.sizes import evaluated, lists_in
from sounder._compiler.values import Operation, Value, inputs_first


def numbers(x: Value) -> np.ndarray:
    """Return the numbers of a constant."""
    return np.frombuffer(x.settings[0], np.float32)


def operands(y: Value) -> tuple[Value, ...]:
    """Those of its inputs that have to be computed first."""
    return tuple(x for x in y.inputs if x.per_step)


def filled(width: int, number: float = 0) -> Value:
    return for_each_step(constant(np.full(width, number))) if width else NOTHING


def number_of(size: Any) -> Value | int:
    """Return an integer or a `Size` as an operand."""
    return indices(size, (1, 0)) if lists_in(size) else size


def scaled_within(x: Value, mean: Value, scale: Value, limit: Value) -> Value:
    x = (x - mean) * scale
    return x if numbers(limit)[0] == math.inf else clamp(x, -limit, limit)


def _observe(
    table: Value, mean: Value, scale: Value, limit: Value, offset: int, planes: int, _: bool
) -> Value:
    x = scaled_within(columns(table, offset, mean.width), mean, scale, limit)
    return transpose(x, planes, x.width // planes)


def _recall(table: Value, offset: int, width: int, direction: int) -> Value:
    return columns(table, offset, width) if table.width else filled(width)


def _standardise(x: Value, epsilon: Value, size: int) -> Value:
    centred = x - spread(add_up(x, size) / number_of(size), size)
    return centred * spread(1 / sqrt(add_up(centred * centred, size) / number_of(size) + epsilon), size)


def _in_range(index: Value, count: int) -> Value:
    index = for_each_step(index)
    return equal(index < number_of(count), 1 - (index < 0))


def _is_always_in_range(index: Value, count: Any) -> bool:
    if index.operation is constant:
        least = evaluated(count, dict.fromkeys(lists_in(count), 1))
        return bool(((numbers(index) >= 0) & (numbers(index) < least)).all())
    if index.operation is indices:
        offset, *axes = index.settings
        with contextlib.suppress(ValueError):  # The answer depends on the lengths of the lists.
            spans = [(length - 1) * stride for length, stride in zip(axes[::2], axes[1::2], strict=True)]
            return (
                offset + sum(min(x, 0) for x in spans) >= 0
                and offset + sum(max(x, 0) for x in spans) <= count - 1
            )
    return False


def _take(x: Value, index: Value, run: int) -> Value:
    count = x.width // run
    if _is_always_in_range(index, count):
        return take(x, index, run)
    valid = _in_range(index, count)
    return where(spread(valid, run), take(x, where(valid, index, 0), run), math.nan)


def _put(x: Value, index: Value, run: int, width: int) -> Value:
    valid = _in_range(index, width // run)
    return put(where(spread(valid, run), x, 0), where(valid, index, 0), run, width)


_RULES: dict[Operation, Callable[..., Value]] = {
    load: lambda table, of_bytes: table,
    observe: _observe,
    recall: _recall,
    standardise: _standardise,
    take: _take,
    put: _put,
    sparse_linear: linear,
    columns: columns,
    copy: lambda x: x,
    detach: lambda x: x,
}


def plain(
    roots: Sequence[Value],
    sources: Mapping[Value, Value],
    readers: Mapping[Operation, Callable[..., Value]],
    sizes: Mapping[int, Any],
) -> list[Value]:
    """`sources` gives a value for each parameter and argument, and has constants for those that steps share.

    `readers` are the rules for reading lists, and `sizes` has the `Size` of each list, or 1 for one that is not given.
    In the result, every value is a constant or has a row for each step, and every index is in range.
    """
    new, rules = dict(sources), {**_RULES, **readers}
    for y in inputs_first(roots, within_a_step):
        if y.operation not in (parameter, argument):
            inputs, rule = tuple(new[x] for x in within_a_step(y)), rules.get(y.operation)
            settings = tuple(evaluated(setting, sizes) for setting in y.settings)
            new[y] = rule(*inputs, *settings) if rule and y.per_step else y.operation.node(inputs, settings)
    return _folded([for_each_step(new[root]) for root in roots])


def _folded(roots: list[Value]) -> list[Value]:
    """What is the same at every step is computed now."""
    order = [y for y in inputs_first(roots, operands) if y.operation is not given]
    shared = dict.fromkeys(
        x for y in order for x in y.inputs if not x.per_step and x.operation is not constant
    )
    outputs = tuple((str(n), for_each_step(x)) for n, x in enumerate(shared))
    tables = {name: np.zeros((1, x.width), np.float32) for name, x in outputs}
    if outputs:
        engine = CompiledEngine(Graph({}, Layout(), {}), zeros(0))
        engine.forward(outputs, Arguments(tables, 1), np.zeros(1, np.int64))
    new = dict(zip(shared, map(constant, tables.values()), strict=True))
    for y in order:
        inputs = [new.get(x, x) for x in y.inputs]
        if isinstance(y.operation, Elementwise) and y.operation is not for_each_step:
            inputs = [x if x.per_step else _one_if_all_equal(x) for x in inputs]
        new[y] = y.operation.node(tuple(inputs), y.settings)
    return [new.get(root, root) for root in roots]


def _one_if_all_equal(x: Value) -> Value:
    return constant(numbers(x)[0]) if (numbers(x) == numbers(x)[0]).all() else x
