"""The graph of one kind of call, for any size of batch if the function allows, and else for its exact shapes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from sounder._compiler.operations.batch import batch_mean
from sounder._compiler.operations.movement import join
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.torch_internals import backward_nodes, gradient_hooks, storage_of
from sounder._compiler.tracing.codes import MIXES_SAMPLES, Codebook, Codes, samples_of
from sounder._compiler.tracing.guards import Change, Slot
from sounder._compiler.tracing.trace import require_no_hooks, run_traced
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value
from sounder._loops.descent import loss_of
from sounder._loops.nests import Structure, containers_in, flatten, is_data, leaves_of, objects_in, unflatten
from sounder._loops.numbers import Conditions, Formula, LiveNumber
from sounder._loops.snapshots import Effects, Reach, Snapshot, holding
from sounder._loops.tracer import (
    BATCH,
    WHOLE,
    CallTracer,
    Draw,
    External,
    Input,
    TooLarge,
    bound_of,
    require_plain,
    span_of,
)

Axes = tuple[int | None, ...]
"""For each tensor of a call: the axis of its batch, `WHOLE`, or None if all samples share it."""
_COUNTS = 7, 11
"""Few other axes have these lengths, so one that has is taken for the batch."""
_MOST_COPIED = 1 << 16
"""A larger argument, such as a replay buffer, is read where it lies."""


class Call(NamedTuple):
    """The `structure` is of the arguments, the named ones, and what the live `slots` hold."""

    function: Callable[..., Any]
    structure: Structure
    tensors: list[Tensor]
    numbers: list[float]
    slots: list[Slot]
    learning: list[Tensor]
    """The parameters that are to get a gradient."""
    minimises: bool


class Output(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    dtype: torch.dtype


class Traced(NamedTuple):
    """What one pass found. It is equal for two sizes of batch, unless the function depends on the size."""

    arguments: list[Input | None]
    externals: list[Input]
    draws: list[Draw]
    numbers: list[Input]
    structure: Structure
    """Of the result and the values that are assigned, which hold the `constants` and the `results`."""
    constants: list[float | None]
    """None is the size of the batch."""
    results: list[Output]
    writes: dict[int, Output]
    """What the function leaves in tensors that it changes, by their places among the arguments and the externals."""
    rebound: list[int]
    """Those of these places whose tensors get new memory for it."""
    loss: Value | None
    trained: list[int]
    """The places among the externals of the parameters that get a gradient."""
    faults: Value
    """It is NaN where PyTorch would raise an error."""


class Changes(Unsupported):
    """The function changes some Python state. It may do so only on its first call."""


class Carries(Unsupported):
    """The function assigns to some `slots` that it also reads, so they must be live."""

    def __init__(self, slots: list[Slot]) -> None:
        super().__init__(f"reads and changes {slots[0].name}")
        self.slots = slots


@dataclass(eq=False)
class Recording:
    traced: Traced
    axes: Axes
    externals: list[External]
    formulas: list[Formula]
    conditions: Conditions
    constants: list[Formula | None]
    """What computes each of the `traced` constants that depends on the call's numbers."""
    assigned: list[Slot]
    """Those that the function sets, as `module.train()` and a running normaliser do."""
    snapshot: Snapshot

    def __post_init__(self) -> None:
        self.traced_arrangement = self.arrangement()

    def arrangement(self) -> list[Any]:
        """Return the form of each external, and its place relative to the first that is in the same memory."""
        tensors, firsts = [each.tensor for each in self.externals], dict[int, tuple[int, int]]()
        places = [firsts.setdefault(storage_of(x), (n, x.data_ptr())) for n, x in enumerate(tensors)]
        return [
            (x.shape, x.stride(), x.dtype, x.is_cpu, first, x.data_ptr() - address)
            for x, (first, address) in zip(tensors, places, strict=True)
        ]

    def allows(self, numbers: Sequence[float]) -> bool:
        return all(formula(numbers) == outcome for formula, outcome in self.conditions)


def batch_size(axes: Axes, tensors: Sequence[Tensor]) -> int:
    sizes = (x.shape[axis] for x, axis in zip(tensors, axes, strict=True) if axis not in (None, WHOLE))
    return next(sizes, 1)


