"""Noticing a change to a setting that traced code read, in a worker that has only the graph and no PyTorch."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from sounder._compiler.tracing.unsupported import is_installed
from sounder.errors import ConfigError

_SCALARS = (bool, int, float, str, np.generic)
_MOST_NUMBERS = 1024


def _plain(x: Any) -> Any:
    """Return what to compare of a number or of a short array of them, and None for anything else."""
    if isinstance(x, np.ndarray) and x.size <= _MOST_NUMBERS and x.dtype.kind in "biuf":
        return x.tobytes()
    if isinstance(x, list | tuple) and len(x) <= _MOST_NUMBERS and all(isinstance(n, _SCALARS) for n in x):
        return repr(x)
    return repr(x) if isinstance(x, _SCALARS) else None


def _fields(x: Any) -> Any:
    return x if isinstance(x, dict) else getattr(x, "__dict__", {})


def _travels(x: Any) -> bool:
    """Whether a worker can be sent it without any of the user's code."""
    if type(x) in (dict, SimpleNamespace):
        return all(each is None or _plain(each) is not None for each in _fields(x).values())
    return _plain(x) is not None


def _in_module(module: str, name: str | None) -> Any:
    found = sys.modules.get(module)
    return found if name is None else getattr(found, name, None)


class SettingWatch:
    """`find` gives an object in whichever process calls it. Of its fields, only the `mentioned` ones count."""

    def __init__(self, name: str, find: Callable[[], Any], mentioned: set[str]) -> None:
        self._name, self._find = name, find
        fields = _fields(find())
        self._keys = sorted(key for key in mentioned if _plain(fields.get(key)) is not None)
        self._traced, self._first = self._look(), dict[str, Any]()

    def __bool__(self) -> bool:
        return any(x is not None for x in self._traced.values())

    def check(self) -> None:
        """Raise if something has changed since the first call, to other than what the graph holds."""
        for name, now in self._look().items():
            if now is not None and now not in (self._first.setdefault(name, now), self._traced[name]):
                raise ConfigError(
                    f"Your module or extra loss reads {name}, which has changed inside a worker process. The "
                    "learner and the saved agent never see that. Put it in the observation, or make it a "
                    "sounder.SharedValue that on_update sets."
                )

    def _look(self) -> dict[str, Any]:
        found = self._find()
        fields = {f"{key} of {self._name}": _plain(_fields(found).get(key)) for key in self._keys}
        return fields | {self._name: _plain(found)}


def watches_of(
    namespace: dict[str, Any], variables: set[str], closure: dict[str, Any], mentioned: set[str]
) -> Iterator[SettingWatch]:
    """Yield one for each of a function's global `variables` and closed-over objects that holds settings."""
    module = str(namespace.get("__name__"))
    finders: dict[str, Callable[[], Any]] = {}
    for name in variables & namespace.keys():
        if inspect.ismodule(found := namespace[name]):
            if not is_installed(found.__name__):
                finders[name] = functools.partial(_in_module, found.__name__, None)
        elif module != "__main__":
            finders[name] = functools.partial(_in_module, module, name)
        elif _travels(found):  # The functions of a script that are sent together share their globals.
            finders[name] = eval(f"lambda: {name}", namespace)
    for name, found in closure.items():
        if _travels(found) and not isinstance(found, _SCALARS):
            finders[name] = functools.partial(operator.itemgetter(0), [found])
    yield from filter(None, (SettingWatch(name, find, mentioned) for name, find in finders.items()))
