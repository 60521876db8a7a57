"""The kernel that plays a tape. It knows no operation: an instruction has the address of a routine.

A task is a row of integers: the fields below, then the address of each of the tape's arguments.
"""

import inspect
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, int64, types
from numba.extending import intrinsic

from sounder._compiler.values import Cursor
from sounder._kernels.jit import INDICES, VECTOR, inner, kernel, record_type
from sounder._kernels.numba_internals import array_parts, stack_slot
from sounder._kernels.views import bytes_at, caller, floats_at, integers_at

CAPACITY, SHARD, SHARDS, BLOCK_COUNT, CUTTER, SIZING = range(6)
"""The steps in a chunk; which of how many parts of the rows is this task's; and the tape's blocks.

If it reads lists, then the addresses of the kernel that cuts its chunks, and of what `sizing.py` lays out for that.
"""
BLOCKS, INSTRUCTIONS, PICKS, SCRATCH, VALID, SHARE, WORK, CONSTANTS, WEIGHTS, GRADIENT, SUMS, ARGUMENTS = (
    range(6, 18)
)
"""Addresses. `SHARE` gets one over the number of steps that are `VALID`."""

OPERANDS, OPERAND_FIELDS, SETTINGS = 7, 5, 8
INSTRUCTION_FIELDS = 1 + OPERANDS * OPERAND_FIELDS + SETTINGS
"""An instruction is the address of its routine, its operands with the result first, and its settings.

An operand is the task's field that has its address; its offset, and its hop from row to row in time, in bytes; and
its stride and width in floats. A shared one has no stride.
"""
CURSOR = record_type(Cursor, INDICES, int64, int64, boolean, VECTOR)
_INT64 = ir.IntType(64)
_WORDS = _INT64.as_pointer()
ROUTINE = _WORDS, _WORDS, _WORDS, _INT64, _INT64
"""A routine takes the addresses of the task, its instruction and the cursor; a number of rows; and the first row."""
CUT = INDICES, INDICES, int64, int64, int64, int64, int64
_cut = caller(int64(*CUT))


@intrinsic
def _perform(typing: Any, task: Any, address: Any, cursor: Any, rows: Any, first_row: Any) -> Any:
    """Call the routine of the instruction at an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        fields = array_parts(context, builder, task, arguments[0]).data
        instruction = builder.inttoptr(arguments[1], _WORDS)
        at = builder.bitcast(stack_slot(builder, arguments[2]), _WORDS)
        kind = ir.FunctionType(ir.VoidType(), ROUTINE).as_pointer()
        routine = builder.inttoptr(builder.load(instruction), kind)
        builder.call(routine, [fields, instruction, at, *arguments[3:]])

    return types.void(task, int64, CURSOR, int64, int64), generate


@inner
def count_valid(task: np.ndarray, rows: np.ndarray, length: int, envs: int) -> int:
    flags, count = bytes_at(task[VALID], 0), 0
    for t in range(length):
        for s in range(len(rows)):
            count += flags[np.uint64(rows[s] + t * envs)]
    floats_at(task[SHARE], 1)[0] = 1 / max(count, 1)
    return count


@kernel((INDICES, INDICES, int64, int64), calls=[Path(inspect.getfile(Cursor))])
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
        if index == 1 and task[CUTTER]:
            count = _cut(task[CUTTER], task, rows, first, begin, end, length, envs)
        elif index == 1:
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
