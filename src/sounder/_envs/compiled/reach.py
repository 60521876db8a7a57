"""All that an environment's methods can reach: copies that Numba can compile, and a digest to cache them by."""

import dis
import enum
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import random
import sys
from collections.abc import Callable
from inspect import getattr_static
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np

from sounder._compiled_env import Compilable
from sounder._envs import bytecode
from sounder._envs.compiled import state
from sounder._envs.compiled.compiler import UserCompiler
from sounder._envs.compiled.constants import Constants, is_frozen
from sounder._envs.compiled.idioms import stable_sorted
from sounder._envs.compiled.refusal import Uncompilable
from sounder._shared_values import SharedValue

OPTIONS = {"boundscheck": True, "no_cfunc_wrapper": True}
INNER_OPTIONS = OPTIONS | {"no_cpython_wrapper": True, "pipeline_class": UserCompiler}

_LIBRARIES = {"numpy", "numba", "scipy", *sys.stdlib_module_names} - {"types", "argparse", "__main__"}
"""Numba either knows what is in these or refuses it. A namespace from `types` or `argparse` is the user's data."""
_STANDARD_FOLDERS = os.path.dirname(os.__file__), sys.base_exec_prefix
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_ABSENT = object()
_MOST_THINGS = 500
_PYTHON_ONLY = {"reset", "step", "render", "close", "np_random"}
"""Compiled code has an `np_random` of its own."""


