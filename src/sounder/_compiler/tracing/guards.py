"""Guards on the Python state that some code can reach: globals, closures, attributes and containers.

A graph is a snapshot of all that. This notices, in microseconds, when any of it changes, and can put it back.
"""

import collections
import ctypes
import dis
import functools
import inspect
import itertools
import operator
import pickle
import random
import sys
from argparse import Namespace
from array import ArrayType
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sized
from types import CellType, CodeType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from sounder._compiler.tracing.unsupported import is_installed, is_users, package_of
from sounder._compiler.tracing.watches import SettingWatch, watches_of
from sounder._shared_values import SharedValue

MOST_ITEMS, MOST_NUMBERS, _MOST_OBJECTS = 1024, 1 << 16, 10_000
"""Only the length of a longer container is watched, and only a sample of a larger array."""
_ALWAYS_CALLED = {"forward", "initial_state", "__call__", "__getattr__", "__getitem__"}
MODULE_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_SCALARS = (bool, int, float, complex, str, bytes, type(None), np.generic)
_BOOKKEEPING = set(vars(nn.Module()))
_OUTSIDE = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME"}
_BY_ANY_NAME = {"getattr", "vars", "__dict__", "attrgetter", "asdict"}
"""Code that mentions one of these may read any attribute."""
_BUFFERS = (bytearray, ArrayType, ctypes._SimpleCData, ctypes.Array)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
ABSENT = object()


class Slot(NamedTuple):
    """A variable, an attribute or an item: a cell, or the `key` of a list or a mapping. Attributes have an `owner`."""

    name: str
    holder: Any
    key: Any = None
    owner: Any = None

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder if self.owner is None else self.owner), self.key

    def get(self) -> Any:
        try:
            if type(self.holder) is CellType:
                return self.holder.cell_contents
            return (
                self.holder[self.key] if isinstance(self.holder, list) else self.holder.get(self.key, ABSENT)
            )
        except (ValueError, IndexError):
            return ABSENT

    def set(self, value: Any) -> None:
        if type(self.holder) is CellType:
            if value is not ABSENT:
                self.holder.cell_contents = value
        elif inspect.isclass(self.owner):
            delattr(self.owner, self.key) if value is ABSENT else setattr(self.owner, self.key, value)
        elif value is ABSENT:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value


class Change(NamedTuple):
    """It has a `slot`, unless it is of a place as a whole."""

    name: str
    slot: Slot | None = None
    before: Any = None
    after: Any = None


class _Members(MutableMapping[str, Any]):
    """The attributes of an object whose class has `__slots__`, as `vars` would give them."""

    def __init__(self, owner: Any) -> None:
        self._owner, kinds = owner, type(owner).__mro__
        self._members = {
            k: x for kind in kinds for k, x in vars(kind).items() if inspect.ismemberdescriptor(x)
        }

    def names(self) -> set[str]:
        """Return all that it may have."""
        return set(self._members)

    def __getitem__(self, key: str) -> Any:
        try:
            return self._members[key].__get__(self._owner)
        except AttributeError:
            raise KeyError(key) from None

    def __setitem__(self, key: str, value: Any) -> None:
        self._members[key].__set__(self._owner, value)

    def __delitem__(self, key: str) -> None:
        self._members[key].__delete__(self._owner)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._members if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _same(a: Any, b: Any) -> bool:
    if type(a) is type(b) and isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return a is b or (type(a) is type(b) and isinstance(a, _SCALARS) and a == b)


class Place:
    """`look` lists what is there. `put` takes such a list, if it can be put back.

    If it has `slots`, it is unchanged for as long as they are, and as the length of what is `counted` is.
    """

    def __init__(
        self,
        name: str,
        look: Callable[[], list[Any]],
        put: Callable[[Any], Any] | None = None,
        slots: list[Slot] | None = None,
        counted: Sized | None = None,
    ) -> None:
        self.name, self._look, self._put, self.was = name, look, put, look()
        self.slots, self.counted = slots, counted
        self._held = [slot.get() for slot in slots or ()]

    def has_changed(self) -> bool:
        now = self._look()
        alike = all(map(operator.is_, now, self.was)) or all(map(_same, now, self.was))
        return len(now) != len(self.was) or not alike

    def changes(self) -> Iterator[Change]:
        pairs = zip(self.slots or (), self._held, strict=True)
        found = [Change(slot.name, slot, x, slot.get()) for slot, x in pairs if not _same(x, slot.get())]
        yield from found if found and len(self._look()) == len(self.was) else [Change(self.name)]

    def restore(self) -> None:
        if self._put:
            self._put(self.was)


