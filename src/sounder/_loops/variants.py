"""The programs that a function has for its kinds of call, and when another is worth tracing."""

import operator
from collections.abc import Hashable

from torch import Tensor, nn

from sounder._compiler.modes import default_modes
from sounder._compiler.tracing.guards import Slot
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._loops.descent import Descent
from sounder._loops.layouts import Layouts
from sounder._loops.nests import flatten, is_data
from sounder._loops.program import Program
from sounder._loops.recording import (
    Axes,
    Call,
    Changes,
    batch_size,
    is_batched,
    possible_axes,
    reach_of,
    record,
)
from sounder._loops.snapshots import Snapshot

FACTS = operator.attrgetter("shape", "dtype", "requires_grad", "is_cpu", "layout")
"""What tells one tensor from another in the key of a call."""
_FREE_TRACES, _CALLS_FOR_A_TRACE = 8, 256
"""After so many traces, each must be earned: by eager calls of its kind, or by ten times as many compiled ones."""
_MOST_VARIANTS, _MOST_KINDS = 8, 1024


class Kind:
    """The calls of one structure, with tensors of the same shapes and types."""

    def __init__(self) -> None:
        self.programs: list[Program] = []
        """The latest comes first. They differ in the Python state, or the numbers, that they hold for."""
        self.refusal: str | None = None
        self.refuted: list[Axes] = []
        """Those with which a graph turned out to differ from the function."""
        self.misses = 0


class Variants:
    def __init__(self, descent: Descent | None) -> None:
        self._descent = descent
        self.kinds: dict[Hashable, Kind] = {}
        self.slots: list[Slot] = []
        """The live ones, which get other numbers or tensors. They are read on every call, as arguments are."""
        self._batched: dict[Hashable, list[Layouts]] = {}
        """The recordings that hold for any size of batch, by all but that size."""
        self._latest: Snapshot | None = None
        self._traces = self._restarts = self._past_calls = 0

    def kind_of(self, key: Hashable) -> Kind:
        """The oldest kind makes room for a new one. Raises `Unsupported` if hardly any has come up again."""
        if key not in self.kinds and len(self.kinds) >= _MOST_KINDS:
            del self.kinds[next(iter(self.kinds))]
            if sum(bool(kind.programs) for kind in self.kinds.values()) < _MOST_VARIANTS:
                raise Unsupported("gets other shapes or objects on nearly every call")
        return self.kinds.setdefault(key, Kind())

    def follow_changes(self) -> bool:
        """Make live the slots that have got other numbers or tensors, and return whether the live ones changed."""
        changes = self._latest.changes() if self._latest else []
        changed = [slot for slot, before in changes if _can_be_live(before) and _can_be_live(slot.get())]
        kept = [slot for slot in self.slots if is_data(slot.get())]
        if changed or len(kept) < len(self.slots):
            self.restart([*kept, *changed])
            return True
        return False

    def restart(self, slots: list[Slot]) -> None:
        """Forget all programs, and go on with these live slots."""
        self.slots, self._latest, self.kinds, self._batched = slots, None, {}, {}
        self._traces, self._restarts = min(self._traces, self._restarts), self._restarts + 1

    def program_for(self, kind: Kind, call: Call) -> Program | None:
        """Find or make one, or return None if that is not worth it yet. Raises `Unsupported`."""
        for program in kind.programs:
            if program.applies(call.numbers):
                return program
        ways = [axes for axes in possible_axes(call) if axes not in kind.refuted]
        for layouts in (each for axes in ways for each in self._batched.get(_any_size(call, axes), ())):
            if layouts.recording.snapshot.holds() and (added := self._add(kind, call, layouts)):
                return added
        if not self._earns_trace(kind):
            return None
        if any(map(nn.parameter.is_lazy, [*call.learning, *(x for _, x in reach_of(call).tensors.values())])):
            raise Changes("has parameters that it has not made yet")
        self._traces, kind.misses = self._traces + 1, 0
        layouts = Layouts(recording := record(call, ways), self._descent)
        self._latest = recording.snapshot
        if not (added := self._add(kind, call, layouts)):
            name = recording.snapshot.name_of_change()
            raise Changes(f"changes {name}") if name else Unsupported("needs a number in Python that is NaN")
        if is_batched(recording.axes):
            alike = self._batched.setdefault(_any_size(call, recording.axes), [])
            alike[:] = [layouts, *alike[: _MOST_VARIANTS - 1]]
        return added

    def refute(self, kind: Kind, program: Program) -> None:
        """Drop a program that differed from the function, and have all others checked at their next call."""
        kind.programs.remove(program)
        kind.refuted.append(program.recording.axes)
        for other in (each for kind in self.kinds.values() for each in kind.programs):
            other.next_check = min(other.next_check, other.calls)

    def outgrow(self, kind: Kind, program: Program) -> None:
        """Drop a program and its recording, as whole numbers have gone beyond their bounds."""
        kind.programs.remove(program)
        for alike in self._batched.values():
            alike[:] = [each for each in alike if each.recording is not program.recording]

    def _add(self, kind: Kind, call: Call, layouts: Layouts) -> Program | None:
        with default_modes():
            program = Program(layouts, batch_size(layouts.recording.axes, call.tensors))
        if not program.applies(call.numbers):
            return None
        self._past_calls += sum(each.calls for each in kind.programs[_MOST_VARIANTS - 1 :])
        kind.programs = [program, *kind.programs[: _MOST_VARIANTS - 1]]
        return program

    def _earns_trace(self, kind: Kind) -> bool:
        kind.misses += 1
        calls = self._past_calls + sum(x.calls for each in self.kinds.values() for x in each.programs)
        if self._traces < _FREE_TRACES + calls // (10 * _CALLS_FOR_A_TRACE):
            return True
        if len(kind.programs) < _MOST_VARIANTS:
            return kind.misses >= _CALLS_FOR_A_TRACE
        if name := kind.programs[0].recording.snapshot.name_of_change():
            raise Unsupported(f"reads {name}, which keeps changing")
        raise Unsupported("needs a number in Python, for a size, an index or `math`, and it keeps changing")


def _can_be_live(value: object) -> bool:
    """Return whether it is a number, a tensor that is no parameter, or a plain nest of those."""
    flatten(value, tensors := list[Tensor](), numbers := list[float]())
    return is_data(value) and bool(tensors or numbers) and not any(x.requires_grad for x in tensors)


def _any_size(call: Call, axes: Axes) -> Hashable:
    """Return all that tells one kind of call from another, but for the size of its batch."""
    shapes = (
        (x.shape if axis is None else x.shape[:axis] + x.shape[axis + 1 :], *FACTS(x)[1:])
        for x, axis in zip(call.tensors, axes, strict=True)
    )
    return call.structure, axes, *map(id, call.learning), *shapes