class Reach:
    """An attribute of the environment counts as reached if any reached function uses one of that name."""

    def __init__(self, env: Compilable) -> None:
        self.functions: list[FunctionType] = []
        """The copies. Each has its place here as its `number`."""
        self.methods: dict[str, FunctionType] = {}
        self.properties: dict[str, FunctionType] = {}
        self.inherited: dict[tuple[type, str], FunctionType] = {}
        """What `super()` finds under each name in a class's methods."""
        self.heirs: dict[FunctionType, type] = {}
        """The class of each method that uses `super()`."""
        self.fields: list[str] = []
        self.constants: dict[str, Any] = {}
        self.assigned: set[str] = set()
        self.watched = Constants()
        """All that compiled code holds as a constant."""
        self.arrays: list[np.ndarray] = []
        """The arrays among that."""
        self.is_portable = True
        """Whether the digest means the same in another process."""
        self._env, self._digest = env, hashlib.sha256()
        self._copies: dict[FunctionType, FunctionType] = {}
        self._dispatchers: dict[FunctionType, Any] = {}
        self._stand_ins: dict[int, ModuleType] = {}
        self._places: list[Callable[[str], None]] = [self._look_at_env]
        self._names = dict.fromkeys((*env._compiled_methods(), *env.logged))
        self._attributes: list[tuple[Any, str]] = []
        self._names_beyond_self: set[str] = set()
        self._follow_names()
        for owner, name in self._attributes:
            if name in self._names_beyond_self:
                self.watched.add(name, functools.partial(getattr, owner, name, None))

    @property
    def digest(self) -> bytes:
        return self._digest.digest()

    def _note(self, *facts: Any) -> None:
        self._digest.update(repr(facts).encode())

    def _follow_names(self) -> None:
        """Each name is looked up in each place that has attributes, until neither list grows."""
        done: set[tuple[Any, str]] = set()
        while pending := [pair for pair in itertools.product(self._places, self._names) if pair not in done]:
            done.update(pending)
            for look, name in pending:
                if len(self._stand_ins) + len(self.functions) > _MOST_THINGS:
                    raise Uncompilable(
                        "it reaches too many objects and functions. Keep to numbers and arrays"
                    )
                look(name)

    def _look_at_env(self, name: str) -> None:
        found = getattr_static(self._env, name, _ABSENT)
        if found is _ABSENT or name in _PYTHON_ONLY:
            return
        self._note("self", name, type(found) is property, name in vars(self._env) and callable(found))
        if isinstance(found, property) and isinstance(found.fget, FunctionType):
            self.properties[name] = self._copy(found.fget)
        elif isinstance(found, FunctionType) and name not in vars(self._env):
            self.methods[name] = self._copy(found)
        elif state.can_hold(value := getattr(self._env, name)):
            self.fields.append(name)
            return
        else:
            self.constants[name] = self._frozen(value)
        if name in vars(self._env):
            self.watched.add(f"self.{name}", lambda: found)
        else:
            self.watched.add(f"self.{name}", functools.partial(getattr, type(self._env), name, None))

    def _look_above(self, heir: type, name: str) -> None:
        found = getattr(super(heir, self._env), name, None) if name not in _PYTHON_ONLY else None
        if inspect.ismethod(found) and isinstance(found.__func__, FunctionType):
            self._note("super", heir.__qualname__, name)
            self.inherited[heir, name] = self._copy(found.__func__)

    def _look_inside(self, owner: Any, stand_in: ModuleType, name: str) -> None:
        try:
            getattr_static(owner, name)
            value = getattr(owner, name)
        except Exception:  # The code may never ask this owner for that name.
            return
        self._note("inside", stand_in.__name__, name)
        setattr(stand_in, name, self._frozen(value))
        if not callable(value) or isinstance(owner, ModuleType):
            self._attributes.append((owner, name))

    def _frozen(self, value: Any) -> Any:
        """Return what compiled code gets in place of a constant."""
        if numba.extending.is_jitted(value):  # As it is, it would not check its indices.
            self._note("jitted")
            self._copy(value.py_func).is_jitted = True  # type: ignore[attr-defined]
            return self._stand_in(value.py_func)
        if isinstance(value, tuple | list):
            self._note(type(value).__name__, getattr(value, "_fields", None), len(value))
            items = [self._frozen(item) for item in value]
            if isinstance(value, list) and {type(item) for item in items} == {int, float}:
                items = [float(item) for item in items]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, np.ndarray):
            self._note(value.dtype, value.shape, value.strides)
            self.arrays.append(value)
            if is_frozen(value):
                self._digest.update(value.tobytes())
            else:
                self._note_identity(value)
        elif isinstance(value, enum.EnumMeta):
            self._note([(name, member.value) for name, member in value.__members__.items()])  # type: ignore[var-annotated]
        elif isinstance(value, enum.Enum):
            self._note(type(value), value.name, value.value)
        elif isinstance(value, numbers.Number | np.generic | np.dtype | str | bytes | range):
            self._note(type(value), value)
        elif _is_opaque(value) or self._is_foreign(value):
            self._note_identity(value)
        elif _is_known_to_numba(value):
            names = "__module__", "__name__", "_fields", "_field_defaults"
            self._note(type(value), *(getattr(value, name, None) for name in names))
            self._note(value if isinstance(value, numba.types.Type | slice) else None)
        else:
            return self._stand_in(value)
        return value

    def _note_identity(self, value: Any) -> None:
        """Note something whose contents cannot be read, so that code which uses it serves only this process."""
        self._note(id(value))
        self.is_portable = False

    def _is_foreign(self, value: Any) -> bool:
        """A function of another installed package is not followed, so that a refusal names the user's own line."""
        if not isinstance(value, FunctionType) or "site-packages" not in value.__code__.co_filename:
            return False
        heirs = (each for each in type(self._env).__mro__ if issubclass(each, Compilable))
        return _package(value.__module__) not in {_package(heir.__module__) for heir in heirs}

    def _stand_in(self, value: Any) -> Any:
        """Return a compiled function or, for anything else, a module with the attributes that are used."""
        if isinstance(value, FunctionType):
            if (copy := self._copy(value)) not in self._dispatchers:
                self._dispatchers[copy] = numba.njit(**INNER_OPTIONS)(copy)
            return self._dispatchers[copy]
        if id(value) not in self._stand_ins:
            stand_in = self._stand_ins[id(value)] = ModuleType(f"object{len(self._stand_ins)}")
            self._places.append(functools.partial(self._look_inside, value, stand_in))
        self._note(self._stand_ins[id(value)].__name__)
        return self._stand_ins[id(value)]

    def _copy(self, function: FunctionType) -> FunctionType:
        if function not in self._copies:
            (code, above), own = bytecode.without_super(function.__code__), dict[str, Any]()
            cells = {name: CellType() for name in code.co_freevars}
            copy = self._copies[function] = FunctionType(code, own, closure=tuple(cells.values()))
            copy.number, copy.__module__ = len(self.functions), __name__  # type: ignore[attr-defined]
            copy.is_jitted = False  # type: ignore[attr-defined]
            own["__name__"] = __name__
            self.watched.add(code.co_name, functools.partial(getattr, function, "__code__"))
            self.functions.append(copy)
            enclosed = bytecode.enclosed_by(function)
            for each in bytecode.nested(code):
                self._read(each, function.__globals__ | enclosed)
                for name in bytecode.globals_of(each):
                    if name in function.__globals__ and name not in own:
                        own[name] = self._frozen(function.__globals__[name])
                        self.watched.add(name, functools.partial(function.__globals__.get, name))
            own.setdefault("sorted", stable_sorted)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name in enclosed:
                    self.watched.add(name, functools.partial(getattr, cell, "cell_contents"))
            for name, cell in cells.items():
                cell.cell_contents = None if name == "__class__" else self._frozen(enclosed.get(name))
            if isinstance(self._env, heir := enclosed.get("__class__", ())):
                self.heirs[copy] = heir
                self._places.append(functools.partial(self._look_above, heir))
                for name, method in above.items():
                    self._look_above(heir, method)
                    if (heir, method) in self.inherited:
                        own[name] = self._stand_in(getattr(super(heir, self._env), method).__func__)
            copy.__defaults__ = self._frozen(function.__defaults__ or ()) or None
            keywords = function.__kwdefaults__ or {}
            copy.__kwdefaults__ = {name: self._frozen(value) for name, value in keywords.items()} or None
        self._note("function", self._copies[function].number)  # type: ignore[attr-defined]
        return self._copies[function]

    def _read(self, code: CodeType, visible: dict[str, Any]) -> None:
        """Note the code and the attributes that it names. Refuse what would compile, and then do something else."""
        constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
        shape = code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_flags
        self._note(code.co_code, code.co_linetable, code.co_exceptiontable, code.co_names, constants, shape)
        value, is_on_self = None, False
        for instruction in dis.get_instructions(code):
            operation, name = instruction.opname, instruction.argval
            if attribute := operation.endswith(("_ATTR", "_METHOD")):
                self._names |= {} if name.startswith("__") else {name: None}
                self._names_beyond_self |= set() if is_on_self else {name}
                self.assigned |= {name} if operation == "STORE_ATTR" else set()
                value = vars(value).get(name) if isinstance(value, ModuleType) else None
                own = getattr_static(self._env, name, None)
                value = own if isinstance(own, _GENERATORS) else value
            else:
                value = visible.get(name) if operation in ("LOAD_GLOBAL", "LOAD_DEREF") else None
            is_on_self = (
                "LOAD_FAST" in operation and (name[-1] if isinstance(name, tuple) else name) == "self"
            )
            if reason := _objection(value, name if attribute else None):
                raise Uncompilable.at(code, instruction.positions and instruction.positions.lineno, reason)