class _Namespace(Place):
    """Some of the names in a namespace, which may not be there yet. With no `names`, all of them."""

    def __init__(self, owner: Any, namespace: Mapping[str, Any], names: Iterable[str] | None) -> None:
        self._owner, self._namespace, self._before = owner, namespace, dict(namespace)
        self._names = None if names is None else sorted(names)
        keys, absent = self._names or [], itertools.repeat(ABSENT)
        super().__init__(
            "an attribute",
            lambda: list(namespace.values() if names is None else map(namespace.get, keys, absent)),
            slots=[Slot(key, namespace, key, owner) for key in (namespace if names is None else keys)],
            counted=namespace if names is None else None,
        )

    def changes(self) -> Iterator[Change]:
        for name in {**self._before, **self._namespace} if self._names is None else self._names:
            before, after = self._before.get(name, ABSENT), self._namespace.get(name, ABSENT)
            if not _same(before, after):
                yield Change(name, Slot(name, self._namespace, name, self._owner), before, after)

    def restore(self) -> None:
        for _, slot, before, _ in list(self.changes()):
            assert slot is not None
            slot.set(before)


@functools.lru_cache(1024)
def _mentioned(code: CodeType) -> tuple[set[str], set[str]]:
    """Return all the names that some code may use, and those of them that are globals or that it imports."""
    names = {
        *code.co_names,
        *(text for text in code.co_consts if isinstance(text, str) and text.isidentifier()),
    }
    variables = {step.argval for step in dis.get_instructions(code) if step.opname in _OUTSIDE}
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            names, variables = names | _mentioned(inner)[0], variables | _mentioned(inner)[1]
    return names, variables


def _cell(name: str, cell: CellType) -> Place:
    slot = Slot(name, cell)
    return Place(name, lambda: [slot.get()], lambda was: slot.set(*was), [slot])


