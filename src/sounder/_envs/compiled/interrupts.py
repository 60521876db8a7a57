"""Lets Python's signal handlers run during a long compiled loop, so that Ctrl-C and SIGTERM can end it."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from sounder._envs.compiled.kinds import Variables
from sounder._envs.compiled.numba_internals import cgutils, compute_cfg_from_blocks
from sounder._kernels.clock import now
from sounder._kernels.numba_internals import call_named

_INT8, _INT32, _DOUBLE = ir.IntType(8), ir.IntType(32), ir.DoubleType()
_PAUSE = 0.1
"""The least seconds between two looks for a signal. A look takes the interpreter's lock."""
_SYMBOL = "sounder_polls"
_NEXT_LOOK, _INTERRUPTED = range(2)
_polls = np.zeros(2)
binding.add_symbol(_SYMBOL, _polls.ctypes.data)


def take_interruption() -> bool:
    """Return whether the last exception that left compiled code was a signal handler's."""
    interrupted, _polls[_INTERRUPTED] = _polls[_INTERRUPTED], 0
    return bool(interrupted)


def open_ended_loops(blocks: dict[int, Any], variables: Variables) -> set[int]:
    """Return the first blocks of all loops but the innermost `for` loops, which soon end and must stay fast."""
    loops = compute_cfg_from_blocks(blocks).loops()

    def is_short(header: int) -> bool:
        body = loops[header].body
        steps = [variables.type(each.value) for each in blocks[header].find_exprs("iternext")]
        calls = (each for label in body for each in blocks[label].find_exprs("call"))
        return (
            any(not isinstance(each, types.ListIter | types.Generator) for each in steps)
            and not any(label in loops for label in body - {header})
            and not any(map(variables.calls_own_code, calls))
        )

    return {header for header in loops if not is_short(header)}


def _seconds() -> float:
    return now()


def emit_poll(context: Any, builder: Any) -> None:
    """Emit a count of a loop's turns, which looks at the clock whenever a byte wraps round."""
    turns = cgutils.alloca_once(builder, _INT8)
    builder.store(count := builder.add(builder.load(turns), _INT8(1)), turns)
    with cgutils.if_unlikely(builder, builder.icmp_unsigned("==", count, _INT8(0))):
        polls = builder.module.globals.get(_SYMBOL) or ir.GlobalVariable(builder.module, _DOUBLE, _SYMBOL)
        next_look, interrupted = (builder.gep(polls, [_INT32(n)]) for n in (_NEXT_LOOK, _INTERRUPTED))
        seconds = context.compile_internal(builder, _seconds, types.float64(), [])
        with builder.if_then(builder.fcmp_ordered(">", seconds, builder.load(next_look))):
            builder.store(builder.fadd(seconds, _DOUBLE(_PAUSE)), next_look)
            lock = call_named(builder, "PyGILState_Ensure", _INT32)
            raised = call_named(builder, "PyErr_CheckSignals", _INT32)
            call_named(builder, "PyGILState_Release", ir.VoidType(), lock)
            with builder.if_then(builder.icmp_signed("!=", raised, _INT32(0))):
                builder.store(_DOUBLE(1), interrupted)
                context.call_conv.return_exc(builder)
