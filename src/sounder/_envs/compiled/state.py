"""An environment's fields as a row of 64-bit words, which compiled code reads and writes.

A number takes one word, and a tuple one for each item. An array takes the owner of its memory (zero if that is
Python), its address, and its shape. So arrays are shared with the instance, and are never copied on the way in.
"""

import ctypes
import math
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from sounder._compiled_env import CompiledEnv, annotations_of, is_of_kind, number_kind
from sounder._envs.base import RUNNING
from sounder._envs.compiled.numba_internals import as_dtype, bit_generator_words, release
from sounder._envs.compiled.refusal import Uncompilable
from sounder._shared_values import SharedValue

ELAPSED, MAX_STEPS, OUTCOME, GENERATOR, _FIELDS = 0, 1, 2, 3, 7
"""The first words of a row. `OUTCOME` is as `Envs.step` returns it."""
OWNER, DATA, SHAPE = range(3)
"""The words of an array."""
NO_LIMIT = 2**62

NUMBERS = {float: types.float64, int: types.int64, bool: types.boolean}


class Field(NamedTuple):
    """`kind` is a Numba type. For a `shared` value it is that of its array."""

    kind: Any
    word: int
    shared: bool = False

    @property
    def read_only(self) -> bool:
        return isinstance(self.kind, types.Array) and not self.kind.mutable


def can_hold(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf" and value.dtype != np.float16 and value.dtype.isnative
    if type(value) is tuple:
        return bool(value) and all(map(_is_number, value))
    return _is_number(value) or isinstance(value, SharedValue)


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_)


def _number_kind(value: Any) -> Any:
    return NUMBERS[
        bool if isinstance(value, bool | np.bool_) else int if isinstance(value, numbers.Integral) else float
    ]


def _kind(value: Any, annotation: str, default: Any) -> Any:
    """As it is declared, or else as its value is."""
    if isinstance(value, np.ndarray):
        dtype = np.result_type(value, default) if isinstance(default, np.ndarray) else value.dtype
        return types.Array(numba.from_dtype(dtype), value.ndim, "C", readonly=not value.flags.writeable)
    if isinstance(value, tuple):
        declared = [number_kind(part.strip()) for part in annotation.partition("[")[2].rstrip("]").split(",")]
        declared = declared if len(declared) == len(value) and all(declared) else declared[:1] * len(value)
        pairs = zip(declared, value, strict=True)
        return types.Tuple([NUMBERS[kind] if kind else _number_kind(item) for kind, item in pairs])
    return NUMBERS[kind] if (kind := number_kind(annotation)) else _number_kind(value)


def lay_out(env: CompiledEnv, names: Iterable[str]) -> tuple[dict[str, Field], int]:
    """Each field's place, and the words in a row."""
    fields, word, annotations = {}, _FIELDS, annotations_of(type(env))
    for name in names:
        value = getattr(env, name)
        if name == "max_steps":
            fields[name] = Field(types.int64, MAX_STEPS)
            continue
        if shared := isinstance(value, SharedValue):
            value = value.get()
        kind = _kind(value, annotations.get(name, ""), getattr(type(env), name, None))
        fields[name] = Field(kind, word, shared)
        is_tuple = isinstance(kind, types.BaseTuple)
        word += SHAPE + kind.ndim if isinstance(kind, types.Array) else len(kind) if is_tuple else 1
    return fields, word


class States:
    """The rows of several environments. `push` fills one from an instance, and `pull` does the opposite."""

    def __init__(self, fields: dict[str, Field], words: int, count: int) -> None:
        self._fields = fields
        self.words = np.zeros((count, words), np.int64)
        self._floats = self.words.view(np.float64)
        self._held: list[dict[str, Any]] = [{} for _ in range(count)]
        """What each row has the address of."""
        self._shared: dict[str, tuple[SharedValue, np.ndarray]] = {}

    def push(self, n: int, env: CompiledEnv) -> None:
        self.clear(n)
        row, self._held[n]["np_random"] = self.words[n], env.np_random
        row[ELAPSED], row[MAX_STEPS] = env._elapsed, NO_LIMIT if env.max_steps is None else env.max_steps
        row[OUTCOME], row[GENERATOR:_FIELDS] = RUNNING, bit_generator_words(env.np_random)
        for name, (kind, word, shared) in self._fields.items():
            value = getattr(env, name, None)
            if shared and isinstance(value, SharedValue):
                value = self._shared.setdefault(value.name, (value, value.get().copy()))[1]
            if not _fits(kind, value):
                raise Uncompilable(
                    f"`self.{name}` is {value!r:.40}, but compiled code holds it as {kind}. Declare it as what it "
                    "may hold, in every environment"
                )
            if isinstance(kind, types.Array):
                array = self._held[n][name] = np.asarray(value, as_dtype(kind.dtype), order="C")
                row[word + DATA : word + SHAPE + kind.ndim] = array.ctypes.data, *array.shape
            else:
                for at, (part, item) in enumerate(_parts(kind, value), word):
                    (self._floats if part == types.float64 else self.words)[n, at] = item

    def pull(self, n: int, env: CompiledEnv) -> None:
        env._elapsed = int(self.words[n, ELAPSED])
        for name, value in self.fields(n).items():
            setattr(env, name, value)

    def fields(self, n: int) -> dict[str, Any]:
        """Those that can change."""
        return {name: self._read(n, name) for name, field in self._fields.items() if not field.read_only}

    def _read(self, n: int, name: str) -> Any:
        kind, word, _ = self._fields[name]
        if isinstance(kind, types.BaseTuple):
            return tuple(self._number(n, at, part) for at, part in enumerate(kind, word))
        if not isinstance(kind, types.Array):
            return self._number(n, word, kind)
        owner, address, *shape = self.words[n, word : word + SHAPE + kind.ndim].tolist()
        held = self._held[n][name]
        if not owner:
            return held
        data = ctypes.string_at(address, math.prod(shape) * held.itemsize)
        return np.frombuffer(data, held.dtype).reshape(shape).copy()

    def follow_shared_values(self) -> None:
        for value, array in self._shared.values():
            array[...] = value.get()

    def clear(self, n: int) -> None:
        """Free the arrays that compiled code has put in a row."""
        for kind, word, _ in self._fields.values():
            if isinstance(kind, types.Array) and (owner := int(self.words[n, word + OWNER])):
                self.words[n, word + OWNER] = 0
                release(owner)

    def _number(self, n: int, word: int, kind: Any) -> Any:
        number = (self._floats if kind == types.float64 else self.words)[n, word].item()
        return bool(number) if kind == types.boolean else number


def _parts(kind: Any, value: Any) -> Iterable[tuple[Any, Any]]:
    return zip(kind, value, strict=True) if isinstance(kind, types.BaseTuple) else [(kind, value)]


def _fits(kind: Any, value: Any) -> bool:
    if isinstance(kind, types.Array):
        return (
            isinstance(value, np.ndarray)
            and value.ndim == kind.ndim
            and (value.flags.writeable or not kind.mutable)
            and (value.dtype.kind != "f" or isinstance(kind.dtype, types.Float))
        )
    if isinstance(kind, types.BaseTuple):
        return type(value) is tuple and len(value) == len(kind) and all(map(_fits, kind, value))
    return any(is_of_kind(value, python) for python, compiled in NUMBERS.items() if compiled == kind)