def _numbers(name: str, array: np.ndarray) -> Place:
    if array.size > MOST_NUMBERS:
        return Place(name, lambda: [array.flat[:: array.size // MOST_ITEMS].tobytes()])
    return Place(
        name,
        lambda: [array.tobytes()],
        lambda was: np.copyto(array, np.frombuffer(was[0], array.dtype).reshape(array.shape)),
    )


def _generator(name: str, generator: Any) -> Place:
    if isinstance(generator, random.Random):
        get: Any = generator.getstate
        put: Any = generator.setstate
    elif isinstance(generator, np.random.RandomState):
        get, put = generator.get_state, generator.set_state
    else:
        bits = generator.bit_generator
        get, put = functools.partial(getattr, bits, "state"), functools.partial(setattr, bits, "state")
    return Place(
        f"{name}, by drawing from it", lambda: [pickle.dumps(get())], lambda was: put(pickle.loads(*was))
    )


def _items(name: str, items: Any) -> Place:
    """Watch the items of a list, a deque, a set or a dict."""
    if len(items) > MOST_ITEMS:
        return Place(name, lambda: [len(items)])
    copy = items.copy()

    def put(was: list[Any]) -> None:
        items.clear()
        items.extend(copy) if isinstance(items, list | collections.deque) else items.update(copy)

    if isinstance(items, dict):
        slots = [Slot(key if isinstance(key, str) else name, items, key) for key in items]
        return Place(name, lambda: [*items, *items.values()], put, slots, items)
    indexed = [Slot(name, items, n) for n in range(len(items))] if isinstance(items, list) else None
    return Place(name, lambda: list(items), put, indexed, items)


class Guards:
    """They watch what the `roots` can reach now. Those are functions, modules or any objects, but not `ignored` ones.

    Only those of an object's attributes that the code mentions count. Installed packages are not looked into,
    unless the roots are from them.
    """

    def __init__(self, roots: Iterable[Any], ignored: Iterable[Any] = ()) -> None:
        roots, ignored = list(roots), list(ignored)
        parts = [
            part for root in roots for part in (root.modules() if isinstance(root, nn.Module) else [root])
        ]
        self._packages = {
            package_of(name) for part in parts if is_users(name := getattr(part, "__module__", None))
        }
        self._names, known = set(_ALWAYS_CALLED), 0
        # Code that is found late may mention attributes of what was found early.
        while known < len(self._names):
            known, seen = len(self._names), {id(each): each for each in ignored}
            self._places: list[Place] = []
            self._scopes: list[tuple[dict[str, Any], set[str], dict[str, Any]]] = []
            waiting = collections.deque(("its own state", root) for root in roots)
            while waiting and len(seen) < _MOST_OBJECTS:
                name, found = waiting.popleft()
                if not (id(found) in seen or isinstance(found, (*_SCALARS, SharedValue))):
                    seen[id(found)] = found
                    waiting += self._enter(name, found)

    def changes(self) -> list[Change]:
        return [change for place in self._places if place.has_changed() for change in place.changes()]

    def watches(self) -> list[SettingWatch]:
        """Return what lets another process notice its own changes to the plainest of all this."""
        return [watch for scope in self._scopes for watch in watches_of(*scope, self._names)]

    def restore(self) -> None:
        for place in self._places:
            if place.has_changed():
                place.restore()

    def _follows(self, module_name: Any) -> bool:
        return package_of(module_name) in self._packages or not is_installed(module_name)

    def _read(self) -> set[str] | None:
        """Return the attributes that the code may read, or None for all."""
        return self._names if self._names.isdisjoint(_BY_ANY_NAME) else None

    def _enter(self, name: str, found: Any) -> list[tuple[str, Any]]:
        """Watch an object, and list those that it leads to."""
        if inspect.isfunction(found):
            return self._enter_function(found)
        if inspect.ismethod(found):
            return [(name, found.__func__), (name, found.__self__)]
        if inspect.isbuiltin(found):  # Such as `seen.append`.
            return [(name, found.__self__)]
        if isinstance(found, functools.partial):
            return [(name, part) for part in (found.func, found.args, found.keywords)]
        if isinstance(found, property | staticmethod | classmethod):
            return [(name, found.fget if isinstance(found, property) else found.__func__)]
        if isinstance(found, Tensor):
            is_plain = found.is_cpu and not (found.is_sparse or nn.parameter.is_lazy(found))
            return [(name, found.numpy(force=True))] if is_plain else []
        if isinstance(found, GENERATORS):
            self._watch_generator(name, found)
            return []
        if isinstance(found, np.ndarray):
            self._places.append(_numbers(name, found))
        if isinstance(found, _BUFFERS):
            self._places.append(Place(name, lambda: [bytes(found)]))
        if isinstance(found, itertools.count):
            self._places.append(Place(name, lambda: [repr(found)]))
        if isinstance(found, list | tuple | set | dict | collections.deque):
            self._places += [] if isinstance(found, tuple) else [_items(name, found)]
            members = found.values() if isinstance(found, dict) else found
            return [(name, member) for member in itertools.islice(members, MOST_ITEMS)]
        if inspect.isclass(found):
            bases = [(name, base) for base in found.__bases__]
            return [*self._enter_namespace(found), *bases] if self._follows(found.__module__) else []
        if inspect.ismodule(found):
            return self._enter_namespace(found) if self._follows(found.__name__) else []
        if isinstance(found, nn.Module):
            return [(name, type(found)), *self._enter_module(found)]
        if self._follows(type(found).__module__) or isinstance(found, SimpleNamespace | Namespace):
            return [(name, type(found)), *self._enter_object(found)]
        if not hasattr(found, "__dict__"):
            return []
        if "__wrapped__" in vars(found):  # A decorator's, such as a compiled function.
            return [(name, found.__wrapped__)]
        return self._enter_foreign(name, found)

    def _enter_object(self, found: Any) -> list[tuple[str, Any]]:
        members, read = _Members(found), self._read()
        names = members.names() if read is None else read & members.names()
        held = self._watch(found, members, names) if names else []
        if hasattr(found, "__dict__"):
            held += self._watch(found, vars(found), None if read is None else read - members.names())
        return held

    def _enter_module(self, module: nn.Module) -> list[tuple[str, Any]]:
        plain = [(key, x) for key, x in self._watch(module, vars(module), None) if key not in _BOOKKEEPING]
        return [*plain, *(item for table in MODULE_TABLES for item in vars(module)[table].items())]

    def _watch_generator(self, name: str, generator: Any) -> None:
        if not isinstance(generator, random.SystemRandom):
            self._places.append(_generator(name, generator))

    def _enter_foreign(self, name: str, found: Any) -> list[tuple[str, Any]]:
        """Its class is not looked into. Its methods and threads may change any attribute, so nothing is put back."""
        self._places.append(Place(name, lambda: list(vars(found).values())))
        return self._watch(found, vars(found), self._names)

    def _watch(
        self, owner: Any, namespace: Mapping[str, Any], names: Iterable[str] | None
    ) -> list[tuple[str, Any]]:
        self._places.append(_Namespace(owner, namespace, names))
        return [
            (key, namespace[key])
            for key in (namespace if names is None else sorted(names))
            if key in namespace
        ]

    def _enter_namespace(self, owner: Any) -> list[tuple[str, Any]]:
        return self._watch(owner, vars(owner), self._names & vars(owner).keys())

    def _enter_function(self, function: Any) -> list[tuple[str, Any]]:
        if not self._follows(function.__globals__.get("__name__")):  # A decorator's wrapper, at most.
            return [("", vars(function).get("__wrapped__"))]
        names, variables = _mentioned(function.__code__)
        self._names |= names
        cells = [
            _cell(*each)
            for each in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        ]
        self._places += cells
        closure = {name: cell.was[0] for name, cell in zip(function.__code__.co_freevars, cells, strict=True)}
        self._scopes.append((function.__globals__, variables, closure))
        return [
            *self._watch(None, function.__globals__, variables),
            *self._watch(function, vars(function), None),
            *closure.items(),
            *((name, sys.modules[name]) for name in sorted(variables & sys.modules.keys())),
            *(("a default argument", each) for each in (function.__defaults__, function.__kwdefaults__)),
        ]
