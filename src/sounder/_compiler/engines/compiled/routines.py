"""Each operation's kernel as a routine for the interpreter, which is compiled and cached by itself."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64

from sounder._compiler.engines.compiled import interpreter
from sounder._compiler.engines.compiled.fusion import Chain, parts_of
from sounder._compiler.engines.compiled.interpreter import CURSOR, OPERAND_FIELDS, OPERANDS, ROUTINE
from sounder._compiler.operations.elementwise import Elementwise
from sounder._compiler.values import Cursor, Operation
from sounder._kernels.jit import MATRIX, Routine, record_type
from sounder._kernels.lanes import Strided, emit_elementwise
from sounder._kernels.numba_internals import call_inner, make_array

_INT64 = ir.IntType(64)
_SOURCES = Path(__file__), Path(interpreter.__file__), Path(inspect.getfile(Cursor))


def _fields(builder: Any, instruction: Any, first: int) -> Iterator[Any]:
    return (builder.load(builder.gep(instruction, [_INT64(n)])) for n in itertools.count(first))


def _operands(builder: Any, task: Any, instruction: Any, first_row: Any) -> Iterator[Strided]:
    fields = _fields(builder, instruction, 1)
    while True:
        base, offset, hop, stride, width = itertools.islice(fields, OPERAND_FIELDS)
        start = builder.add(builder.load(builder.gep(task, [base])), offset)
        address = builder.add(start, builder.mul(hop, first_row))
        yield Strided(builder.inttoptr(address, ir.FloatType().as_pointer()), stride, width)


def _emit(operation: Operation, context: Any, builder: Any, *parameters: Any) -> None:
    """Emit the reading of an instruction's fields, and the operation on them."""
    task, instruction, cursor, rows, first_row = parameters
    operands = _operands(builder, task, instruction, first_row)
    settings = _fields(builder, instruction, 1 + OPERANDS * OPERAND_FIELDS)

    def height(operand: Strided) -> Any:
        return builder.select(builder.icmp_signed("==", operand.stride, _INT64(0)), _INT64(1), rows)

    def argument(kind: Any) -> tuple[Any, Any]:
        if kind is Cursor:
            return CURSOR, builder.load(builder.bitcast(cursor, context.get_value_type(CURSOR).as_pointer()))
        if kind is np.ndarray:
            x = next(operands)
            return MATRIX, make_array(context, builder, MATRIX, x.data, [height(x), x.width])
        if kind is int:
            return int64, next(settings)
        record = record_type(kind, *[int64] * len(kind._fields))
        return record, context.make_tuple(builder, record, [next(settings) for _ in kind._fields])

    if isinstance(operation, Elementwise):
        out, *inputs = itertools.islice(operands, 1 + operation.arity)
        emit_elementwise(builder, operation.formula, height(out), out, inputs)
    else:
        kinds = [each.annotation for each in inspect.signature(operation.kernel).parameters.values()]
        call_inner(context, builder, operation.kernel, *zip(*map(argument, kinds), strict=True))


@functools.cache
def routine_of(operation: Operation) -> Routine:
    """Return an operation's routine. Its address, `compiled`, holds in this process only."""
    parts = parts_of(operation.expression) if isinstance(operation, Chain) else []
    operations = [operation, *(part for part in parts if isinstance(part, Operation))]
    code = [each.formula if isinstance(each, Elementwise) else each.kernel.py_func for each in operations]
    sources = {*_SOURCES, *(Path(inspect.getfile(each)) for each in (*code, type(operation)))}
    name, emit = "chain" if parts else operation.name, functools.partial(_emit, operation)
    return Routine(name, ROUTINE, emit, [*sources], operation.name.encode())
