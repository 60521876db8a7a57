"""Where each value of a tape lives. Memory is used again as soon as it is free, so that it stays in cache."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from sounder._compiler.engines.compiled import interpreter
from sounder._compiler.layout import Layout, aligned, zeros
from sounder._compiler.operations.elementwise import Elementwise
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.rows import recall
from sounder._compiler.operations.sources import argument, constant, parameter
from sounder._compiler.order import Stage
from sounder._compiler.sizes import evaluated
from sounder._compiler.values import Value
from sounder._kernels.simd import LANES

SOURCES = (argument, constant, parameter)
_STAGGER = 16
"""Floats between buffers, whose sizes are often multiples of a page, so that they fall on different cache sets."""


class Operand(NamedTuple):
    """An operand's place, as an instruction holds it."""

    base: int
    offset: int
    hop: int
    stride: int
    width: int

    def columns(self, offset: int, width: int) -> "Operand":
        return self._replace(offset=self.offset + 4 * offset, width=width)


def _takes_gaps(value: Value) -> bool:
    """Whether its operands' rows may lie apart."""
    return isinstance(value.operation, Elementwise) or value.operation in (columns, join)


class Buffers:
    """The places of the values of `blocks`, on `capacity` steps in sequences of `length`.

    The `kept` ones last to the end, without gaps. `gradients` are written in place, at their offsets, if they can be.
    Each buffer has room for the `longest` lists, and shorter ones use its beginning.
    """

    def __init__(
        self,
        blocks: Sequence[Stage],
        kept: Iterable[Value],
        gradients: Mapping[int, Value],
        layout: Layout,
        capacity: int,
        length: int,
        longest: Mapping[int, int],
    ) -> None:
        self._longest = longest
        self._values = [value for block in blocks for value in block.values]
        self._kept = set(kept) | set(gradients.values())
        self._readers: defaultdict[Value, list[Value]] = defaultdict(list)
        for value in self._values:
            for x in value.inputs:
                self._readers[x].append(value)
        self._inside: dict[Value, tuple[Value, int]] = {}
        """Values that are some of another's columns: that one, and the offset."""
        self._places: dict[Value, Operand] = {}
        self.arguments: list[Value] = []
        self.size = 0
        """Floats of work."""
        self.constants = self._place_sources(layout)
        self._find_views()
        for offset, value in gradients.items():
            if self._is_free(value):
                self._places[value] = Operand(interpreter.GRADIENT, 4 * offset, 0, 0, value.width)
        self._join_in_place()
        self._allocate(blocks, capacity, length)

    def __getitem__(self, value: Value) -> Operand:
        owner, offset = self._owner(value)
        return self._places[owner].columns(offset, value.width)

    def _owner(self, value: Value) -> tuple[Value, int]:
        offset = 0
        while value in self._inside:
            value, more = self._inside[value]
            offset += more
        return value, offset

    def _is_free(self, value: Value) -> bool:
        return value not in self._inside and value not in self._places

    def _may_have_gaps(self, value: Value) -> bool:
        return value not in self._kept and all(map(_takes_gaps, self._readers[value]))

    def _place_sources(self, layout: Layout) -> np.ndarray:
        pool = zeros(sum(aligned(value.width) for value in self._values if value.operation is constant) + 1)
        used = 0
        for value in self._values:
            if value.operation is constant:
                pool[used : used + value.width] = np.frombuffer(value.settings[0], np.float32)
                base, offset, used = interpreter.CONSTANTS, used, used + aligned(value.width)
            elif value.operation is parameter:
                base, offset = interpreter.WEIGHTS, layout.offsets[value.settings[0]]
            elif value.operation is argument:
                base, offset = interpreter.ARGUMENTS + len(self.arguments), 0
                self.arguments.append(value)
            else:
                continue
            self._places[value] = Operand(base, 4 * offset, 0, 0, value.width)
        return pool

    def _find_views(self) -> None:
        for value in self._values:
            if value.operation is columns and (not value.per_step or self._may_have_gaps(value)):
                self._inside[value] = value.inputs[0], value.settings[0]

    def _join_in_place(self) -> None:
        for whole in (value for value in self._values if value.operation is join):
            offset = 0
            for part in whole.inputs:
                # Narrow rows that lie apart are slow, so it is better to copy those once than to read them so.
                cheap = part.width % LANES == 0 or len(self._readers[part]) == 1
                fits = not part.per_step or (cheap and _takes_gaps(part) and self._may_have_gaps(part))
                if fits and self._is_free(part):
                    self._inside[part] = whole, offset
                offset += part.width

    def _allocate(self, blocks: Sequence[Stage], capacity: int, length: int) -> None:
        """A value that lives within one turn of a loop needs the rows of only that turn."""
        ends: dict[Value, int] = {}
        homes: defaultdict[Value, set[int]] = defaultdict(set)
        place = 0
        for number, block in enumerate(blocks):
            last = place + len(block.values)
            for value in block.values:
                for x in (value, *value.inputs):
                    owner, across_time = self._owner(x)[0], value.operation is recall and x is not value
                    ends[owner] = max(ends.get(owner, 0), last if across_time else place)
                    homes[owner].add(number if block.direction and not across_time else -1)
                place += 1
        for owner in (self._owner(value)[0] for value in self._kept):
            ends[owner] = place + 1
            homes[owner].add(-1)
        dying: defaultdict[int, list[Value]] = defaultdict(list)
        free: defaultdict[tuple[bool, int], list[Operand]] = defaultdict(list)

        def release(place: int) -> None:
            for owner in dying.pop(place, ()):
                free[self._places[owner].hop == 0, owner.width].append(self._places[owner])

        for place, value in enumerate(self._values):
            owner = self._owner(value)[0]
            if isinstance(value.operation, Elementwise) and owner is value:
                release(place)  # It may overwrite what it reads.
            if owner not in self._places and not owner.per_step:
                self._places[owner] = Operand(interpreter.WORK, self._take(owner.width), 0, 0, owner.width)
            elif owner not in self._places:
                brief, width = len(homes[owner]) == 1 and -1 not in homes[owner], owner.width
                if not free[brief, width]:
                    offset = self._take(width * (capacity // length if brief else capacity))
                    free[brief, width].append(
                        Operand(interpreter.WORK, offset, 0 if brief else 4 * width, width, width)
                    )
                self._places[owner] = free[brief, width].pop()
                dying[ends[owner]].append(owner)
            release(place)

    def _take(self, floats: int) -> int:
        """Returns an offset in bytes."""
        offset, self.size = self.size, self.size + aligned(evaluated(floats, self._longest)) + _STAGGER
        return 4 * offset
