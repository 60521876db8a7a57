"""Numba types whose value is one address, and what compiled code sees at an address."""

import functools
import operator
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types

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


def _emit_view(context: Any, builder: Any, dtype: np.dtype, address: Any) -> Any:
    shape = [address.type(length) for length in dtype.shape]
    return array_at(context, builder, _kind_of(dtype), address, shape)


def _kind_of(dtype: np.dtype) -> Any:
    return _RecordType(dtype) if dtype.names else types.Array(numba.from_dtype(dtype.base), dtype.ndim, "C")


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
        start = builder.ptrtoint(arguments[0], _WORDS.pointee)
        return _emit_view(context, builder, dtype, builder.add(start, start.type(offset)))

    return _kind_of(dtype)(record, key), generate


def _has(record: Any, key: Any) -> bool:
    return isinstance(record, _RecordType) and getattr(key, "literal_value", None) in record.parts


@extending.overload(operator.getitem, prefer_literal=True, strict=False)
def _get_part(record: Any, key: Any) -> Any:
    return (lambda record, key: _part(record, key)) if _has(record, key) else None


@extending.overload(operator.setitem, prefer_literal=True, strict=False)
def _set_part(record: Any, key: Any, value: Any) -> Any:
    def fill(record: Any, key: Any, value: Any) -> None:
        _part(record, key)[:] = value

    return fill if _has(record, key) else None
