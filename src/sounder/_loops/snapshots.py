"""Noticing within a few microseconds that some Python state has changed, and what a function can reach of it."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
from torch import Tensor, nn

from sounder._compiler.tracing.guards import (
    ABSENT,
    MODULE_TABLES,
    MOST_ITEMS,
    MOST_NUMBERS,
    Guards,
    Place,
    Slot,
)
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._loops.kernels import objects_unchanged

_BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")


class Snapshot:
    """It `holds` while each slot has the same object, the `counted` have their lengths, and no place has changed."""

    def __init__(self, slots: Iterable[Slot], counted: Iterable[Sized], places: Iterable[Place] = ()) -> None:
        self._slots = [(slot, slot.get()) for slot in {slot.identity: slot for slot in slots}.values()]
        self._counted, self._places = list(counted), list(places)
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
            and all(map(operator.is_, map(operator.call, self._readers), self._values))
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


class Effects(Guards):
    """Guards for the length of one traced call. What that writes into tensors is the tracer's to follow."""

    def _enter(self, name: str, found: Any) -> list[tuple[str, Any]]:
        return [] if isinstance(found, Tensor) else super()._enter(name, found)


class Reach(Guards):
    """What some code can reach in a program that keeps running around it.

    A graph reads the `tensors` where they lie, so their numbers may change. So may whatever the code does not mention.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.modules: dict[int, nn.Module] = {}
        self._too_large: str | None = None
        super().__init__(roots)

    def snapshot(self, without: Iterable[Slot]) -> Snapshot:
        if self._too_large:
            raise Unsupported(f"reads {self._too_large}, which is too large to watch, and is no tensor")
        left_out = {slot.identity for slot in without}
        return Snapshot(
            (slot for place in self._places for slot in place.slots or () if slot.identity not in left_out),
            (place.counted for place in self._places if place.counted is not None),
            (place for place in self._places if place.slots is None),
        )

    def _enter(self, name: str, found: Any) -> list[tuple[str, Any]]:
        if isinstance(found, Tensor):
            self.tensors[id(found)] = name, found
            return []
        if (isinstance(found, np.ndarray) and found.size > MOST_NUMBERS) or (
            isinstance(found, list | dict) and len(found) > MOST_ITEMS
        ):
            self._too_large = name
        return super()._enter(name, found)

    def _enter_module(self, module: nn.Module) -> list[tuple[str, Any]]:
        """Code that is not looked into may read any attribute."""
        self.modules[id(module)], attributes = module, vars(module)
        layers = [
            kind for kind in type(module).__mro__ if issubclass(kind, nn.Module) and kind is not nn.Module
        ]
        names = attributes.keys() - vars(nn.Module()).keys()
        if all(self._follows(kind.__module__) for kind in layers):
            names &= self._names
        found = self._watch(module, attributes, {*names, "training", "forward"})
        return [*found, *((table, attributes[table]) for table in (*MODULE_TABLES, *_BACKWARD_HOOKS))]

    def _enter_foreign(self, name: str, found: Any) -> list[tuple[str, Any]]:
        """A method of it may read any attribute."""
        members = (inspect.getattr_static(type(found), each, None) for each in self._names)
        has_code = any(inspect.isfunction(member) or isinstance(member, property) for member in members)
        return self._watch(found, vars(found), None if has_code else self._names & vars(found).keys())
