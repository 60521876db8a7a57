"""The compiled parts of a call: watching Python's objects, moving tensors in and out of a tape, and the optimizers."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types
from numba.extending import intrinsic

from sounder._compiler.engines.compiled import interpreter
from sounder._compiler.engines.compiled.interpreter import play
from sounder._kernels.jit import INDEX_ROWS, INDICES, VECTOR, inner, kernel
from sounder._kernels.numba_internals import call_named
from sounder._kernels.optimizer import Rates, adam, rmsprop, sgd, sgd_with_momentum
from sounder._kernels.views import bytes_at, caller, doubles_at, floats_at, integers_at, vector_of

FLOAT32, FLOAT64, INT64, INT32, BYTE = range(5)
PLACE, FIELD, TABLE, KIND, OUTER, COUNT, INNER, BOUND = range(8)
"""A move's fields. The tensor is `[outer, count, inner]`, and its float32 table `[count, outer, inner]`.

An input's `place` is that of its address among the call's. With a `field`, the task gets that address, and nothing is
copied. With a `bound`, no number may be larger. An output's `place` is its address, and with a `bound` it may not
be NaN.
"""
BEYOND_BOUND = -1.0
ADAM, RMSPROP, SGD, MOMENTUM = range(4)
_INT64 = ir.IntType(64)
_play = caller(int64(*play.signatures[0]))
_int32s_at = vector_of(types.int32)


def _python(name: str, count: int, gives_object: bool) -> Any:
    """Return a function of Python's stable C interface, which takes so many objects by their addresses."""

    @intrinsic
    def call(typing: Any, addresses: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = context.get_value_type(types.pyobject)
            objects = (builder.inttoptr(builder.extract_value(arguments[0], n), kind) for n in range(count))
            result = call_named(builder, name, kind if gives_object else _INT64, *objects)
            return builder.ptrtoint(result, _INT64) if gives_object else result

        return int64(addresses), generate

    return call


_item_of, _length_of = _python("PyDict_GetItem", 2, True), _python("PyObject_Size", 1, False)


@kernel((INDEX_ROWS,), ahead=False, holds_gil=True)
def objects_unchanged(rows: np.ndarray) -> bool:
    """A row has the addresses of a dict, a key and its value or 0; or a container's address, 0 and its length."""
    for n in range(len(rows)):
        if (_item_of((rows[n, 0], rows[n, 1])) if rows[n, 1] else _length_of((rows[n, 0],))) != rows[n, 2]:
            return False
    return True


@inner
def _swap_axes(target: np.ndarray, source: np.ndarray, first: int, second: int, run: int) -> None:
    """Copy `[first, second, run]` into `[second, first, run]`."""
    if first == 1 or second == 1:
        first, second, run = 1, 1, first * second * run
    for a in range(first):
        for b in range(second):
            to, of = np.uint64((b * first + a) * run), np.uint64((a * second + b) * run)
            for i in range(np.uint64(run)):
                target[to + i] = source[of + i]


@inner
def _is_within(table: np.ndarray, bound: np.float32) -> bool:
    """A NaN is not."""
    within = True
    for i in range(len(table)):
        within &= abs(table[i]) <= bound
    return within


@inner
def _take_in(task: np.ndarray, addresses: np.ndarray, moves: np.ndarray) -> bool:
    for n in range(len(moves)):
        at, kind = addresses[moves[n, PLACE]], moves[n, KIND]
        if moves[n, FIELD]:
            task[moves[n, FIELD]] = at
            continue
        outer, count, run = moves[n, OUTER], moves[n, COUNT], moves[n, INNER]
        table = floats_at(moves[n, TABLE], outer * count * run)
        if kind == FLOAT32:
            _swap_axes(table, floats_at(at, 0), outer, count, run)
        elif kind == FLOAT64:
            _swap_axes(table, doubles_at(at, 0), outer, count, run)
        elif kind == INT64:
            _swap_axes(table, integers_at(at, 0), outer, count, run)
        elif kind == INT32:
            _swap_axes(table, _int32s_at(at, 0), outer, count, run)
        else:
            _swap_axes(table, bytes_at(at, 0), outer, count, run)
        if moves[n, BOUND] and not _is_within(table, np.float32(moves[n, BOUND])):
            return False
    return True


@inner
def _give_out(moves: np.ndarray) -> bool:
    for n in range(len(moves)):
        at, kind = moves[n, PLACE], moves[n, KIND]
        outer, count, run = moves[n, OUTER], moves[n, COUNT], moves[n, INNER]
        table = floats_at(moves[n, TABLE], outer * count * run)
        if moves[n, BOUND] and not _is_within(table, np.float32(math.inf)):
            return False
        if kind == FLOAT32:
            _swap_axes(floats_at(at, 0), table, count, outer, run)
        elif kind == FLOAT64:
            _swap_axes(doubles_at(at, 0), table, count, outer, run)
        elif kind == INT64:
            _swap_axes(integers_at(at, 0), table, count, outer, run)
        elif kind == INT32:
            _swap_axes(_int32s_at(at, 0), table, count, outer, run)
        else:
            _swap_axes(bytes_at(at, 0), table, count, outer, run)
    return True


@kernel(
    (int64, INDICES, INDICES, INDEX_ROWS, INDEX_ROWS, VECTOR, INDICES),
    calls=[Path(interpreter.__file__)],
    ahead=False,
)
def compute(
    player: int,
    task: np.ndarray,
    rows: np.ndarray,
    inputs: np.ndarray,
    outputs: np.ndarray,
    gradient: np.ndarray,
    addresses: np.ndarray,
) -> float:
    """Play a tape between the moves of its `inputs` and its `outputs`, and return the norm of the `gradient`.

    That is NaN if an output is, and `BEYOND_BOUND` if an input is too large.
    """
    if not _take_in(task, addresses, inputs):
        return BEYOND_BOUND
    _play(player, task, rows, np.int64(1), np.int64(0))
    square = np.float32(0)
    for i in range(len(gradient)):
        square += gradient[i] * gradient[i]
    return math.sqrt(square) if _give_out(outputs) else math.nan


@kernel((INDEX_ROWS, types.float64[:, ::1], VECTOR, types.float64), ahead=False)
def descend(parameters: np.ndarray, groups: np.ndarray, gradient: np.ndarray, clip: float) -> None:
    """Scale the gradient by `clip`, and step each parameter.

    A parameter's row has its group, its gradient's offset and its size; the addresses of itself, its two moments and
    its count of steps; and that count's kind. A group's row has its rule, its `Rates`, and three numbers of the rule's.
    """
    for i in range(len(gradient) if clip < 1 else 0):
        gradient[i] *= np.float32(clip)
    for n in range(len(parameters)):
        k, offset, size = parameters[n, 0], parameters[n, 1], parameters[n, 2]
        weights, slope = floats_at(parameters[n, 3], size), gradient[offset : offset + size]
        first, second = floats_at(parameters[n, 4], size), floats_at(parameters[n, 5], size)
        count, counter = 0.0, parameters[n, 6]
        if counter and parameters[n, 7] == FLOAT64:
            count = doubles_at(counter, 1)[0] = doubles_at(counter, 1)[0] + 1
        elif counter:
            count = floats_at(counter, 1)[0] = floats_at(counter, 1)[0] + 1
        rule, rates = groups[k, 0], Rates(groups[k, 1], groups[k, 2], groups[k, 3], groups[k, 4], 0.0)
        a, b, c = groups[k, 5], groups[k, 6], groups[k, 7]
        if rule == ADAM:
            adam(weights, slope, first, second, rates, a, b, c, count)
        elif rule == RMSPROP:
            rmsprop(weights, slope, first, rates, a, b, c)
        elif rule == MOMENTUM:
            sgd_with_momentum(weights, slope, first, rates, a, b, c != 0)
        else:
            sgd(weights, slope, rates)
