"""Small arrays that the caller's process writes and every environment and model reads."""

import contextlib
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sounder.errors import ConfigError, SounderError


class Snapshot(NamedTuple):
    array: np.ndarray
    version: int

    @classmethod
    def of(cls, array: np.ndarray, version: int) -> "Snapshot":
        """A snapshot that nothing can change."""
        frozen = array.copy()
        frozen.flags.writeable = False
        return cls(frozen, int(version))


@dataclass(eq=False)
class _Cell:
    """What all copies of a value in one process have in common."""

    snapshot: Snapshot
    owner: int = field(default_factory=os.getpid)


_cells: weakref.WeakValueDictionary[str, _Cell] = weakref.WeakValueDictionary()
_instances: "weakref.WeakSet[SharedValue]" = weakref.WeakSet()
# While a worker runs, values are looked up by name: a module that it imports again makes its own objects.
_visible: Mapping[str, Snapshot] | None = None
_listener: "Callable[[SharedValue, str], np.ndarray] | None" = None


class SharedValue:
    """A named array of fixed shape and dtype. Pass it to `train` in `shared=[...]`.

    Workers see a new value from their next rollout on, together with the weights. Copies made by `copy` or
    `pickle` stay connected to the original.
    """

    def __init__(self, name: str, value: ArrayLike) -> None:
        array = np.asarray(value)
        if not isinstance(name, str) or not name:
            raise ConfigError(f"A shared value's name must be text, not {name!r}.")
        if array.dtype.kind not in "biuf":
            raise ConfigError(f"The shared value {name!r} must hold real numbers, not {array.dtype}.")
        self.name = name
        self._id = uuid.uuid4().hex
        self._cell = _cells[self._id] = _Cell(Snapshot.of(array, 0))
        _instances.add(self)

    def get(self) -> np.ndarray:
        """The current array, read-only. It is a local read, cheap enough for every step."""
        return _listener(self, "get") if _listener else self._snapshot().array

    @property
    def version(self) -> int:
        """How many times the array that `get` returns has been set."""
        if _listener:
            _listener(self, "version")
        return self._snapshot().version

    def set(self, value: Any) -> None:
        """Replace the array. Only the process that called `train` may, outside environments and models."""
        if _listener:
            _listener(self, "set")
        if _visible is not None or self._cell.owner != os.getpid():
            raise SounderError(
                f"The shared value {self.name!r} was set in a worker, where the write would be lost. Set it "
                "from on_update, or from extra_loss under an algorithm with one learner, such as IMPALA or PPO."
            )
        current, version = self._cell.snapshot
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.shape != current.shape:
            raise ConfigError(f"The shared value {self.name!r} has shape {current.shape}, not {array.shape}.")
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise ConfigError(f"The shared value {self.name!r} must be finite numbers, not {array}.")
        converted = array.astype(current.dtype)
        if current.dtype.kind != "f" and (converted != array).any():
            raise ConfigError(
                f"The shared value {self.name!r} holds {current.dtype}, which cannot store {array}. "
                "Create it from floats."
            )
        self._cell.snapshot = Snapshot.of(converted, version + 1)

    def _snapshot(self) -> Snapshot:
        if _visible is None:
            return self._cell.snapshot
        try:
            return _visible[self.name]
        except KeyError:
            raise SounderError(
                f"The shared value {self.name!r} is read in a worker but was not passed in shared=[...], "
                "so it would never change there."
            ) from None

    def __getstate__(self) -> tuple[Any, ...]:
        return self.name, self._id, *self._cell.snapshot

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.name, self._id, array, version = state
        self._cell = _cells.setdefault(self._id, _Cell(Snapshot.of(array, version), owner=-1))
        _instances.add(self)

    def __repr__(self) -> str:
        return f"SharedValue({self.name!r}, {self._cell.snapshot.array!r})"


def by_name(values: Iterable[SharedValue] | SharedValue | None) -> dict[str, SharedValue]:
    named: dict[str, SharedValue] = {}
    for value in [values] if isinstance(values, SharedValue) else values or ():
        if not isinstance(value, SharedValue):
            raise ConfigError(f"shared must be a list of sounder.SharedValue; it holds {value!r}.")
        if named.setdefault(value.name, value)._cell is not value._cell:
            raise ConfigError(f"Two shared values are named {value.name!r}.")
    return named


def newest(value: SharedValue) -> np.ndarray:
    """This process's own array, whatever is being shown."""
    return value._cell.snapshot.array


def snapshots(values: Mapping[str, SharedValue]) -> dict[str, Snapshot]:
    return {name: value._cell.snapshot for name, value in values.items()}


def restore(values: Mapping[str, SharedValue], saved: Mapping[str, Snapshot]) -> None:
    """Give each value its saved array and version, if it has one."""
    for name in values.keys() & saved.keys():
        values[name].set(saved[name].array)
        values[name]._cell.snapshot = Snapshot(values[name].get(), saved[name].version)


@contextlib.contextmanager
def owning(values: Iterable[SharedValue]) -> Iterator[None]:
    """Let a whole run that was sent to this process set these values. Afterwards they are as they came.

    A module that this process imported again has made its own objects, which are joined to these by name.
    """
    cells = {value.name: value._cell for value in values}
    before = {name: cell.snapshot for name, cell in cells.items()}
    for value in list(_instances):
        value._cell = cells.get(value.name, value._cell)
    for cell in cells.values():
        cell.owner = os.getpid()
    try:
        yield
    finally:
        for name, cell in cells.items():
            cell.snapshot = before[name]


@contextlib.contextmanager
def showing(values: Mapping[str, Snapshot] | None) -> Iterator[None]:
    """Run a worker's code: it reads these snapshots and cannot write. None lifts that again."""
    global _visible
    previous, _visible = _visible, values
    try:
        yield
    finally:
        _visible = previous


@contextlib.contextmanager
def listening(listener: Callable[[SharedValue, str], np.ndarray]) -> Iterator[None]:
    """Tell the listener of each "get", "version" and "set". What it returns is the answer to a `get`."""
    global _listener
    previous, _listener = _listener, listener
    try:
        yield
    finally:
        _listener = previous