def _objection(value: Any, attribute: str | None) -> str | None:
    if value is random or value is np.random or isinstance(getattr(value, "__self__", value), _GENERATORS):
        return "it draws from a generator that the environment's seed does not reach. Draw from `rng`"
    if isinstance(value, SharedValue):
        return "compiled code would never see this shared value change. Make it a field, and read `self.NAME.get()`"
    if attribute == "flat":
        return "compiled code does not check the indices of `.flat`. Use `.reshape(-1)`"
    return None


def _is_known_to_numba(value: Any) -> bool:
    """Or else refused by it, as a dict is."""
    if isinstance(value, type) and issubclass(value, tuple | BaseException):
        return True
    if isinstance(value, ModuleType):
        home = value.__name__
    else:
        home = (value if isinstance(value, type | FunctionType) else type(value)).__module__
    package = _package(home)
    file = getattr(sys.modules.get(package), "__file__", None)
    is_namesake = package in sys.stdlib_module_names and file and not file.startswith(_STANDARD_FOLDERS)
    return package in _LIBRARIES and not is_namesake


def _is_opaque(value: Any) -> bool:
    """Return whether it is the user's code in a compiled form, as from `numba.vectorize`, `cfunc` or `ctypes`."""
    if not callable(value) or isinstance(value, type | FunctionType | numba.types.Type):
        return False
    return _package(type(value).__module__) in ("numba", "ctypes", "_cffi_backend")


def _package(module: str | None) -> str:
    return str(module).partition(".")[0]
