"""An environment's fields as a row of 64-bit words, which compiled code reads and writes.

A number takes one word, and a tuple one for each item. An array takes the owner of its memory (zero if that is
Python), its address, its shape and, if it is a view with gaps, its strides. So arrays are shared with the instance.
"""

import numbers
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from sounder._compiled_env import Compilable, annotations_of, is_of_kind, number_kind
from sounder._envs.base import RUNNING
from sounder._envs.compiled import overlaps
from sounder._envs.compiled.numba_internals import as_dtype, bit_generator_words, release
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.views import families
from sounder._shared_values import SharedValue, Snapshot

ELAPSED, MAX_STEPS, OUTCOME, GENERATOR, FIELDS = 0, 1, 2, 3, 7
"""The first words of a row. `OUTCOME` is as `Envs.step` returns it."""
OWNER, DATA, SHAPE = range(3)
"""The words of an array."""
NO_LIMIT = 2**62
LARGEST_SAVED = 2**22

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
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)


def _number_kind(value: Any) -> Any:
    return NUMBERS[
        bool if isinstance(value, bool | np.bool_) else int if isinstance(value, numbers.Integral) else float
    ]


def _kind(value: Any, annotation: str, default: Any) -> Any:
    """Return a field's Numba type, as it is declared or else as its value is."""
    if isinstance(value, np.ndarray):
        dtype = np.result_type(value, default) if isinstance(default, np.ndarray) else value.dtype
        return types.Array(numba.from_dtype(dtype), value.ndim, "C", readonly=not value.flags.writeable)
    if isinstance(value, tuple):
        declared = [number_kind(part.strip()) for part in annotation.partition("[")[2].rstrip("]").split(",")]
        declared = declared if len(declared) == len(value) and all(declared) else declared[:1] * len(value)
        pairs = zip(declared, value, strict=True)
        return types.Tuple([NUMBERS[kind] if kind else _number_kind(item) for kind, item in pairs])
    return NUMBERS[kind] if (kind := number_kind(annotation)) else _number_kind(value)


def lay_out(env: Compilable, names: Iterable[str]) -> tuple[dict[str, Field], int]:
    """Return each field's place, and the words in a row."""
    fields, word, annotations = {}, FIELDS, annotations_of(type(env))
    values = {name: getattr(env, name) for name in names}
    views = _views_among({name: value for name, value in values.items() if isinstance(value, np.ndarray)})
    for name, value in values.items():
        if name == "max_steps":
            fields[name] = Field(types.int64, MAX_STEPS)
            continue
        if shared := isinstance(value, SharedValue):
            value = value.get()
        kind = _kind(value, annotations.get(name, ""), getattr(type(env), name, None))
        if name in views and not value.flags.c_contiguous:
            kind = kind.copy(layout="A")
        fields[name] = Field(kind, word, shared)
        word += words_of(kind)
    return fields, word


def words_of(kind: Any) -> int:
    """Return how many words a field of this Numba type takes."""
    if isinstance(kind, types.Array):
        return SHAPE + kind.ndim * (1 if kind.layout == "C" else 2)
    return len(kind) if isinstance(kind, types.BaseTuple) else 1


class Saved(NamedTuple):
    """A row at one moment, with its arrays and the state of its generator."""

    words: np.ndarray
    arrays: dict[str, np.ndarray]
    generator: Any


