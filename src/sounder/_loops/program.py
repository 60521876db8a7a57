"""A recording for one size of batch, with the memory that a call goes through."""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.engines.compiled import interpreter
from sounder._compiler.layout import zeros
from sounder._compiler.torch_internals import copy_each, storage_of
from sounder._loops import kernels
from sounder._loops.layouts import Layouts
from sounder._loops.nests import Structure, unflatten, write_back
from sounder._loops.tracer import BATCH, KINDS, Draw, Input


class Program:
    """Its tensors come in one order: the arguments, the externals, the noise and the numbers."""

    def __init__(self, layouts: Layouts, size: int) -> None:
        recording, traced = layouts.recording, layouts.recording.traced
        self.recording, self.stepper, self._layouts = recording, layouts.stepper, layouts
        self._traced, self._holds, self._size = traced, recording.snapshot.holds, size
        self.calls = self.next_check = 0
        self.externals = [each.tensor for each in recording.externals]
        self._squares = [
            x for x in self.externals if len(long := [n for n in x.shape if n > 1]) > len(set(long))
        ]
        """One of these may be transposed, and keep its shape and its address."""
        self._strides = [*map(Tensor.stride, self._squares)]
        self.noise = [torch.empty(self._sized(x.shape), dtype=x.input.dtype) for x in traced.draws]
        self._fills = [*map(_filler, self.noise, traced.draws)]
        self._floats = np.zeros(len(traced.numbers), np.float32)
        self.numbers, self.constants = list(torch.from_numpy(self._floats)), list[Any]()
        self._given: list[float] | None = None
        inputs = [*traced.arguments, *traced.externals, *(x.input for x in traced.draws), *traced.numbers]
        own = [*map(Tensor.data_ptr, self.noise + self.numbers)]
        self._addresses = np.array([0] * (len(inputs) - len(own)) + own, np.int64)
        self._pointers, self._storages = list[int](), list[int]()
        packer = struct.Struct(f"{len(traced.arguments)}q")
        self._note_arguments = functools.partial(packer.pack_into, self._addresses.data, 0)
        self._bind(layouts, inputs)
        self._returned = self.outputs[: len(traced.results)]
        self._left = [torch.from_numpy(x) for x in self.outputs[len(traced.results) : -1]]
        self._pack = None if recording.assigned else _short_cut(traced.structure[2])

    def applies(self, numbers: list[float]) -> bool:
        """Return whether the function would do what was recorded, and take in the call's numbers if so."""
        if not self._holds() or (self._squares and [*map(Tensor.stride, self._squares)] != self._strides):
            return False
        if [*map(Tensor.data_ptr, self.externals)] != self._pointers and not self._follow():
            return False
        if numbers != self._given:
            if not self.recording.allows(numbers):
                return False
            self._floats[:], self._given = [formula(numbers) for formula in self.recording.formulas], numbers
            self.constants = [
                formula(numbers) if formula else self._size if x is None else x
                for x, formula in zip(self._traced.constants, self.recording.constants, strict=True)
            ]
        return True

    def draw(self) -> None:
        for fill in self._fills:
            fill()

    def can_write(self, tensors: list[Tensor]) -> bool:
        """Return whether what is changed in place is as it was traced: contiguous, and no other tensor's memory."""
        if not (self._left and tensors):
            return True
        storages = [*map(storage_of, tensors), *self._storages]
        for place in self._traced.writes:
            if place >= len(tensors):
                if storages[place] in storages[: len(tensors)]:
                    return False
            elif not tensors[place].is_contiguous() or storages.count(storages[place]) > 1:
                return False
        return True

    def compute(self, tensors: list[Tensor]) -> float:
        """Fill the outputs and the gradient, and return what `kernels.compute` does. Nothing else changes."""
        tensors = [*map(Tensor.contiguous, tensors)]
        self._note_arguments(*map(Tensor.data_ptr, tensors))
        return self._compute(self._addresses)

    def compute_from(self, tensors: Sequence[Tensor]) -> float:
        """Do as `compute` does, on stand-ins for all the program's tensors, which are laid out as they are."""
        return self._compute(np.array([*map(Tensor.data_ptr, tensors)], np.int64))

    def commit(self, tensors: list[Tensor], norm: float) -> Any:
        """Do what the call does to its surroundings, and return its result."""
        if self._left:
            self._write(tensors + self.externals)
        results = map(torch.from_numpy, map(np.ndarray.copy, self._returned))
        if self._pack:
            result = self._pack(results)
        else:
            result, *values = unflatten(self._traced.structure, results, iter(self.constants))
            for slot, value in zip(self.recording.assigned, values, strict=True):
                slot.set(value)
        if self.stepper:
            self.stepper(norm)
        return result

    def _write(self, everything: list[Tensor]) -> None:
        for place in self._traced.rebound:
            everything[place].data = torch.empty_like(everything[place])
        with torch.no_grad():
            copy_each(written := [everything[place] for place in self._traced.writes], self._left)
        write_back(written)

    def _follow(self) -> bool:
        """Read the externals at their present addresses, if they lie in memory as they did when they were traced."""
        if self.recording.arrangement() != self.recording.traced_arrangement:
            return False
        self._pointers, self._storages = (
            [*map(Tensor.data_ptr, self.externals)],
            [*map(storage_of, self.externals)],
        )
        self._held = [x.untyped_storage() for x in self.externals]
        """While they are held, no other tensor can take one's address."""
        self._addresses[len(self._traced.arguments) :][: len(self._pointers)] = self._pointers
        return True

    def _sized(self, shape: Sequence[int]) -> list[int]:
        return [self._size if length == BATCH else length for length in shape]

    def _bind(self, layouts: Layouts, inputs: Sequence[Input | None]) -> None:
        size, (tape, player) = self._size, layouts.tape_for(self._size)
        fields = {value: interpreter.ARGUMENTS + n for n, value in enumerate(tape.buffers.arguments)}
        self._tables = tables = {"valid": np.ones((size, 1), np.uint8)}
        taking, giving, self.outputs = [], [], list[np.ndarray]()
        for place, x in enumerate(inputs):
            if x and (source := x.value.inputs[0] if x.value.per_step else x.value) in fields:
                count, in_place = size if x.value.per_step else 1, x.dtype == torch.float32 and x.outer == 1
                table = tables[source.settings[0]] = _matrix(0 if in_place else count, source.width)
                where = place, fields[source] * in_place, table.ctypes.data
                taking.append((*where, KINDS[x.dtype], x.outer, count, x.inner, x.bound))
        for n, ((value, shape, dtype), offset) in enumerate(
            zip(layouts.outputs, layouts.offsets, strict=True)
        ):
            self.outputs.append(array := torch.empty(self._sized(shape), dtype=dtype).numpy())
            if offset is None:
                table = tables[f"output {n}"] = _matrix(size, value.width)
                outer = math.prod(shape[: shape.index(BATCH)])
                sizes = outer, size, value.width // outer
            else:
                table, sizes = layouts.shared[offset:], (1, 1, value.width)
            is_metric = (
                self.stepper is not None and dtype.is_floating_point and 0 < n < len(self._traced.results)
            )
            giving.append((array.ctypes.data, 0, table.ctypes.data, KINDS[dtype], *sizes, not is_metric))
        self._compute = functools.partial(
            kernels.compute.unchecked,
            interpreter.play.address,
            player.bind([1], tables, layouts.shared, [layouts.shared]).rows[0],
            np.arange(size),
            *(np.array(moves, np.int64).reshape(-1, 8) for moves in (taking, giving)),
            layouts.gradient,
        )


def _filler(noise: Tensor, draw: Draw) -> Callable[[], Any]:
    named = {"generator": draw.generator} if draw.generator else {}
    return functools.partial(getattr(noise.permute(draw.order), draw.method), *draw.arguments, **named)


def _short_cut(structure: Structure) -> Callable[[Iterator[Tensor]], Any] | None:
    """Return what makes a result of its tensors, if it is one or a tuple of them."""
    if type(structure) is tuple and structure[0] is tuple and all(each is Tensor for each in structure[2:]):
        return tuple
    return next if structure is Tensor else None


def _matrix(rows: int, width: int) -> np.ndarray:
    return zeros(rows * width + 1)[:-1].reshape(rows, width)
