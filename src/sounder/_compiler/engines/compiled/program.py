"""Tapes that run side by side, and how a minibatch is cut into tasks for them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sounder._compiler.engines.compiled import interpreter, sizing
from sounder._compiler.engines.compiled.tape import Tape
from sounder._compiler.layout import aligned
from sounder._compiler.operations.batch import SHARE
from sounder._compiler.values import Value
from sounder._workers.block import Block

_SHARD_STEPS, _SHARD_COST = 16, 1_000_000
"""With fewer steps or multiplications, moving a shard's gradient between cores costs more than the shard saves."""


class Part(NamedTuple):
    """A tape, and the ranges of the flat vector whose gradient it writes."""

    tape: Tape
    ranges: np.ndarray


class Tasks(NamedTuple):
    """The tasks of a program, in the form that `threads.work` takes."""

    rows: np.ndarray
    ranges: np.ndarray


class Program:
    """Its parts have no parameter in common, so they need share nothing but the gradient's norm."""

    def __init__(self, parts: Sequence[Part], reports: int = 0, counts_valid: bool = False) -> None:
        self._parts, self._sums, self._counts_valid = parts, 2 + reports, counts_valid
        self.cost = sum(part.tape.cost for part in parts)
        self.most_steps = min((part.tape.capacity for part in parts if part.tape.is_whole), default=None)
        """The size of the largest minibatch that it can take, if there is a limit."""
        self._memory: dict[tuple[int, int], Block] = {}

    def shards(self, cores: int, sequences: int, length: int, uneven: bool) -> tuple[int, ...]:
        """Return into how many pieces each part cuts a minibatch. If `uneven`, some parts sit out some steps."""
        if cores == 1:
            return (1,) * len(self._parts)
        steps = sequences * length
        costs = [part.tape.cost for part in self._parts]
        most = min(sequences, steps // _SHARD_STEPS)
        wanted = [cores if uneven else round(cores * c / max(self.cost, 1)) for c in costs]
        wanted = [1 if part.tape.is_whole else n for part, n in zip(self._parts, wanted, strict=True)]
        return tuple(
            max(1, min(n, most, steps * c // _SHARD_COST)) for n, c in zip(wanted, costs, strict=True)
        )

    def bind(
        self,
        shards: Sequence[int],
        arrays: Mapping[str, np.ndarray],
        weights: np.ndarray,
        gradients: Sequence[np.ndarray],
    ) -> Tasks:
        """The tasks hold addresses, so the arrays must outlive them. Each shard has one of the `gradients`."""
        rows: list[list[int]] = []
        ranges: list[tuple[int, int, int]] = []
        for number, ((tape, own), count) in enumerate(zip(self._parts, shards, strict=True)):
            for shard in range(count):
                memory = self._memory_of(number, shard)
                fields = {
                    interpreter.BLOCKS: tape.blocks,
                    interpreter.INSTRUCTIONS: tape.instructions,
                    interpreter.CONSTANTS: tape.buffers.constants,
                    interpreter.WEIGHTS: weights,
                    interpreter.GRADIENT: gradients[shard],
                    interpreter.PICKS: memory["picks"],
                    interpreter.SCRATCH: memory["scratch"],
                    interpreter.SHARE: memory[SHARE],
                    interpreter.WORK: memory["work"],
                    interpreter.SUMS: memory["sums"],
                } | ({interpreter.VALID: arrays["valid"]} if self._counts_valid else {})
                row = [tape.capacity, shard, count, len(tape.blocks)]
                if tape.sizing is not None:
                    row.append(sizing.cut.address)
                    fields[interpreter.SIZING] = memory["sizing"]
                    fields[interpreter.INSTRUCTIONS] = memory["instructions"]
                row += [
                    fields[n].ctypes.data if n in fields else 0
                    for n in range(len(row), interpreter.ARGUMENTS)
                ]
                row += [_address(value, {**arrays, SHARE: memory[SHARE]}) for value in tape.buffers.arguments]
                for begin, end in own.tolist():
                    first, last = (begin + aligned((end - begin) * k // count) for k in (shard, shard + 1))
                    ranges.append((len(rows), first, last))
                rows.append(row)
        width = max(map(len, rows))
        padded = [row + [0] * (width - len(row)) for row in rows]
        return Tasks(np.array(padded, np.int64), np.array(ranges, np.int64).reshape(-1, 3))

    def _memory_of(self, part: int, shard: int) -> Block:
        if (part, shard) not in self._memory:
            tape = self._parts[part].tape
            floats = {"work": tape.buffers.size + 1, "scratch": tape.scratch + 1, SHARE: 1}
            copies = {} if tape.sizing is None else {"sizing": tape.sizing, "instructions": tape.instructions}
            memory = self._memory[part, shard] = Block(
                {name: ((size,), np.float32) for name, size in floats.items()}
                | {"picks": ((tape.capacity,), np.int64), "sums": ((self._sums,), np.float64)}
                | {name: (words.shape, np.int64) for name, words in copies.items()}
            )
            for name, words in copies.items():
                memory[name][:] = words
        return self._memory[part, shard]


def _address(argument: Value, arrays: Mapping[str, np.ndarray]) -> int:
    name, width, of_bytes = argument.settings
    array = arrays[name]
    fits = array.itemsize == 1 if of_bytes else array.dtype == np.float32
    if not (fits and array.flags.c_contiguous and array.shape[-1] == width):
        raise ValueError(f"{name} is {array.dtype}{list(array.shape)}, where a graph wants rows of {width}")
    return array.ctypes.data
