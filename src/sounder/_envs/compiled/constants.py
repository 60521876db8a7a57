"""Noticing a change to something that compiled code has taken as a constant."""

import numbers
import operator
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from sounder._envs.source import Source
from sounder.errors import ConfigError

_LARGEST_FROZEN = 10**6
"""Numba copies a constant array into the code, unless it has gaps or more bytes than this."""


def is_frozen(array: np.ndarray) -> bool:
    """Return whether compiled code has its own copy of a constant array, and so does not see it change."""
    return array.nbytes <= _LARGEST_FROZEN and (array.flags.c_contiguous or array.flags.f_contiguous)


def _contents(value: Any) -> Any:
    """Return something that is equal for values that compile to the same code."""
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes()) if is_frozen(value) else id(value)
    if isinstance(value, tuple | list):
        return [_contents(item) for item in value]
    if isinstance(value, numbers.Number | np.generic | str | bytes | range):
        return type(value), repr(value)
    return id(value.__func__ if isinstance(value, MethodType) else value)


def _can_change(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change, value))
    return isinstance(value, list) or (isinstance(value, np.ndarray) and is_frozen(value))


class Constants:
    """Named values, each with a way to read it again. Looking for a change is quick enough for every rollout."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._readers: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._contents: list[Any] = []
        self._mutable: list[int] = []

    def add(self, name: str, read: Callable[[], Any], is_copied: bool = True) -> None:
        """Watch a value. Unless it `is_copied` into the code, a write to an array needs no notice."""
        value = read()
        if is_copied and _can_change(value):
            self._mutable.append(len(self._names))
        self._names.append(name)
        self._readers.append(read)
        self._values.append(value)
        self._contents.append(_contents(value) if is_copied or not _can_change(value) else None)

    def changed(self) -> str | None:
        """Return the name of one that is no longer as it was."""
        values = list(map(operator.call, self._readers))
        same = all(map(operator.is_, values, self._values))
        replaced = [] if same else [n for n, value in enumerate(values) if value is not self._values[n]]
        for n in self._mutable + replaced:
            if _contents(values[n]) != self._contents[n]:
                return self._names[n]
        return None


_probed: weakref.WeakKeyDictionary[Any, list[Constants]] = weakref.WeakKeyDictionary()
"""By the function that makes the environments."""


def remember(source: Source, *constants: Constants) -> None:
    """Keep the constants of an environment that has been probed in this process."""
    _probed[source.make] = list(constants)


def require_as_in_workers(source: Source) -> None:
    """Raise if this process has changed a constant of a compiled environment, which other processes cannot see."""
    for constants in _probed.get(source.make, ()):
        if name := constants.changed():
            raise ConfigError(
                f"`{name}` has changed, but the workers that run {source.name} have their own copy of it. "
                "Make it a SharedValue in a field, or train with workers=1."
            )
