"""Arrays that share memory, in Python and in compiled code."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numpy.lib.array_utils import byte_bounds

from sounder._envs.compiled.numba_internals import array_at, cgutils, empty_array
from sounder._envs.views import families

_INT64 = ir.IntType(64)


def copies(arrays: Mapping[str, np.ndarray], largest: float = np.inf) -> dict[str, np.ndarray]:
    """Return copies that are views of each other as the arrays are.

    What cannot change is not copied, and nor is anything of more than `largest` bytes.
    """
    copied = dict(arrays)
    for names in families(arrays):
        family = [arrays[name] for name in names]
        if not any(each.flags.writeable for each in family) or max(each.nbytes for each in family) > largest:
            continue
        if len(family) == 1:
            copied[names[0]] = family[0].copy()
            continue
        bounds = [end for each in family for end in byte_bounds(each)]
        memory = bytearray(ctypes.string_at(min(bounds), max(bounds) - min(bounds)))
        for name, each in zip(names, family, strict=True):
            copied[name] = np.ndarray(
                each.shape, each.dtype, memory, each.ctypes.data - min(bounds), each.strides
            )
            copied[name].flags.writeable = each.flags.writeable
    return copied


def written_back(new: Mapping[str, Any], old: Mapping[str, Any]) -> dict[str, Any]:
    """Return the new values, with arrays written into the old ones, which others may hold, if those are alike."""
    arrays = {name: value for name, value in new.items() if isinstance(value, np.ndarray)}
    before = {name: old[name] for name in arrays if isinstance(old.get(name), np.ndarray)}
    if before.keys() != arrays.keys() or _layout(arrays) != _layout(before):
        return dict(new)
    for name, array in before.items():
        if array.flags.writeable:
            array[...] = arrays[name]
    return {**new, **before}


def _layout(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    return {
        name: (
            each.dtype,
            each.shape,
            each.strides,
            family[0],
            each.ctypes.data - arrays[family[0]].ctypes.data,
        )
        for family in families(arrays)
        for name, each in ((name, arrays[name]) for name in family)
    }


def _bounds(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, Any]:
    array = context.make_array(kind)(context, builder, value)
    low = builder.ptrtoint(array.data, _INT64)
    high = builder.add(low, array.itemsize)
    for length, stride in zip(
        *(cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides)), strict=True
    ):
        reach = builder.mul(builder.sub(length, _INT64(1)), stride)
        backwards = builder.icmp_signed("<", reach, _INT64(0))
        low = builder.select(backwards, builder.add(low, reach), low)
        high = builder.select(backwards, high, builder.add(high, reach))
    return low, high


def overlap(context: Any, builder: Any, kind: Any, value: Any, other_kind: Any, other: Any) -> Any:
    """Emit whether two arrays reach into the same stretch of memory."""
    low, high = _bounds(context, builder, kind, value)
    start, end = _bounds(context, builder, other_kind, other)
    return builder.and_(builder.icmp_unsigned("<", low, end), builder.icmp_unsigned("<", start, high))


def is_contiguous(builder: Any, array: Any) -> Any:
    """Emit whether an array has no gaps, and is in C's order."""
    result, size = cgutils.true_bit, array.itemsize
    shape, strides = (cgutils.unpack_tuple(builder, each) for each in (array.shape, array.strides))
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        result = builder.and_(result, builder.icmp_signed("==", stride, size))
        size = builder.mul(size, length)
    return result


def ravelled(context: Any, builder: Any, given: Any, value: Any, kind: Any, copied: Any) -> Any:
    """Emit NumPy's `ravel`, which is a view where it can be, from the copy that Numba makes of any slice."""
    array = context.make_array(given)(context, builder, value)
    result = cgutils.alloca_once_value(builder, copied)
    with builder.if_then(is_contiguous(builder, array)):
        data, owner = (builder.ptrtoint(each, _INT64) for each in (array.data, array.meminfo))
        builder.store(array_at(context, builder, kind, data, [array.nitems], owner), result)
        context.nrt.incref(builder, given, value)
        context.nrt.decref(builder, kind, copied)
    return builder.load(result)


def apart(context: Any, builder: Any, kind: Any, value: Any, other_kind: Any, other: Any) -> Any:
    """Emit a new reference to an array, or to a copy of it if it overlaps the other."""
    result = cgutils.alloca_once_value(builder, value)
    with builder.if_else(overlap(context, builder, kind, value, other_kind, other)) as (shared, separate):
        with shared:
            builder.store(copy(context, builder, kind, value, kind), result)
        with separate:
            context.nrt.incref(builder, kind, value)
    return builder.load(result)


def copy(context: Any, builder: Any, given: Any, value: Any, kind: Any) -> Any:
    """Emit a copy of an array, with the dtype and layout of `kind`. It compiles far sooner than `astype`."""
    kind = types.Array(kind.dtype, kind.ndim, "F" if kind.layout == "F" else "C")
    source = context.make_array(given)(context, builder, value)
    shape = cgutils.unpack_tuple(builder, source.shape)
    result = empty_array(context, builder, kind, shape)
    with cgutils.loop_nest(builder, shape, _INT64) as indices:
        origin, place = (
            cgutils.get_item_pointer(context, builder, *each, indices)
            for each in ((given, source), (kind, result))
        )
        number = context.cast(
            builder, context.unpack_value(builder, given.dtype, origin), given.dtype, kind.dtype
        )
        context.pack_value(builder, kind.dtype, number, place)
    return result._getvalue()
