"""The kernel that plays a tape. Every operation is compiled into it, so no graph needs any more compiling.

A task is a row of integers: the fields below, then the address of each of the tape's arguments.
"""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import int64, types
from numba.extending import intrinsic

from sounder._compiler import operations
from sounder._compiler.operations.elementwise import Elementwise
from sounder._compiler.values import OPERATIONS, Cursor, Operation
from sounder._kernels.jit import INDICES, MATRIX, inner, kernel, record_type
from sounder._kernels.lanes import Strided, call_elementwise
from sounder._kernels.numba_internals import array_parts, call_inner, make_array
from sounder._kernels.views import bytes_at, floats_at, integers_at

CAPACITY, SHARD, SHARDS, BLOCK_COUNT = range(4)
"""The steps in a chunk; which of how many parts of the rows is this task's; and the tape's blocks."""
BLOCKS, INSTRUCTIONS, PICKS, SCRATCH, VALID, SHARE, WORK, CONSTANTS, WEIGHTS, GRADIENT, SUMS, ARGUMENTS = (
    range(4, 16)
)
"""Addresses. `SHARE` gets one over the number of steps that are `VALID`."""

OPERANDS, OPERAND_FIELDS, SETTINGS = 5, 5, 8
INSTRUCTION_FIELDS = 1 + OPERANDS * OPERAND_FIELDS + SETTINGS
"""An instruction is its code, its operands with the result first, and its settings.

An operand is the task's field that has its address; its offset, and its hop from row to row in time, in bytes; and
its stride and width in floats. A shared one has no stride.
"""
CODES = {
    operation: code
    for code, operation in enumerate(
        sorted(
            (op for op in OPERATIONS.values() if isinstance(op, Elementwise) or hasattr(op, "kernel")),
            key=lambda op: op.name,
        )
    )
}
_INT64 = ir.IntType(64)


def _emit(
    context: Any, builder: Any, operation: Operation, cursor: Any, rows: Any, operands: Any, settings: Any
) -> None:
    def height(operand: Strided) -> Any:
        return builder.select(builder.icmp_signed("==", operand.stride, _INT64(0)), _INT64(1), rows)

    if isinstance(operation, Elementwise):
        out, *inputs = operands[: 1 + operation.arity]
        return call_elementwise(builder, operation.name, operation.formula, height(out), out, inputs)

    def arguments(matrices: Iterator[Strided], numbers: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        for parameter in inspect.signature(operation.kernel).parameters.values():
            if (kind := parameter.annotation) is Cursor:
                yield cursor
            elif kind is np.ndarray:
                x = next(matrices)
                yield MATRIX, make_array(context, builder, MATRIX, x.data, [height(x), x.width])
            elif kind is int:
                yield int64, next(numbers)
            else:
                record = record_type(kind, *[int64] * len(kind._fields))
                yield record, context.make_tuple(builder, record, [next(numbers) for _ in kind._fields])

    call_inner(
        context, builder, operation.kernel, *zip(*arguments(iter(operands), iter(settings)), strict=True)
    )


@intrinsic
def _perform(typing: Any, task: Any, address: Any, cursor: Any, rows: Any, first_row: Any) -> Any:
    """The instruction at an address, on `rows` rows from the `first_row` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        bases = array_parts(context, builder, task, arguments[0]).data
        rows, first_row = arguments[3:]
        instruction = builder.inttoptr(arguments[1], _INT64.as_pointer())
        fields = (builder.load(builder.gep(instruction, [_INT64(n)])) for n in range(INSTRUCTION_FIELDS))
        code, operands = next(fields), []
        for _ in range(OPERANDS):
            base, offset, hop, stride, width = (next(fields) for _ in range(OPERAND_FIELDS))
            start = builder.add(builder.load(builder.gep(bases, [base])), offset)
            data = builder.inttoptr(
                builder.add(start, builder.mul(hop, first_row)), ir.FloatType().as_pointer()
            )
            operands.append(Strided(data, stride, width))
        settings, done = list(fields), builder.append_basic_block()
        switch = builder.switch(code, done)
        for operation, number in CODES.items():
            switch.add_case(_INT64(number), case := builder.append_basic_block(operation.name))
            builder.position_at_end(case)
            _emit(context, builder, operation, (cursor, arguments[2]), rows, operands, settings)
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(task, int64, cursor, int64, int64), generate


@inner
def count_valid(task: np.ndarray, rows: np.ndarray, length: int, envs: int) -> int:
    flags, count = bytes_at(task[VALID], 0), 0
    for t in range(length):
        for s in range(len(rows)):
            count += flags[np.uint64(rows[s] + t * envs)]
    floats_at(task[SHARE], 1)[0] = 1 / max(count, 1)
    return count


@kernel(
    (INDICES, INDICES, int64, int64), calls=[Path(operations.__file__).parent, Path(inspect.getfile(Cursor))]
)
def play(task: np.ndarray, rows: np.ndarray, length: int, envs: int) -> int:
    """Play a tape on the task's shard of the sequences that begin at `rows`. Returns the valid steps of them all.

    A block is a range of instructions and a direction in time. The first block is played once, those in the
    middle for each chunk of sequences, and the last once.
    """
    valid = count_valid(task, rows, length, envs) if task[VALID] else 0
    first, end = len(rows) * task[SHARD] // task[SHARDS], len(rows) * (task[SHARD] + 1) // task[SHARDS]
    picks, scratch = integers_at(task[PICKS], task[CAPACITY]), floats_at(task[SCRATCH], 0)
    index, last, begin, count = 0, task[BLOCK_COUNT] - 1, first, 0
    while index <= last:
        if index == 1:
            count = min(task[CAPACITY] // length, end - begin)
            for t in range(length):
                for s in range(count):
                    picks[t * count + s] = rows[begin + s] + t * envs
        block = integers_at(task[BLOCKS] + 24 * index, 3)
        direction = block[2]
        for turn in range(length if direction else 1):
            time = length - 1 - turn if direction < 0 else turn
            cursor = Cursor(picks, time, length, begin == first or index == last, scratch)
            for n in range(block[0], block[1]):
                address = task[INSTRUCTIONS] + 8 * INSTRUCTION_FIELDS * n
                _perform(task, address, cursor, count if direction else count * length, time * count)
        index += 1
        if index == last and begin + count < end:
            index, begin = 1, begin + count
    return valid
