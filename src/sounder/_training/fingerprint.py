"""What an environment is made from: the user's code, its arguments, and the settings that the code can reach.

Nothing here runs that code. Two readings that differ mean that scores and rewards may no longer be comparable.
"""

import enum
import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any

from sounder._envs import dialects, ids
from sounder._envs.bytecode import nested
from sounder._envs.copying import Instance
from sounder._envs.source import Source, Vectorized, name_of
from sounder._shared_values import SharedValue
from sounder._training.digests import (
    DEEPEST,
    INCIDENTAL,
    SCALARS,
    SMALL,
    attributes,
    digest,
    file_sample,
    instructions,
    is_library,
    is_small,
    is_users,
    plain,
)

Reading = dict[str, str]
"""A digest for each part of a fingerprint, by a name that a message can show."""

_CODE, _FILE = "the code of ", "the file "
_OF_THE_RUN = ("steps", "seconds", "workers", "envs", "out", "resume")
"""Among a script's arguments these are for `train`, although an environment may have attributes so named."""
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor} "


class Fingerprint:
    """Make it before any environment, so that what environments change by themselves can be told from settings."""

    def __init__(self, source: Source) -> None:
        self.shared: set[str] = set()
        """The names of the shared values that the environment is seen to reach."""
        self._code: Reading = {}
        self._places: dict[str, Callable[[], Any]] = {}
        self._pending: list[tuple[str, Callable[[], Any]]] = []
        self._words: set[str] = set()
        self._visited: dict[int, Any] = {}
        self._add_source(source)
        while self._pending:
            self._add_place(*self._pending.pop())
        for name, place in list(self._places.items()):
            self._narrow(name, place)
        self._first = self._read()
        self._watched = {
            name: plain(x)
            for name, place in self._places.items()
            if not name.startswith(_FILE) and is_small(x := _value_at(place))
        }

    def reading(self) -> Reading:
        """Return the parts that are still as they were when the run began."""
        now = self._read()
        return self._code | {name: first for name, first in self._first.items() if now[name] == first}

    def telling(self, arguments: Mapping[Any, Any]) -> dict[Any, Any]:
        """Return the arguments that could change the task, without those that spell out a default."""
        return {
            key: value
            for key, value in arguments.items()
            if not INCIDENTAL.fullmatch(str(key)) and self._defaults.get(key, ...) != plain(value)
        }

    def drop_what_moves(self) -> None:
        """Stop watching what has changed since the last look. That is the environment's own state, and no setting."""
        now = self._glance()
        self._watched = {name: value for name, value in self._watched.items() if now[name] == value}

    def has_changed(self) -> bool:
        """Return whether a small setting has changed since the last look. This is cheap enough for every update."""
        before, self._watched = self._watched, self._glance()
        return before != self._watched

    def _glance(self) -> dict[str, Any]:
        values = {name: _value_at(self._places[name]) for name in self._watched}
        return {name: plain(value) if is_small(value) else None for name, value in values.items()}

    def _read(self) -> Reading:
        return {name: digest(plain(_value_at(place))) for name, place in self._places.items()}

    def _add_source(self, source: Source) -> None:
        maker: Any = source.given.make if isinstance(source.given, Vectorized) else source.given
        arguments: dict[Any, Any] = dict(source.arguments)
        name = getattr(maker, "id", maker) if isinstance(maker, str) or ids.is_spec(maker) else None
        if ids.is_spec(maker):
            arguments = {**maker.kwargs, "max_episode_steps": maker.max_episode_steps, **arguments}
            maker = ids.entry_point(maker)
        while isinstance(maker, functools.partial):
            arguments, maker = {**dict(enumerate(maker.args)), **maker.keywords, **arguments}, maker.func
        if isinstance(source.make, Instance):
            layers = dialects.layers(source.make._env)
            name = [type(layer).__name__ for layer in layers]
            for layer in layers:
                self._add_instance(layer)
        else:
            self._follow(maker)
        self._code["env"] = digest([name or name_of(maker), source.atari_options])
        self._defaults = _defaults_of(maker)
        arguments = self.telling(arguments)
        self._places["env_kwargs"] = lambda: arguments
        self._follow(arguments)

    def _add_instance(self, env: Any) -> None:
        """Add the attributes that its own methods do not go on changing."""
        methods = (
            method
            for kind in type(env).__mro__
            for name, method in vars(kind).items()
            if inspect.isfunction(method) and name in ("step", "reset", "render", "close")
        )
        state = {
            each.argval
            for method in methods
            for each in instructions(method.__code__)
            if each.opname == "STORE_ATTR"
        }
        for name in sorted(getattr(env, "__dict__", {}).keys() - state):
            self._expect(f"{type(env).__name__}.{name}", functools.partial(getattr, env, name))
        self._follow(type(env))

    def _expect(self, name: str, place: Callable[[], Any]) -> None:
        if not INCIDENTAL.fullmatch(name.rpartition(".")[2]):
            self._pending.append((name, place))

    def _add_place(self, name: str, place: Callable[[], Any]) -> None:
        value = _value_at(place)
        self._follow(value)
        is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and re.search(r"[/\\]", value))
        if is_path and os.path.isfile(value):
            self._places.setdefault(name, lambda: os.path.basename(place()))
        elif not (is_path or inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value)):
            self._places.setdefault(name, place)

    def _narrow(self, name: str, place: Callable[[], Any]) -> None:
        """Keep only the entries that the code names of a table of settings, such as a script's arguments."""
        value = _value_at(place)
        entries = value if type(value) is dict else attributes(value)
        named = [key for key in entries if key in self._words]
        if named and name != "env_kwargs":
            del self._places[name]
            read = (lambda key: place()[key]) if type(value) is dict else (lambda key: getattr(place(), key))
            for key in (key for key in named if key not in _OF_THE_RUN and not INCIDENTAL.fullmatch(key)):
                self._places[f"{name}.{key}"] = functools.partial(read, key)

    def _follow(self, value: Any, depth: int = 0) -> None:
        """Add the user's code that a value is or holds."""
        self._add_file(value)
        if isinstance(value, SCALARS) or id(value) in self._visited or depth > DEEPEST:
            return
        self._visited[id(value)] = value
        inner: Any = ()
        if isinstance(value, SharedValue):
            self.shared.add(value.name)
        elif inspect.isfunction(value):
            self._add_function(value)
            inner = [getattr(value, "__wrapped__", None)]
        elif inspect.isclass(value):
            self._add_class(value)
        elif inspect.ismethod(value):
            inner = [value.__func__, value.__self__]
        elif isinstance(value, functools.partial):
            inner = [value.func, value.args, value.keywords]
        elif isinstance(value, property | staticmethod | classmethod):
            inner = [getattr(value, "fget", None), getattr(value, "__func__", None)]
        elif type(value) in (dict, list, tuple):
            inner = list(value.values() if type(value) is dict else value)[:SMALL]
        elif not inspect.ismodule(value):
            inner = [type(value), *attributes(value).values(), inspect.getattr_static(value, "py_func", None)]
        for part in inner:
            self._follow(part, depth + 1)

    def _add_file(self, path: Any) -> None:
        """Add the contents of a data file, if the value names one."""
        if isinstance(path, str | PurePath) and "." in str(path) and os.path.isfile(path):
            self._places[_FILE + os.path.basename(path)] = functools.partial(file_sample, path)

    def _add_class(self, kind: type) -> None:
        for base in (base for base in kind.__mro__ if is_users(base) and not issubclass(base, enum.Enum)):
            names = sorted(name for name in vars(base) if not INCIDENTAL.fullmatch(name))
            # Any other new method matters only through the code that calls it.
            methods = [name for name in names if any(callable(vars(x).get(name)) for x in base.__mro__[1:])]
            self._code[base.__name__] = digest([[each.__name__ for each in base.__bases__], methods])
            for name in (
                name for name in vars(base) if name in (*names, "__init__", "__call__", "__post_init__")
            ):
                self._pending.append((f"{base.__name__}.{name}", functools.partial(vars(base).get, name)))

    def _add_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if is_library(code.co_filename):
            return
        steps: list[tuple[str, Any]] = []
        numbers = {name: n for n, name in enumerate(code.co_varnames[: code.co_argcount])}
        for each in instructions(code):
            word = each.argval
            if "FAST" in each.opname:  # A local variable may be renamed.
                word = [
                    numbers.setdefault(x, len(numbers)) for x in (word if type(word) is tuple else [word])
                ]
            steps.append((each.opname.partition("_")[0], word))
        name = _CODE + function.__qualname__.rpartition("<locals>.")[2]
        defaults = [function.__defaults__, function.__kwdefaults__]
        self._code[name] = _PYTHON + digest(
            [self._code.get(name), [(kind, plain(word)) for kind, word in steps]]
        )
        if any(defaults):
            self._places[f"the defaults of {name.removeprefix(_CODE)}"] = lambda: defaults
            self._follow(defaults)
        words = {word for _, word in steps if isinstance(word, str)} | set(code.co_varnames)
        self._words |= words
        for word in sorted(words):
            self._add_file(word)
        names = {name for inner in nested(code) for name in inner.co_names}
        for word in sorted(words & names & function.__globals__.keys()):
            value = function.__globals__[word]
            self._expect(word, functools.partial(function.__globals__.get, word))
            for attribute in (
                sorted(words & vars(value).keys()) if inspect.ismodule(value) and is_users(value) else ()
            ):
                self._expect(f"{word}.{attribute}", functools.partial(getattr, value, attribute))
        for word, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._expect(word, functools.partial(getattr, cell, "cell_contents"))


def differences(before: Reading, now: Reading) -> list[str]:
    """Return the names of the parts that both readings have, and that differ. Bytecode varies between Pythons."""
    names = [name for name in now if before.get(name, now[name]) != now[name]]
    return [name for name in names if not name.startswith(_CODE) or before[name].startswith(_PYTHON)]


def _value_at(place: Callable[[], Any]) -> Any:
    try:
        return place()
    except (AttributeError, LookupError, OSError, TypeError, ValueError):
        return None


def _defaults_of(maker: Any) -> dict[str, Any]:
    try:
        parameters = inspect.signature(maker).parameters.values()
    except (TypeError, ValueError):
        return {}
    return {each.name: plain(each.default) for each in parameters if each.default is not each.empty}
