"""A recording as a tape for one size of batch, with the memory that a call goes through."""

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.derivatives import gradients
from sounder._compiler.engines.compiled import interpreter, program
from sounder._compiler.engines.compiled.tape import Tape
from sounder._compiler.layout import Layout, aligned, zeros
from sounder._compiler.operations.sources import constant
from sounder._compiler.torch_internals import copy_each
from sounder._compiler.values import Value
from sounder._loops import kernels
from sounder._loops.descent import Descent
from sounder._loops.nests import Structure, unflatten
from sounder._loops.recording import Output, Recording, Traced
from sounder._loops.stepper import Stepper
from sounder._loops.tracer import BATCH, KINDS, Input


def _sized(shape: Sequence[int], size: int) -> list[int]:
    return [size if length == BATCH else length for length in shape]


def _table_of(value: Value) -> Value:
    """Return the argument that an input's value reads."""
    return value.inputs[0] if value.per_step else value


class Layouts:
    """Where a recording's gradients and shared outputs lie in one vector, and its tapes, which sizes share."""

    def __init__(self, traced: Traced) -> None:
        self.outputs = [
            *traced.results,
            *traced.writes.values(),
            Output(traced.faults, (traced.faults.width,), torch.float32),
        ]
        parameters = [traced.externals[n].value for n in traced.trained]
        found = gradients([(traced.loss, constant(1))], parameters) if traced.loss else []
        self._shared: dict[int, Value] = {}
        self.size = 0
        self.gradients = [self._place(value) for value in found]
        self.gradient_size = self.size
        self.offsets = [None if BATCH in each.shape else self._place(each.value) for each in self.outputs]
        self._tapes: dict[int, Tape] = {}

    def tape_for(self, size: int) -> Tape:
        """There is one for each power of four."""
        if (room := 4 ** (((size - 1).bit_length() + 1) // 2)) not in self._tapes:
            stored = tuple((f"output {n}", x.value) for n, x in enumerate(self.outputs) if BATCH in x.shape)
            self._tapes[room] = Tape(Layout(), 1, room, stored, self._shared, is_limit=True)
        return self._tapes[room]

    def _place(self, value: Value) -> int:
        offset, self.size = self.size, self.size + aligned(value.width)
        self._shared |= {offset: value} if value.width else {}
        return offset


class Program:
    """Its tensors come in one order: the arguments, the externals, the noise and the numbers."""

    def __init__(self, recording: Recording, layouts: Layouts, size: int, descent: Descent | None) -> None:
        self.recording, self._traced, self._holds = recording, recording.traced, recording.snapshot.holds
        traced, self.calls, self.next_check = recording.traced, 0, 0
        self.externals = [each.tensor for each in recording.externals]
        self._forms = [_form_of(x) for x in self.externals]
        self._pointers = [*map(Tensor.data_ptr, self.externals)]
        self._storages = [x.untyped_storage() for x in self.externals]
        """While they are held, no other tensor can take one's address."""
        self.noise = [torch.empty(_sized(x.shape, size), dtype=x.input.dtype) for x in traced.draws]
        self._fills = [
            functools.partial(getattr(noise.permute(x.order), x.method), *x.arguments, generator=x.generator)
            for noise, x in zip(self.noise, traced.draws, strict=True)
        ]
        self._floats = np.zeros(len(traced.numbers), np.float32)
        self._numbers: list[float] | None = None
        self.numbers = list(torch.from_numpy(self._floats))
        inputs = [*traced.arguments, *traced.externals, *(x.input for x in traced.draws), *traced.numbers]
        self._addresses = np.zeros(len(inputs), np.int64)
        self._addresses[len(traced.arguments) :] = [
            *self._pointers,
            *map(Tensor.data_ptr, self.noise + self.numbers),
        ]
        self._note_arguments = functools.partial(
            struct.Struct(f"{len(traced.arguments)}q").pack_into, self._addresses.data, 0
        )
        self._bind(layouts, inputs, size)
        self._returned = self.outputs[: len(traced.results)]
        self._pack = _packer(traced.structure, traced.constants)
        self._left = [torch.from_numpy(x) for x in self.outputs[len(traced.results) : -1]]
        trained = [(self.externals[n], at) for n, at in zip(traced.trained, layouts.gradients, strict=True)]
        self.stepper = Stepper(descent, self._gradient, trained) if descent else None

    def applies(self, numbers: list[float]) -> bool:
        """Return whether the function would do what was recorded, and take in the call's numbers if so."""
        if not self._holds() or (
            [*map(Tensor.data_ptr, self.externals)] != self._pointers and not self._follow()
        ):
            return False
        if numbers != self._numbers:
            if not self.recording.allows(numbers):
                return False
            self._floats[:], self._numbers = (
                [formula(numbers) for formula in self.recording.formulas],
                numbers,
            )
        return True

    def draw(self) -> None:
        for fill in self._fills:
            fill()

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
            everything = tensors + self.externals
            with torch.no_grad():
                copy_each([everything[place] for place in self._traced.writes], self._left)
        for slot, truth in self.recording.switches:
            slot.set(truth)
        if self.stepper:
            self.stepper(norm)
        return self._pack(map(torch.from_numpy, map(np.ndarray.copy, self._returned)))

    def _follow(self) -> bool:
        """Read the externals at their new addresses, unless their forms have changed or some shared their memory."""
        memories = {storage.data_ptr() for storage in self._storages}
        if [_form_of(x) for x in self.externals] != self._forms or len(memories) < len(self._storages):
            return False
        self._pointers = [*map(Tensor.data_ptr, self.externals)]
        self._storages = [x.untyped_storage() for x in self.externals]
        self._addresses[len(self._traced.arguments) :][: len(self._pointers)] = self._pointers
        return True

    def _bind(self, layouts: Layouts, inputs: Sequence[Input | None], size: int) -> None:
        tape, shared = layouts.tape_for(size), zeros(layouts.size + 1)
        tables: dict[str, np.ndarray] = {"valid": np.ones((size, 1), np.uint8)}
        taking, giving, self.outputs = [], [], list[np.ndarray]()
        for place, each in enumerate(inputs):
            if each and (source := _table_of(each.value)) in tape.buffers.arguments:
                count, in_place = (
                    size if each.value.per_step else 1,
                    each.dtype == torch.float32 and each.outer == 1,
                )
                table = tables[source.settings[0]] = _matrix(0 if in_place else count, source.width)
                field = interpreter.ARGUMENTS + tape.buffers.arguments.index(source) if in_place else 0
                kind = KINDS[each.dtype]
                taking.append(
                    (place, field, table.ctypes.data, kind, each.outer, count, each.inner, each.bound)
                )
        for n, ((value, shape, dtype), offset) in enumerate(
            zip(layouts.outputs, layouts.offsets, strict=True)
        ):
            self.outputs.append(array := torch.empty(_sized(shape, size), dtype=dtype).numpy())
            if offset is None:
                table = tables[f"output {n}"] = _matrix(size, value.width)
                outer = math.prod(shape[: shape.index(BATCH)])
                sizes = outer, size, value.width // outer
            else:
                table, sizes = shared[offset:], (1, 1, value.width)
            giving.append((array.ctypes.data, 0, table.ctypes.data, KINDS[dtype], *sizes, 0))
        played = program.Program([program.Part(tape, Layout().ranges(()))], counts_valid=True)
        self._memory = played, tables, shared
        self._gradient = shared[: layouts.gradient_size]
        self._compute = functools.partial(
            kernels.compute.unchecked,
            interpreter.play.address,
            played.bind([1], tables, shared, [shared]).rows[0],
            np.arange(size),
            *(np.array(moves, np.int64).reshape(-1, 8) for moves in (taking, giving)),
            self._gradient,
        )


def _packer(structure: Structure, constants: list[float]) -> Callable[[Iterator[Tensor]], Any]:
    """Return what makes a result of its tensors, with a short cut for the usual ones."""
    if structure is Tensor:
        return next
    if type(structure) is tuple and structure[0] is tuple and all(each is Tensor for each in structure[2:]):
        return tuple
    return lambda tensors: unflatten(structure, tensors, iter(constants))


def _matrix(rows: int, width: int) -> np.ndarray:
    return zeros(rows * width + 1)[:-1].reshape(rows, width)


def _form_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype, x.is_cpu
