"""Many minibatches without a return to Python: on one thread, or with actor and critic on one each.

Two threads have only the gradient's norm in common, so they meet once a minibatch. One thread does the
same arithmetic in the same order, and the weights come out identical.
"""

import math
import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import float64, int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from sounder._kernels.descent import count_step, squared_norm, step, steps_taken
from sounder._kernels.jit import inner, kernel
from sounder._kernels.linking import by_symbol
from sounder._kernels.network import differentiate, own_weights
from sounder._kernels.records import (
    DESCENT,
    DOUBLES,
    INDICES,
    INPUTS,
    PROGRAM,
    SAMPLES,
    TERMS,
    VECTOR,
    Descent,
    Inputs,
    Program,
    Samples,
    Terms,
)

MEETING_SHAPE = (2, 16)
"""A row for each thread, on cache lines of its own: the minibatches it has reached, then squared norms."""
GONE = 2.0**62
"""Written as a thread's count, it tells the other not to wait."""
_SPINS = 2000
_differentiate = by_symbol(differentiate)


@intrinsic
def _announce(typing: Any, row: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row = context.make_array(signature.args[0])(context, builder, arguments[0])
        builder.store_atomic(arguments[1], row.data, "release", 8)

    return types.void(row, types.float64), generate


@intrinsic
def _announced(typing: Any, row: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = context.make_array(signature.args[0])(context, builder, arguments[0])
        return builder.load_atomic(row.data, "acquire", 8)

    return types.float64(row), generate


@intrinsic
def _give_way(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if sys.platform != "win32":
            kind = ir.FunctionType(ir.IntType(32), [])
            builder.call(cgutils.get_or_insert_function(builder.module, kind, "sched_yield"), [])

    return types.void(), generate


@inner
def _meet(own: np.ndarray, other: np.ndarray, k: int, square: np.float32) -> np.float32:
    """Swap squared norms. They alternate between two places, as the other may still be reading the last."""
    own[1 + k % 2] = square
    _announce(own, k + 1)
    spins = 0
    while _announced(other) <= k:
        spins += 1
        if spins > _SPINS:
            _give_way()
    return np.float32(other[1 + k % 2])


@kernel(
    (
        PROGRAM,
        INPUTS,
        SAMPLES,
        TERMS,
        INDICES,
        INDICES,
        int64,
        VECTOR,
        DOUBLES,
        DESCENT,
        float64,
        float64[:, ::1],
    )
)
def train(
    program: Program,
    inputs: Inputs,
    samples: Samples,
    terms: Terms,
    rows: np.ndarray,
    edges: np.ndarray,
    length: int,
    gradient: np.ndarray,
    sums: np.ndarray,
    optimizer: Descent,
    rate: float,
    meeting: np.ndarray,
) -> None:
    """A gradient and a step for each minibatch, `rows[edges[k] : edges[k + 1]]`.

    If the program is only the actor or only the critic, another thread must run the other with the same `meeting`.
    """
    (begin, end), middle, count = own_weights(program), program.critic_at, steps_taken(optimizer)
    side, alone = int(program.first_layer > 0), end - begin == len(gradient)
    halves = meeting[side, 3:5]
    for k in range(len(edges) - 1):
        part = rows[edges[k] : edges[k + 1]]
        valid = _differentiate(program, inputs, samples, terms, part, length, gradient, sums)
        # Stored, so that the compiler cannot merge the two sums and round them differently.
        halves[0], halves[1] = squared_norm(gradient[begin:middle]), squared_norm(gradient[middle:end])
        square = np.float32(halves[0] + halves[1])
        if not alone:
            square += _meet(meeting[side], meeting[1 - side], k, square)
            if meeting[1 - side, 0] == GONE:
                return
        if valid and side == 0:
            count_step(optimizer, square)
        if valid and math.isfinite(square):
            count += 1
            step(optimizer, gradient, begin, middle, square, count, rate)
            step(optimizer, gradient, middle, end, square, count, rate)