class States:
    """The rows of several environments. `push` fills one from an instance, and `pull` does the opposite."""

    def __init__(self, fields: dict[str, Field], words: int, count: int) -> None:
        self._fields = fields
        self._arrays = {name: field for name, field in fields.items() if isinstance(field.kind, types.Array)}
        self._own_arrays = [name for name, field in self._arrays.items() if not field.shared]
        self.words = np.zeros((count, words), np.int64)
        self._floats = self.words.view(np.float64)
        self._held: list[dict[str, Any]] = [{} for _ in range(count)]
        """What each row has the address of."""
        self._pushed = self.words.copy()
        self._shared: dict[str, tuple[SharedValue, np.ndarray]] = {}
        self.shown: dict[str, Snapshot] = {}
        """The shared values as compiled code sees them. A change replaces the whole dict."""

    def push(self, n: int, env: Compilable) -> None:
        values: dict[str, Any] = {name: getattr(env, name, None) for name in self._fields}
        for name, (kind, _, shared) in self._fields.items():
            if shared and isinstance(value := values[name], SharedValue):
                values[name] = self._shared.setdefault(value.name, (value, value.get().copy()))[1]
            if not _fits(kind, values[name]):
                raise Uncompilable(
                    f"`self.{name}` is {values[name]!r:.40}, but compiled code holds it as {kind}. Declare it as "
                    "what it may hold, in every environment"
                )
        arrays = {name: _converted(field.kind, values[name]) for name, field in self._arrays.items()}
        if converted := [name for name, array in arrays.items() if array is not values[name]]:
            for name in _views_among({name: values[name] for name in arrays}).intersection(converted):
                raise Uncompilable(
                    f"`self.{name}` has become a view of another field. Make it one from the start"
                )
        self.clear(n)
        row, self._held[n]["np_random"] = self.words[n], env.np_random
        row[ELAPSED] = env._elapsed
        row[MAX_STEPS] = NO_LIMIT if env.max_steps is None else min(env.max_steps, NO_LIMIT)
        row[OUTCOME], row[GENERATOR:FIELDS] = RUNNING, bit_generator_words(env.np_random)
        for name, (kind, word, _) in self._fields.items():
            if name in arrays:
                self._hold(n, name, arrays[name])
            else:
                for at, (part, item) in enumerate(_parts(kind, values[name]), word):
                    (self._floats if part == types.float64 else self.words)[n, at] = item
        self._pushed[n] = row

    def pull(self, n: int, env: Compilable) -> None:
        """Set the fields that compiled code has changed. Another may be the class's, and must go on following it."""
        env._elapsed = int(self.words[n, ELAPSED])
        changed = (self.words[n] != self._pushed[n]).tolist()
        moved = {
            name
            for name, (kind, word, _) in self._fields.items()
            if any(changed[word : word + words_of(kind)])
        }
        for name, value in self.numbers(n).items():
            if name in moved:
                setattr(env, name, of_same_kind(value, getattr(env, name, None)))
        arrays = self.arrays(n)
        for family in families(arrays):
            if moved.intersection(family):
                vars(env).update(overlaps.copies({name: arrays[name] for name in family}))
            else:
                vars(env).update(
                    {name: self._held[n][name] for name in family if arrays[name].flags.writeable}
                )

    def save(self, n: int) -> Saved:
        """Return a row's state. An array too large to copy often is most likely a table, and is not copied."""
        arrays = overlaps.copies(self.arrays(n), LARGEST_SAVED) if self._own_arrays else {}
        for name in arrays:
            if arrays[name].nbytes > LARGEST_SAVED and self.words[n, self._fields[name].word + OWNER]:
                arrays[name] = arrays[name].copy()  # Compiled code will free it.
        return Saved(self.words[n].copy(), arrays, self.generator(n).bit_generator.state)

    def load(self, n: int, saved: Saved) -> None:
        """Put a saved state, with copies of its arrays, in a row that has had an instance pushed."""
        self.clear(n)
        self.words[n, :GENERATOR] = saved.words[:GENERATOR]
        for name, (kind, word, _) in self._fields.items():
            if name not in self._arrays:
                self.words[n, word : word + words_of(kind)] = saved.words[word : word + words_of(kind)]
        for name, array in overlaps.copies(saved.arrays).items():
            self._hold(n, name, array)
        self.generator(n).bit_generator.state = saved.generator

    def is_as(self, n: int, saved: Saved) -> bool:
        """Return whether a row has just the fields and the generator's state that were saved."""
        spans = [
            slice(word, word + words_of(kind))
            for name, (kind, word, _) in self._fields.items()
            if name not in self._arrays
        ]
        return (
            all(np.array_equal(self.words[n, span], saved.words[span]) for span in spans)
            and all(
                np.array_equal(x, saved.arrays[name], equal_nan=True) for name, x in self.arrays(n).items()
            )
            and str(self.generator(n).bit_generator.state) == str(saved.generator)
        )

    def generator(self, n: int) -> np.random.Generator:
        return self._held[n]["np_random"]

    def numbers(self, n: int) -> dict[str, Any]:
        """Return the fields that are numbers, or tuples of them."""
        return {
            name: tuple(self._number(n, at, part) for at, part in enumerate(kind, word))
            if isinstance(kind, types.BaseTuple)
            else self._number(n, word, kind)
            for name, (kind, word, _) in self._fields.items()
            if name not in self._arrays
        }

    def arrays(self, n: int) -> dict[str, np.ndarray]:
        """Return views of the fields that are arrays, which last until the row next runs."""
        views = {}
        for name in self._own_arrays:
            kind, word, _ = self._fields[name]
            held, words = self._held[n][name], self.words[n, word : word + words_of(kind)].tolist()
            if words != self._pushed[n, word : word + len(words)].tolist():
                _, address, *axes = words
                shape, strides = tuple(axes[: kind.ndim]), tuple(axes[kind.ndim :]) or None
                layout = {
                    "shape": shape,
                    "strides": strides,
                    "typestr": held.dtype.str,
                    "data": (address, False),
                }
                held = np.asarray(SimpleNamespace(__array_interface__=layout | {"version": 3}))
            views[name] = held
        return views

    def follow_shared_values(self) -> None:
        for name, (value, array) in self._shared.items():
            if name not in self.shown or self.shown[name].array is not value.get():
                array[...] = value.get()
                self.shown = self.shown | {name: Snapshot(value.get(), value.version)}

    def clear(self, n: int) -> None:
        """Free the arrays that compiled code has put in a row."""
        for _, word, _ in self._arrays.values():
            if owner := int(self.words[n, word + OWNER]):
                self.words[n, word + OWNER] = 0
                release(owner)

    def _hold(self, n: int, name: str, array: np.ndarray) -> None:
        kind, word, _ = self._fields[name]
        words = [0, array.ctypes.data, *array.shape, *array.strides][: words_of(kind)]
        self._held[n][name] = array
        self.words[n, word : word + len(words)] = self._pushed[n, word : word + len(words)] = words

    def _number(self, n: int, word: int, kind: Any) -> Any:
        number = (self._floats if kind == types.float64 else self.words)[n, word].item()
        return bool(number) if kind == types.boolean else number


