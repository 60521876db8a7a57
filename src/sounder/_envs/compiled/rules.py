"""Playing on copies of a state, as search does. A copy is one row, which holds its arrays after its words."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, int64, types

from sounder._envs import dialects
from sounder._envs.compiled import codec
from sounder._envs.compiled.machine_code import MachineCode
from sounder._envs.compiled.numba_internals import as_dtype, bit_generator_words, release
from sounder._envs.compiled.refusal import Doubt, Uncompilable
from sounder._envs.compiled.state import DATA, FIELDS, GENERATOR, OWNER, SHAPE, States
from sounder._envs.compiled.wrapping import limit_of
from sounder._envs.views import Views, families
from sounder._kernels.jit import INDEX_ROWS, inlined, inner, kernel
from sounder._kernels.numba_internals import call_named
from sounder._kernels.views import bytes_at, integers_at

SOURCES = [*codec.SOURCES, Path(__file__)]
"""The files with code or constants that a kernel takes in by using this module, `codec` and `calls`."""

_WORD, _AXES, _ITEM, _PLACE, _ROOM = range(5)
"""A row of `Rules.arrays` has a field's word, its axes, an item's bytes, and the word and the bytes of its room.

The first row is for no field. Its `_WORD` counts the words that come before the rooms.
"""


@extending.intrinsic
def _release(typing: Any, owner: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        call_named(builder, "NRT_MemInfo_release", ir.VoidType(), pointer)

    return types.void(int64), generate


@inlined
def _bytes_in(arrays: np.ndarray, k: int, words: np.ndarray) -> int:
    size = arrays[k, _ITEM]
    for axis in range(arrays[k, _AXES]):
        size *= words[arrays[k, _WORD] + SHAPE + axis]
    return size


@inner
def copy_state(arrays: np.ndarray, source: int, target: int) -> None:
    """Copy the state at one address into a row from `Rules.blank` at another. That keeps its own generator."""
    given, own = integers_at(source, 0), integers_at(target, 0)
    for k in range(1, len(arrays)):
        word = arrays[k, _WORD]
        data, size = given[word + DATA], _bytes_in(arrays, k, given)
        if size > arrays[k, _ROOM]:
            raise Doubt("an array in a field has grown, so its state cannot be copied")
        for other in range(1, k):
            start = given[arrays[other, _WORD] + DATA]
            if data < start + _bytes_in(arrays, other, given) and start < data + size:
                raise Doubt("a field has become a view of another, so its state cannot be copied")
        if own[word + OWNER]:
            _release(own[word + OWNER])
            own[word + OWNER] = 0
        numbers, room = bytes_at(data, size), bytes_at(target + 8 * arrays[k, _PLACE], size)
        for n in range(size):
            room[n] = numbers[n]
    for word in range(GENERATOR):
        own[word] = given[word]
    for word in range(FIELDS, arrays[0, _WORD]):
        own[word] = given[word]
    for k in range(1, len(arrays)):
        own[arrays[k, _WORD] + OWNER], own[arrays[k, _WORD] + DATA] = 0, target + 8 * arrays[k, _PLACE]


@kernel((INDEX_ROWS, int64, int64), calls=SOURCES)
def _copy_state(arrays: np.ndarray, source: int, target: int) -> None:
    copy_state(arrays, source, target)


class Rules:
    """The machine code of `env`, which has been reset, and the layout of its copies. `limit` is a wrapper's.

    It raises `Uncompilable` if a state cannot be copied.
    """

    def __init__(self, code: MachineCode, env: Any, limit: int) -> None:
        self._code, self.entry, self.form, self.limit = code, code.address, code.form, limit
        self.can_redraw: bool = env._can_redraw()
        self._states = States(code.fields, code.words, 1)
        values = {
            name: getattr(env, name)
            for name, field in code.fields.items()
            if isinstance(field.kind, types.Array) and not field.shared
        }
        for family in families(values):
            if len(family) > 1 and any(values[name].flags.writeable for name in family):
                raise Uncompilable(f"`self.{family[0]}` and `self.{family[1]}` share their memory")
        rows, self.words = [(code.words, 0, 0, 0, 0)], code.words
        for name, value in values.items():
            kind, word, _ = code.fields[name]
            if kind.mutable:
                item = as_dtype(kind.dtype).itemsize
                rows.append((word, kind.ndim, item, self.words, item * value.size))
                self.words += -(-item * value.size // 8)
        self.arrays = np.array(rows, np.int64)
        """What `copy_state` needs to know."""

    def blank(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `[count, word]`: room for copies, whose chance comes from `rng`. That must outlive them."""
        rows = np.zeros((count, self.words), np.int64)
        rows[:, GENERATOR:FIELDS] = bit_generator_words(rng)
        return rows

    def pack(self, env: Any, row: np.ndarray) -> None:
        """Put an instance's fields, as they stand, into a blank row. It shares their read-only arrays."""
        bare = dialects.layers(env)[-1]
        members, other = vars(bare), object.__new__(type(bare))  # In this order, as `vars` ends its custody.
        vars(other).update(members, _np_random=_UNUSED)
        other._read_spaces()
        self._code.require_alike(other)
        self._states.push(0, other)
        self._states.follow_shared_values()
        try:
            _copy_state(self.arrays, self._states.words.ctypes.data, row.ctypes.data)
        except Doubt as doubt:
            raise Uncompilable(str(doubt)) from None

    def free(self, rows: np.ndarray) -> None:
        """Free the arrays that compiled code has put into these rows."""
        owners = self.arrays[1:, _WORD] + OWNER
        for owner in rows[..., owners].ravel().tolist():
            if owner:
                release(owner)
        rows[..., owners] = 0

    def explain(self, error: Exception) -> Uncompilable:
        """Return where the exception that compiled code has just raised came from, and why."""
        return self._code.explain(error)

    def have_changed(self) -> bool:
        """Return whether something has changed that the machine code holds as a constant."""
        return self._code.watched.changed() is not None


_UNUSED = np.random.default_rng(0)
"""A row needs a generator, which `copy_state` leaves behind."""


def rules_of(env: Any) -> Rules:
    """Return the rules of an instance, which may be wrapped and is left unchanged, or raise `Uncompilable`."""
    bare = dialects.layers(env)[-1]
    tables = {id(x): x for x in vars(bare).values() if isinstance(x, np.ndarray) and not x.flags.writeable}
    started = copy.deepcopy(bare, tables | Views(vars(bare).values()).memo())
    limit = limit_of(env)
    started._step_unchecked(None)
    return Rules(MachineCode(started), started, limit)
