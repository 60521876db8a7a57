"""Noticing within a few microseconds that some Python state has changed, and what a function can reach of it."""

import contextlib
import functools
import inspect
import itertools
import operator
import queue
import random
from collections.abc import Iterable, Iterator, Sequence, Sized
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from torch import Tensor, nn

from sounder._compiler.torch_internals import global_module_hooks
from sounder._compiler.tracing.guards import (
    ABSENT,
    MODULE_TABLES,
    MOST_ITEMS,
    MOST_NUMBERS,
    Guards,
    Place,
    Slot,
)
from sounder._compiler.tracing.unsupported import is_users, package_of
from sounder._loops.kernels import objects_unchanged

_STREAMS = (Iterator, queue.SimpleQueue, queue.Queue, Connection, random.SystemRandom)
_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


class Snapshot:
    """It `holds` while each slot has the same object, the `counted` have their lengths, and no place has changed."""

    def __init__(self, slots: Iterable[Slot], counted: Iterable[Sized], places: Iterable[Place] = ()) -> None:
        self._slots = [(slot, slot.get()) for slot in {slot.identity: slot for slot in slots}.values()]
        self._counted, self._places = list({id(each): each for each in counted}.values()), list(places)
        rows = [(id(each), 0, len(each)) for each in self._counted]
        others = []
        for slot, value in self._slots:
            if isinstance(slot.holder, dict):
                rows.append((id(slot.holder), id(slot.key), 0 if value is ABSENT else id(value)))
            else:
                others.append((_reader(slot, value), value))
        self._rows = np.array(rows, np.int64).reshape(-1, 3)
        self._readers, self._values = [reader for reader, _ in others], [value for _, value in others]
        self._unchanged = objects_unchanged.unchecked

    def holds(self) -> bool:
        return (
            self._unchanged(self._rows)  # First, as no list may have become shorter.
            and (not self._readers or all(map(operator.is_, map(operator.call, self._readers), self._values)))
            and not (self._places and any(place.has_changed() for place in self._places))
        )

    def changes(self) -> list[tuple[Slot, Any]]:
        """Return the slots that have changed, each with what it held."""
        return [(slot, before) for slot, before in self._slots if slot.get() is not before]

    def name_of_change(self) -> str | None:
        names = [slot.name for slot, _ in self.changes()]
        return next(iter(names + [place.name for place in self._places if place.has_changed()]), None)


def _reader(slot: Slot, value: Any) -> Any:
    """Return `slot.get` or, where there is one, a quicker function that does the same."""
    if isinstance(slot.holder, list):
        return functools.partial(operator.getitem, slot.holder, slot.key)
    if slot.key is None:
        return slot.get if value is ABSENT else functools.partial(getattr, slot.holder, "cell_contents")
    return functools.partial(slot.holder.get, slot.key, ABSENT)


@contextlib.contextmanager
def holding(slots: Sequence[Slot], values: Iterable[Any]) -> Iterator[None]:
    """Put other values into some slots for a while."""
    before = [slot.get() for slot in slots]
    try:
        for slot, value in zip(slots, values, strict=True):
            slot.set(value)
        yield
    finally:
        for slot, value in zip(slots, before, strict=True):
            slot.set(value)


class _Walk(Guards):
    """It also looks into the packages that modules are from, and leaves tensors' numbers to the tracer."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.modules: dict[int, nn.Module] = {}
        super().__init__([*roots, *global_module_hooks()])

    def _enter(self, name: str, found: Any) -> list[tuple[str, Any]]:
        if isinstance(found, Tensor):
            self.tensors[id(found)] = name, found
            return []
        if isinstance(found, nn.Module):
            self.modules[id(found)] = found
            self._packages |= {
                package_of(x.__module__) for x in type(found).__mro__ if is_users(x.__module__)
            }
        return super()._enter(name, found)

    def _has_code(self, found: Any) -> bool:
        """Return whether a method or a property of an object may be called."""
        members = (inspect.getattr_static(type(found), each, None) for each in self._names)
        return any(inspect.isfunction(member) or isinstance(member, property) for member in members)


class Effects(_Walk):
    """Guards for the length of one traced call, which see all that it assigns."""

    def _enter_module(self, module: nn.Module) -> list[tuple[str, Any]]:
        return [*super()._enter_module(module), *((x, vars(module)[x]) for x in MODULE_TABLES)]

    def _enter_foreign(self, name: str, found: Any) -> list[tuple[str, Any]]:
        held = self._watch(found, vars(found), None)
        return held if self._has_code(found) else [(key, x) for key, x in held if key in self._names]


class Reach(_Walk):
    """What some code can reach in a program that keeps running around it.

    A graph reads the `tensors` where they lie, so their numbers may change. So may whatever the code does not mention.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.unwatched: str | None = None
        """Why some of it cannot be watched, to complete "the code ..."."""
        super().__init__(roots)

    def snapshot(self, more: Iterable[Slot], without: Iterable[Slot]) -> Snapshot:
        left_out, slots = {slot.identity for slot in without}, (place.slots or () for place in self._places)
        return Snapshot(
            (slot for slot in itertools.chain(more, *slots) if slot.identity not in left_out),
            (place.counted for place in self._places if place.counted is not None),
            (place for place in self._places if place.slots is None),
        )

    def _enter(self, name: str, found: Any) -> list[tuple[str, Any]]:
        if (isinstance(found, np.ndarray) and found.size > MOST_NUMBERS) or (
            isinstance(found, list | dict) and len(found) > MOST_ITEMS
        ):
            self.unwatched = f"reads {name}, which is too large to watch, and is no tensor"
        if isinstance(found, _STREAMS):
            self.unwatched = f"uses {name}, whose state cannot be watched, as it is a {type(found).__name__}"
        return super()._enter(name, found)

    def _watch_generator(self, name: str, generator: Any) -> None:
        """The rest of the program may draw from it. `Effects` sees whether the code does."""

    def _enter_module(self, module: nn.Module) -> list[tuple[str, Any]]:
        """PyTorch's own layers, which are not looked into, may read any attribute."""
        attributes, kinds = vars(module), type(module).__mro__
        names = attributes.keys() - vars(nn.Module()).keys()
        layers = [kind for kind in kinds if issubclass(kind, nn.Module) and kind is not nn.Module]
        if (read := self._read()) and all(self._follows(kind.__module__) for kind in layers):
            names &= read
        found = self._watch(module, attributes, {*names, "training", "forward"})
        return [*found, *((table, attributes[table]) for table in (*MODULE_TABLES, *_BACKWARD_HOOKS))]

    def _enter_foreign(self, name: str, found: Any) -> list[tuple[str, Any]]:
        """A method of it may read any attribute."""
        names = vars(found).keys()
        return self._watch(found, vars(found), names if self._has_code(found) else self._names & names)
