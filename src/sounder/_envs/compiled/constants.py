"""Noticing a change to something that compiled code has taken as a constant."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._envs.compiled.numba_internals import LARGEST_FROZEN


def is_frozen(array: np.ndarray) -> bool:
    """Return whether compiled code has its own copy of a constant array, and so does not see it change."""
    return array.nbytes <= LARGEST_FROZEN and (array.flags.c_contiguous or array.flags.f_contiguous)


def _contents(value: Any) -> Any:
    """Return something that is equal for values that compile to the same code."""
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes()) if is_frozen(value) else id(value)
    if isinstance(value, tuple | list):
        return [_contents(item) for item in value]
    return (type(value), repr(value)) if isinstance(value, int | float | str | np.generic) else id(value)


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

    def add(self, name: str, read: Callable[[], Any]) -> None:
        if _can_change(value := read()):
            self._mutable.append(len(self._names))
        self._names.append(name)
        self._readers.append(read)
        self._values.append(value)
        self._contents.append(_contents(value))

    def changed(self) -> str | None:
        """Return the name of one that is no longer as it was."""
        values = list(map(operator.call, self._readers))
        same = all(map(operator.is_, values, self._values))
        for n in self._mutable if same else range(len(values)):
            if _contents(values[n]) != self._contents[n]:
                return self._names[n]
        return None