def possible_axes(call: Call) -> Iterator[Axes]:
    """Yield the ways to read a call: with the batch first, with it second as after time, and with no batch."""
    shapes = [x.shape if x.numel() else () for x in call.tensors]
    for axis in (0, 1):
        size = next((shape[axis] for shape in shapes if len(shape) > 2 * axis), 1)
        if size > 1:
            places = [[n for n in (axis, *range(axis)) if shape[n : n + 1] == (size,)] for shape in shapes]
            yield tuple(next(iter(each), None) for each in places)
    hidden = sum(leaf is Tensor for leaf in leaves_of(call.structure[-1]))
    given = call.tensors[: len(shapes) - hidden]
    yield (*(WHOLE if x.numel() <= _MOST_COPIED else None for x in given), *[None] * hidden)


def is_batched(axes: Axes) -> bool:
    return any(axis not in (None, WHOLE) for axis in axes)


def reach_of(call: Call) -> Reach:
    with holding(call.slots, [None] * len(call.slots)):
        return Reach([call.function, *objects_in(call.structure)])


def record(call: Call, ways: Sequence[Axes]) -> Recording:
    """Trace a call in the first of these ways that works. Raises `Unsupported`."""
    reach = reach_of(call)
    if reach.unwatched:
        raise Unsupported(reach.unwatched)
    for tensor in call.tensors:
        require_plain(tensor)
        if tensor.requires_grad and call.minimises:
            raise Unsupported("gets a tensor that carries a gradient from outside")
    for module in reach.modules.values() if call.minimises else ():
        require_no_hooks(module)
    if any(any(gradient_hooks(x)) for x in call.learning):
        raise Unsupported("has a hook on the gradient of a parameter")
    failures: list[Unsupported] = []
    for axes in ways:
        try:
            first, *others = (_Pass(call, reach, axes, n) for n in (_COUNTS if is_batched(axes) else [1]))
            if any(other.traced != first.traced for other in others):
                raise Unsupported("depends on the size of the batch")
        except (Carries, Changes):
            raise
        except Unsupported as failure:
            failures.append(failure)
            continue
        tracer, formulas = first.tracer, [formula for formula, _ in first.tracer.numbers]
        snapshot = reach.snapshot(first.assigned, without=[*call.slots, *first.unread])
        return Recording(
            first.traced,
            axes,
            tracer.externals,
            formulas,
            tracer.conditions,
            first.constants,
            first.assigned,
            snapshot,
        )
    raise failures[0 if isinstance(failures[-1], TooLarge) else -1]