def of_same_kind(value: Any, other: Any) -> Any:
    """Return a number, or a tuple of them, in the types of NumPy that the other has, where those can hold it."""
    if isinstance(value, tuple) and isinstance(other, tuple) and len(value) == len(other):
        return tuple(map(of_same_kind, value, other))
    if isinstance(other, np.generic):
        with np.errstate(all="ignore"):
            if (cast := np.asarray(value).astype(other.dtype)[()]) == value:
                return cast
    return value


def _views_among(arrays: Mapping[str, np.ndarray]) -> set[str]:
    """Return the names of the arrays that may see a write to another, or show one to another."""
    shared = (family for family in families(arrays) if len(family) > 1)
    return {name for family in shared if any(arrays[x].flags.writeable for x in family) for name in family}


def _converted(kind: Any, array: np.ndarray) -> np.ndarray:
    return np.asarray(array, as_dtype(kind.dtype), order="C" if kind.layout == "C" else None)


def _parts(kind: Any, value: Any) -> Iterable[tuple[Any, Any]]:
    return zip(kind, value, strict=True) if isinstance(kind, types.BaseTuple) else [(kind, value)]


def _holds(dtype: np.dtype, array: np.ndarray) -> bool:
    if dtype.kind == "f":
        return array.dtype.kind in "biuf"
    return array.dtype.kind in "biu" and np.can_cast(array.dtype, dtype)


def _fits(kind: Any, value: Any) -> bool:
    if isinstance(kind, types.Array):
        return (
            isinstance(value, np.ndarray)
            and value.ndim == kind.ndim
            and (value.flags.writeable or not kind.mutable)
            and _holds(as_dtype(kind.dtype), value)
        )
    if isinstance(kind, types.BaseTuple):
        return type(value) is tuple and len(value) == len(kind) and all(map(_fits, kind, value))
    return any(is_of_kind(value, python) for python, compiled in NUMBERS.items() if compiled == kind)
