"""Lets Python's signal handlers run during a long compiled loop, so that Ctrl-C and SIGTERM can end it."""

import math
import operator
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from sounder._envs.compiled.kinds import Variables, operator_of
from sounder._envs.compiled.numba_internals import cgutils, compute_cfg_from_blocks, statements
from sounder._kernels.clock import now
from sounder._kernels.numba_internals import call_named

_INT32, _DOUBLE = ir.IntType(32), ir.DoubleType()
_TURNS = 128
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


def polled_statements(blocks: dict[int, Any], variables: Variables) -> dict[int, Any]:
    """Return the `id` of a statement in each loop that may last, with the loop's iterator if that is a range's.

    An innermost `for` loop that calls none of the user's functions soon ends, and must stay fast.
    """
    loops, polled = compute_cfg_from_blocks(blocks).loops(), dict[int, Any]()
    for header, loop in loops.items():
        assignments = blocks[header].find_insts(statements.Assign)
        step = next((each for each in assignments if getattr(each.value, "op", None) == "iternext"), None)
        kind = step and variables.type(step.value.value)
        calls = (each for label in loop.body for each in blocks[label].find_exprs("call"))
        is_inner = not any(label in loops for label in loop.body - {header})
        if step is None or isinstance(kind, types.ListIter | types.Generator):
            polled[id(blocks[header].body[0])] = None
        elif (not is_inner or any(map(variables.calls_own_code, calls))) and not _is_short(
            step.value.value, variables
        ):
            polled[id(step)] = step.value.value if isinstance(kind, types.RangeIteratorType) else None
    return polled


def _is_short(items: Any, variables: Variables) -> bool:
    """Return whether a loop is over a tuple or a short constant range. A poll would keep it from being unrolled."""
    source = variables.source(items)
    if getattr(source, "op", None) == "getiter":
        return _is_short(source.value, variables)
    if getattr(source, "op", None) == "call":
        function, arguments = variables.callee(source)
        if function in (enumerate, zip):
            return _is_short(arguments[0], variables)
        if function is range:
            return all(abs(_constant(each, variables)) < _TURNS for each in arguments)
    return isinstance(variables.type(items), types.BaseTuple)


def _constant(variable: Any, variables: Variables) -> float:
    """Return the value of a sum of constants, or NaN for anything else."""
    source = variables.source(variable)
    if isinstance(source, statements.Expr):
        function = operator_of(source)
        if function in (operator.neg, operator.add, operator.sub):
            return function(*(_constant(each, variables) for each in source.list_vars()))
    elif isinstance(value := getattr(source, "value", None), int):
        return value
    return math.nan


def _seconds() -> float:
    return now()


def emit_poll(context: Any, builder: Any, iterator: tuple[Any, Any] | None) -> None:
    """Emit a look at the clock, in one of every `_TURNS` turns of a loop.

    A range's `iterator`, a type and a value, counts them already. So nothing is left of this in a short range.
    """
    if iterator:
        count = builder.load(context.make_helper(builder, *iterator).count)
    else:
        turns = cgutils.alloca_once(builder, _INT32)
        builder.store(count := builder.add(builder.load(turns), _INT32(1)), turns)
    last = count.type(_TURNS - 1)
    with cgutils.if_unlikely(builder, builder.icmp_unsigned("==", builder.and_(count, last), last)):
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
