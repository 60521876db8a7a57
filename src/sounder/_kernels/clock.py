"""The time, inside a kernel."""

import time
from typing import Any

from llvmlite import ir
from numba import float64
from numba.extending import intrinsic

from sounder._kernels.numba_internals import call_named, stack_slot

_TIMESPEC = ir.LiteralStructType([ir.IntType(64)] * 2)


@intrinsic
def now(typing: Any) -> Any:
    """As `time.monotonic`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        slot, code = stack_slot(builder, _TIMESPEC(None)), ir.IntType(32)
        call_named(builder, "clock_gettime", code, code(time.CLOCK_MONOTONIC), slot)
        whole, nanoseconds = (
            builder.sitofp(builder.extract_value(builder.load(slot), n), ir.DoubleType()) for n in range(2)
        )
        return builder.fadd(whole, builder.fmul(nanoseconds, ir.DoubleType()(1e-9)))

    return float64(), generate