class _Pass:
    """One run of the function under a tracer, on `count` samples of the call's tensors."""

    def __init__(self, call: Call, reach: Reach, axes: Axes, count: int) -> None:
        self._call, self._axes = call, axes
        self.tracer = tracer = CallTracer(count, reach.tensors.values(), call.learning)
        with torch.inference_mode(False):
            self._tensors = [_sample(x, axis, count) for x, axis in zip(call.tensors, axes, strict=True)]
        numbers = (
            LiveNumber(x, operator.itemgetter(n), tracer.conditions) for n, x in enumerate(call.numbers)
        )
        self._given = arguments, named, hidden = unflatten(call.structure, iter(self._tensors), numbers)
        self._bounds = list(map(bound_of, call.tensors))
        with holding(call.slots, hidden):
            self._effects = Effects([call.function, arguments, named])
            self.traced = run_traced(self._run, tracer, self._effects)[0]

    def _run(self, tracer: CallTracer) -> Traced:
        with tracer.paused():
            inputs = [
                tracer.admit(x, axis, bound) if x.numel() else None
                for x, axis, bound in zip(self._tensors, self._axes, self._bounds, strict=True)
            ]
            for tensor in self._tensors:
                tracer.keep(tensor)
        with torch.set_grad_enabled(self._call.minimises):
            result = self._call.function(*self._given[0], **dict(self._given[1] or ()))
        with tracer.paused():
            return self._read(result, inputs)

    def _read(self, result: Any, inputs: list[Input | None]) -> Traced:
        tracer, book = self.tracer, self.tracer.book
        results: list[Tensor] = []
        numbers: list[Any] = []
        changes = self._effects.changes()
        for change in changes:
            if not (change.slot and is_data(change.after)) or self._is_of_an_argument(change.slot):
                raise Changes(f"changes {change.name}")
        self.assigned = [change.slot for change in changes if change.slot]
        structure = flatten([result, *(change.after for change in changes)], results, numbers)
        if not is_data(result):
            kind = next(map(type, objects_in(structure)), np.ndarray)
            raise Unsupported(f"returns an object of the type {kind.__name__}")
        self.constants = [x.formula if type(x) is LiveNumber else None for x in numbers]
        constants = [
            x.value if type(x) is LiveNumber else None if type(x) is int and x == book.count > 1 else x
            for x in numbers
        ]
        tracer.meet(results)
        book.mixing = None
        outputs = [_output(book, tracer.codes(x), x) for x in results]
        loss, trained = None, []
        if self._call.minimises:
            total = loss_of(result)
            loss = _output(book, tracer.result(total), total).value
            reached = {id(node.variable) for node in backward_nodes(total) if hasattr(node, "variable")}
            reached = (reached | {id(total)}) & set(map(id, self._call.learning))
            trained = [n for n, each in enumerate(tracer.externals) if id(each.tensor) in reached]
            _require_own_memory([tracer.externals[n] for n in trained])
        everything = [*self._tensors, *(each.tensor for each in tracer.externals)]
        writes = {
            place: _output(book, tracer.final_codes(x), x)
            for place, x in enumerate(everything)
            if x.numel() and storage_of(x) in tracer.written
        }
        self._sort_assigned(changes)
        faults = join(*(batch_mean(each) for each in book.faults))
        return Traced(
            inputs,
            [each.input for each in tracer.externals],
            tracer.draws,
            [each for _, each in tracer.numbers],
            structure,
            constants,
            outputs,
            writes,
            [place for place in writes if id(everything[place]) in tracer.rebound],
            loss,
            trained,
            add_up(faults) if faults.width else faults,
        )

    def _is_of_an_argument(self, slot: Slot) -> bool:
        """Return whether it is in a container that was made for this pass, in place of the caller's."""
        return any(each is slot.holder or each is slot.owner for each in containers_in(self._given))

    def _sort_assigned(self, changes: Sequence[Change]) -> None:
        """Find the slots whose earlier contents do not matter. Any others that hold data must be live."""
        live, read = {slot.identity for slot in self._call.slots}, self.tracer.externals
        storages, carried, self.unread = {storage_of(x.tensor) for x in read}, list[Slot](), list[Slot]()
        for _, slot, before, _ in changes:
            flatten(before, tensors := list[Tensor](), numbers := list[float]())
            if slot and slot.identity not in live and is_data(before) and (tensors or numbers):
                has_numbers = numbers and not isinstance(before, Distribution)
                is_read = has_numbers or not storages.isdisjoint(map(storage_of, tensors))
                (carried if is_read else self.unread).append(slot)
        if carried:
            raise Carries(carried)


def _sample(tensor: Tensor, axis: int | None, count: int) -> Tensor:
    if axis is not None and axis != WHOLE:
        tensor = tensor.detach().index_select(axis, torch.arange(count) % tensor.shape[axis])
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _output(book: Codebook, codes: Codes, tensor: Tensor) -> Output:
    """A value of each step has the samples on one axis. Any other output is shared."""
    require_plain(tensor)
    samples, shape = samples_of(codes), list(codes.shape)
    if not codes.size:
        return Output(NOTHING, tuple(shape), tensor.dtype)
    axes = [n for n, size in enumerate(shape) if size == book.count > 1]
    if not axes:
        if book.count > 1 and samples.any():
            raise Unsupported(MIXES_SAMPLES)
        return Output(batch_mean(book.value(codes)), tuple(shape), tensor.dtype)
    axis = next((n for n in axes if np.ptp(samples, axis=n).any()), axes[0])
    shape[axis] = BATCH
    rows = np.moveaxis(codes, axis, 0).reshape(book.count, -1)
    return Output(book.value_of_rows(rows), tuple(shape), tensor.dtype)


def _require_own_memory(parameters: Sequence[External]) -> None:
    """An optimizer's kernel takes each parameter as one run of float32."""
    end = 0
    for name, x, _ in sorted(parameters, key=lambda each: each.tensor.data_ptr()):
        if x.dtype != torch.float32:
            raise Unsupported(f"trains {name}, which is of {x.dtype}")
        if span_of(x) != x.numel() or x.data_ptr() < end:
            raise Unsupported(f"trains {name}, whose memory has gaps or is another parameter's too")
        end = x.data_ptr() + 4 * x.numel()
