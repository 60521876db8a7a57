"""Numba types whose value is one address, and what compiled code sees at an address."""

import functools
import operator
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types

from sounder._compiled_observations import ROWS, is_list, place_of
from sounder._envs.compiled.numba_internals import array_at

_T = TypeVar("_T", bound=type)
_WORDS = ir.IntType(64).as_pointer()


class Address(types.Type):
    """A subclass must also be `addressed`."""


def addressed(kind: _T) -> _T:
    extending.register_model(kind)(functools.partial(extending.models.PrimitiveModel, be_type=_WORDS))
    return kind


@addressed
class _RecordType(Address):
    """A NumPy record of arrays. Numba's own does not check what is assigned to one."""

    def __init__(self, dtype: np.dtype) -> None:
        self.parts: Any = dtype.fields
        super().__init__(f"out{dtype}")


@addressed
class _ListType(Address):
    """A list in an observation. Its first word is its count."""

    def __init__(self, dtype: np.dtype) -> None:
        self.rows, self.offset = place_of(dtype, (ROWS,))
        super().__init__(f"list{dtype}")


@addressed
class _RowsType(Address):
    """A list whose items are records, after `rows`. Each part is as long as its count."""

    def __init__(self, owner: _ListType) -> None:
        fields: Any = owner.rows.fields
        self.parts = {key: (part, owner.offset + at) for key, (part, at) in fields.items()}
        super().__init__(f"rows of {owner.name}")


def _emit_view(context: Any, builder: Any, dtype: np.dtype, address: Any, count: Any = None) -> Any:
    """An array has only its first `count` rows, if that is given."""
    if dtype.names:
        return builder.inttoptr(address, _WORDS)
    shape = [address.type(length) for length in dtype.shape]
    return array_at(
        context, builder, _kind_of(dtype), address, shape if count is None else [count, *shape[1:]]
    )


def _emit_offset(builder: Any, words: Any, offset: int) -> Any:
    start = builder.ptrtoint(words, _WORDS.pointee)
    return builder.add(start, start.type(offset))


def _kind_of(dtype: np.dtype) -> Any:
    if dtype.names:
        return _ListType(dtype) if is_list(dtype) else _RecordType(dtype)
    return types.Array(numba.from_dtype(dtype.base), dtype.ndim, "C")


def viewer(seen: np.dtype | Address) -> Any:
    """Return a compiled function from an address to what is there: an array or record of a dtype, or an object."""
    kind = _kind_of(seen) if isinstance(seen, np.dtype) else seen

    @extending.intrinsic
    def view(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            if not isinstance(seen, np.dtype) or seen.names:
                return builder.inttoptr(arguments[0], _WORDS)
            return _emit_view(context, builder, seen, arguments[0])

        return kind(types.int64), generate

    return view


@extending.intrinsic(prefer_literal=True)
def _part(typing: Any, record: Any, key: Any) -> Any:
    dtype, offset = record.parts[key.literal_value]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count = builder.load(arguments[0]) if isinstance(record, _RowsType) else None
        return _emit_view(context, builder, dtype, _emit_offset(builder, arguments[0], offset), count)

    return _kind_of(dtype)(record, key), generate


def _has(record: Any, key: Any) -> bool:
    return isinstance(record, _RecordType | _RowsType) and getattr(key, "literal_value", None) in record.parts


@extending.overload(operator.getitem, prefer_literal=True, strict=False)
def _get_part(record: Any, key: Any) -> Any:
    return (lambda record, key: _part(record, key)) if _has(record, key) else None


@extending.overload(operator.setitem, prefer_literal=True, strict=False)
def _set_part(record: Any, key: Any, value: Any) -> Any:
    def fill(record: Any, key: Any, value: Any) -> None:
        _part(record, key)[:] = value

    return fill if _has(record, key) else None


@extending.intrinsic
def _counted(typing: Any, owner: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, length = arguments
        builder.store(length, words)
        if owner.rows.names:
            return words
        return _emit_view(context, builder, owner.rows, _emit_offset(builder, words, owner.offset), length)

    return (_RowsType(owner) if owner.rows.names else _kind_of(owner.rows))(owner, types.int64), generate


@extending.overload_method(_ListType, "rows", strict=False)
def _rows(owner: Any, count: Any) -> Any:
    capacity = (owner.rows[0] if owner.rows.names else owner.rows).shape[0]

    def rows(owner: Any, count: int) -> Any:
        if not 0 <= count <= capacity:
            raise ValueError("a list has more items than max_items")
        return _counted(owner, count)

    return rows if isinstance(count, types.Integer) else None
