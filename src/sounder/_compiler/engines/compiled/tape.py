"""A graph as a list of instructions, with its buffers planned ahead."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from sounder._compiler.engines.compiled import interpreter, sizing
from sounder._compiler.engines.compiled.buffers import SOURCES, Buffers, Operand
from sounder._compiler.engines.compiled.fusion import quickened
from sounder._compiler.engines.compiled.interpreter import INSTRUCTION_FIELDS, OPERANDS, SETTINGS
from sounder._compiler.engines.compiled.routines import routine_of
from sounder._compiler.engines.engine import Outputs
from sounder._compiler.layout import Layout
from sounder._compiler.operations.batch import BatchReduction, valid_steps
from sounder._compiler.operations.elementwise import copy, for_each_step
from sounder._compiler.operations.lists import capacities_in
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.rows import report, store
from sounder._compiler.operations.sources import argument, parameter
from sounder._compiler.order import Stage, dependants, stages
from sounder._compiler.sizes import Size, evaluated
from sounder._compiler.values import OPERATIONS, Operation, Value
from sounder._kernels.jit import declare

_CHUNK, _LONG_CHUNK, _CACHED_WEIGHTS = 64, 256, 50_000
"""Steps whose activations are held at once, few enough to stay in the first levels of cache. More weights than
that do not fit there anyway, and are best read as seldom as possible."""
_MOST_FLOATS = 1 << 22
"""In one buffer, if fewer steps can keep it so."""
_SEQUENCES = 4
"""The fewest sequences that go through memory together: the height of a tile."""
_UNUSED = Operand(interpreter.CONSTANTS, 0, 0, 0, 0)

_COMMON = (
    *("linear", "outer", "dots", "total", "transpose", "observe", "load", "store", "report"),
    *("add_up", "largest", "spread", "take", "put", "add", "subtract", "multiply", "divide", "negate"),
    *(
        "where",
        "less",
        "equal",
        "within",
        "clamp",
        "maximum",
        "minimum",
        "exp",
        "log",
        "tanh",
        "tanh_backward",
    ),
)
"""Nearly every run needs these operations, so its processes compile them side by side at the start."""
for _name in _COMMON:
    declare(routine_of(OPERATIONS[_name]))


def _blocks(order: list[Stage], is_whole: bool) -> list[Stage]:
    """Return what is the same for all steps; what each chunk of steps computes; and what follows from their sums.

    If the whole minibatch is one chunk, a sum is complete at once, and what follows from it stays in its place.
    """
    values = [value for stage in order for value in stage.values]
    sums = {value for value in values if not value.per_step and any(x.per_step for x in value.inputs)}
    following = dependants(values, lambda value: not sums.isdisjoint(value.inputs))
    if is_whole:
        sums, following = sums | following, set()
    elif any(value.per_step or value in sums for value in following):
        raise ValueError("a step's value depends on a sum over all steps")
    middle = [stage for stage in order if stage.values[0].per_step or stage.values[0] in sums]
    blocks = [Stage(tuple(v for v in values if not v.per_step and v not in sums and v not in following), 0)]
    for direction, run in itertools.groupby(middle, lambda stage: stage.direction):
        alike = list(run)
        blocks += alike if direction else [Stage(tuple(stage.values[0] for stage in alike), 0)]
    return [*blocks, Stage((), 0), Stage(tuple(value for value in values if value in following), 0)]


def cost_of(values: Iterable[Value], longest: Mapping[int, int]) -> int:
    """Return the multiplications for each step, roughly, if lists are as long as they can be."""
    return sum(evaluated(value.operation.cost(value), longest) for value in values)


class Tape:
    """It takes sequences of `length`, and writes `outputs` to tables and `gradients` and `reports` at their offsets.

    A tape that reduces over the batch `is_whole`: it takes a minibatch as one chunk, and has room for `steps`.
    If that number `is_limit`, no more will ever come, and the tape is tuned for it.
    """

    def __init__(
        self,
        layout: Layout,
        length: int,
        steps: int,
        outputs: Outputs = (),
        gradients: Mapping[int, Value] = {},
        reports: Sequence[tuple[int, Value]] = (),
        is_limit: bool = False,
    ) -> None:
        roots = [*(value for _, value in (*outputs, *reports)), *gradients.values()]
        quick = dict(zip(roots, quickened(roots, steps if is_limit else None), strict=True))
        stored = [(argument(name, x.width), for_each_step(quick[x])) for name, x in outputs if x.width]
        reports = [(index, for_each_step(quick[value])) for index, value in reports]
        gradients = {offset: quick[value] for offset, value in gradients.items()}
        kept = [*(v for _, v in reports), *([valid_steps()] if reports else []), *itertools.chain(*stored)]
        # The last layer's gradients come first, as the backward pass reaches them.
        order = stages([*kept, *(gradients[offset] for offset in sorted(gradients, reverse=True))])
        self.is_whole = any(isinstance(stage.values[0].operation, BatchReduction) for stage in order)
        blocks = _blocks(order, self.is_whole)
        values = [value for block in blocks for value in block.values]
        longest = capacities_in(values)
        sizing.require_sizes_known(values, longest)
        weights = sum(value.width for value in values if value.operation is parameter)
        widest = max((evaluated(value.width, longest) for value in values if value.per_step), default=1)
        chunk = min(_CHUNK if weights <= _CACHED_WEIGHTS else _LONG_CHUNK, _MOST_FLOATS // widest)
        if self.is_whole:
            chunk = length << (max(steps // length, 1) - 1).bit_length()  # Room to grow.
        self.capacity = max(chunk, length * _SEQUENCES)
        self.cost = cost_of([value for block in blocks[1:-1] for value in block.values], longest)
        """Multiplications for each step, roughly."""
        scratches = (value.operation.scratch(value, self.capacity) for value in values)
        self.scratch = max((evaluated(floats, longest) for floats in scratches), default=0)
        self.buffers = at = Buffers(blocks, kept, gradients, layout, self.capacity, length, longest)

        code = [[each for value in block.values for each in self._instructions(value)] for block in blocks]
        code[-2] += [_encode(store, [at[table], at[value]]) for table, value in stored]
        for index, value in reports:
            code[-2].append(
                _encode(report, [Operand(interpreter.SUMS, 8 * index, 0, 0, 1), at[value], at[valid_steps()]])
            )
        for offset, value in gradients.items():
            code[-1] += _copy(Operand(interpreter.GRADIENT, 4 * offset, 0, 0, value.width), at[value])
        words = list(itertools.chain(*itertools.chain(*code)))
        self.sizing: np.ndarray | None = None
        """If it reads lists, this says how a task is to fit its own copy of the instructions to each chunk."""
        if longest:
            self.sizing = sizing.lay_out(words, values, at.arguments, self.capacity // length, self.is_whole)
            words = [evaluated(word, longest) for word in words]
        self.instructions = np.array(words, np.int64).reshape(-1, INSTRUCTION_FIELDS)
        edges = itertools.pairwise(itertools.accumulate(map(len, code), initial=0))
        self.blocks = np.array(
            [(*edge, block.direction) for edge, block in zip(edges, blocks, strict=True)], np.int64
        )

    def _instructions(self, value: Value) -> Iterator[list[int]]:
        at, operation = self.buffers, value.operation
        if operation is columns:
            yield from _copy(at[value], at[value.inputs[0]].columns(*value.settings))
        elif operation is join:
            offsets = itertools.accumulate((part.width for part in value.inputs), initial=0)
            for offset, part in zip(offsets, value.inputs, strict=False):
                yield from _copy(at[value].columns(offset, part.width), at[part])
        elif operation not in SOURCES and value.width:
            yield _encode(operation, [at[x] for x in (value, *value.inputs)], value.settings)


def _copy(target: Operand, source: Operand) -> list[list[int]]:
    return [] if target == source or not target.width else [_encode(copy, [target, source])]


def _encode(operation: Operation, operands: list[Operand], settings: tuple[Any, ...] = ()) -> list[int]:
    numbers: list[Any] = [
        number if isinstance(number, Size) else int(number)
        for setting in settings
        for number in (setting if isinstance(setting, tuple) else [setting])
    ]
    operands = operands + [_UNUSED] * (OPERANDS - len(operands))
    address = routine_of(operation).compiled
    return [address, *itertools.chain(*operands), *numbers, *[0] * (SETTINGS - len(numbers))]
