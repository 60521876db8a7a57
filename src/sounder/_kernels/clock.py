"""The time, inside a kernel."""

import sys
import time
from typing import Any

from llvmlite import ir
from numba import float64
from numba.extending import intrinsic

from sounder._kernels.numba_internals import call_named, stack_slot

_INT32, _INT64, _DOUBLE = ir.IntType(32), ir.IntType(64), ir.DoubleType()

if sys.platform == "win32":

    def _emit_seconds(builder: Any) -> Any:
        def query(name: str) -> Any:
            call_named(builder, name, _INT32, slot := stack_slot(builder, _INT64(0)))
            return builder.sitofp(builder.load(slot), _DOUBLE)

        return builder.fdiv(query("QueryPerformanceCounter"), query("QueryPerformanceFrequency"))

else:
    if sys.platform == "darwin":
        _CLOCK = time.CLOCK_UPTIME_RAW  # Its monotonic clock counts whole microseconds.
    else:
        _CLOCK = time.CLOCK_MONOTONIC

    def _emit_seconds(builder: Any) -> Any:
        slot = stack_slot(builder, ir.LiteralStructType([_INT64] * 2)(None))
        call_named(builder, "clock_gettime", _INT32, _INT32(_CLOCK), slot)
        whole, nanoseconds = (
            builder.sitofp(builder.extract_value(builder.load(slot), n), _DOUBLE) for n in range(2)
        )
        return builder.fadd(whole, builder.fmul(nanoseconds, _DOUBLE(1e-9)))


@intrinsic
def now(typing: Any) -> Any:
    """Return the time. Only differences mean anything, as with `time.perf_counter`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _emit_seconds(builder)

    return float64(), generate
