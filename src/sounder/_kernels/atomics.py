"""Counters in shared memory that order the reads and writes around them, on any processor."""

import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types
from numba.extending import intrinsic

from sounder._kernels.jit import INDICES, inner, kernel
from sounder._kernels.numba_internals import call_named
from sounder._kernels.views import element

_SPINS = 2000


@intrinsic
def acquire(typing: Any, counters: Any, index: Any) -> Any:
    """Read a counter. All that was written before its `release` can then be read."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(element(context, builder, counters, *arguments), "acquire", 8)

    return int64(counters, int64), generate


@intrinsic
def release(typing: Any, counters: Any, index: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store_atomic(arguments[2], element(context, builder, counters, *arguments[:2]), "release", 8)

    return types.void(counters, int64, int64), generate


@intrinsic
def advance_from(typing: Any, counters: Any, index: Any, count: Any) -> Any:
    """Add one to a counter if it is at `count`, and say whether it was. Of several threads, one succeeds."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        counter, old = element(context, builder, counters, *arguments[:2]), arguments[2]
        exchange = builder.cmpxchg(counter, old, builder.add(old, old.type(1)), "acq_rel", "acquire")
        return builder.extract_value(exchange, 1)

    return types.boolean(counters, int64, int64), generate


@intrinsic
def _fence(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("acq_rel")

    return types.void(), generate


@intrinsic
def _give_way(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        call_named(builder, "SwitchToThread" if sys.platform == "win32" else "sched_yield", ir.IntType(32))

    return types.void(), generate


@inner
def wait_for(counters: np.ndarray, index: int, count: int, patience: int | np.int64) -> bool:
    """Spin until a counter reaches `count`, and then offer the core to others, `patience` times at most."""
    spins = 0
    while acquire(counters, index) < count:
        spins += 1
        if spins > _SPINS:
            if spins - _SPINS > patience:
                return False
            _give_way()
    return True


@kernel((INDICES, int64))
def write_sequence(sequence: np.ndarray, count: int) -> None:
    """Set a sequence lock's counter: after the writes that came before, and before those that follow."""
    release(sequence, 0, count)
    _fence()


@kernel((INDICES,))
def read_sequence(sequence: np.ndarray) -> int:
    """Read a sequence lock's counter: after the reads that came before, and before those that follow."""
    _fence()
    return acquire(sequence, 0)
