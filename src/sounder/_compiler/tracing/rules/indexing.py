"""Reading and writing at places that depend on the data. Fixed places only move codes, and need no rule."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sounder._compiler.operations.elementwise import detach, equal, where
from sounder._compiler.operations.movement import take
from sounder._compiler.tracing.codes import (
    Codebook,
    Codes,
    common_sample,
    distinct,
    for_samples,
    is_number,
    numbers_of,
    samples_of,
)
from sounder._compiler.tracing.rules.pointwise import add
from sounder._compiler.tracing.rules.table import rule
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value


def _look_up(book: Codebook, tables: Codes, which: np.ndarray, index: Codes) -> Codes:
    """`tables[which, index]`, for tables of `[table, option, column]`. An index that is out of range gives NaNs."""
    which, index = np.broadcast_arrays(which, index)
    (options, run), flat = tables.shape[1:], tables.reshape(len(tables), -1)
    places, kinds = distinct([flat])
    source = book.value(flat[places])

    def pick(index: Value, first: Value) -> Value:
        return take(
            source,
            index if len(places) == 1 else where((index > -1) * (index < options), index + first, -1),
            run,
        )

    # A table's offset is about the same sample as the table, so that an index from another is noticed.
    first = for_samples(book.of_numbers(kinds * options), common_sample(flat))[which]
    return book.apply(pick, index.reshape(-1, 1), first.reshape(-1, 1)).reshape(*index.shape, run)


@rule("embedding")
def _embed(
    book: Codebook, weight: Codes, index: Codes, padding: int = -1, by_frequency: bool = False, *_: Any
) -> Codes:
    if by_frequency:
        raise Unsupported("uses an embedding with scale_grad_by_freq")
    book.require_index(index, 0, len(weight))
    if is_number(index).all():
        found = weight[numbers_of(index).astype(int)]
    else:
        found = _look_up(book, weight[None], np.array(0), index)
    if padding < 0:
        return found
    return book.each(lambda x, index: where(equal(index, padding), detach(x), x), found, index[..., None])


@rule("index_select")
def _select(book: Codebook, x: Codes, axis: int, index: Codes) -> Codes:
    book.require_index(index, 0, x.shape[axis])
    return _index(book, x, [*[None] * (axis % x.ndim), index.reshape(-1)])


@rule("gather")
def checked_gather(book: Codebook, x: Codes, axis: int, index: Codes, sparse_grad: bool = False) -> Codes:
    book.require_index(index, 0, x.shape[axis])
    return gather(book, x, axis, index)


def gather(book: Codebook, x: Codes, axis: int, index: Codes) -> Codes:
    x = x[tuple(slice(None if a == axis % x.ndim else n) for a, n in enumerate(index.shape))]
    x, index = np.moveaxis(x, axis, -1), np.moveaxis(index, axis, -1)
    which = np.arange(x.size // x.shape[-1]).reshape(*x.shape[:-1], 1)
    return np.moveaxis(_look_up(book, x.reshape(-1, x.shape[-1], 1), which, index)[..., 0], -1, axis)


@rule("index")
def _index(book: Codebook, x: Codes, indices: Sequence[Codes | None]) -> Codes:
    """Axes that the data indexes make the options, and all others that samples differ along make the tables."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    fixed = [axis for axis, index in given.items() if is_number(index).all()]
    varying, rest = [a for a in given if a not in fixed], [a for a in range(x.ndim) if a not in given]
    shape, combined = np.broadcast_shapes(*(index.shape for index in given.values())), book.of_numbers(0)
    for axis in varying:
        book.require_index(given[axis], -x.shape[axis], x.shape[axis])
        combined = book.each(
            lambda total, i, n=x.shape[axis]: total * n + i + n * (i < 0), combined, given[axis]
        )
    apart = [axis for axis in rest if np.ptp(samples_of(x), axis=axis).any()]
    whole = [axis for axis in rest if axis not in apart]
    sizes = [math.prod(x.shape[a] for a in axes) for axes in ([*fixed, *apart], varying, whole)]
    tables = x.transpose(*fixed, *apart, *varying, *whole).reshape(sizes)
    which = np.arange(len(tables)).reshape([x.shape[a] for a in (*fixed, *apart)])
    which = which[tuple(np.broadcast_to(numbers_of(given[axis]).astype(int), shape) for axis in fixed)]
    found = _look_up(book, tables, which, np.broadcast_to(combined, shape).reshape(*shape, *[1] * len(apart)))
    found = found.reshape(*shape, *(x.shape[a] for a in (*apart, *whole)))
    found = found.transpose(*range(len(shape)), *(len(shape) + np.argsort([*apart, *whole])))
    # Neighbours' axes stay where they were.
    first = min(given) if max(given) - min(given) < len(given) else 0
    return np.moveaxis(found, range(len(shape)), range(first, first + len(shape)))


def _scatter(book: Codebook, x: Codes, axis: int, index: Codes, source: Any, adds: bool) -> Codes:
    """One slice of the index at a time, against every place."""
    book.require_index(index, 0, x.shape[axis])
    result = x.copy()
    reached = tuple(slice(None if a == axis % x.ndim else n) for a, n in enumerate(index.shape))
    target, places = np.moveaxis(result[reached], axis, -1), book.of_numbers(np.arange(x.shape[axis]))
    source = (
        source[tuple(map(slice, index.shape))]
        if np.ndim(source)
        else np.full(index.shape, book.of_numbers(source))
    )
    for at, new in zip(*(np.moveaxis(each, axis, 0)[..., None] for each in (index, source)), strict=True):
        hit = book.each(equal, at, places)
        target[...] = (
            add(book, target, book.each(where, hit, new, 0)) if adds else book.each(where, hit, new, target)
        )
    return result


@rule("scatter")
def _scatter_over(
    book: Codebook, x: Codes, axis: int, index: Codes, source: Any, reduce: str | None = None
) -> Codes:
    if reduce not in (None, "add"):
        raise Unsupported(f"uses scatter with reduce={reduce!r}")
    return _scatter(book, x, axis, index, source, adds=bool(reduce))


@rule("scatter_add")
def _scatter_onto(book: Codebook, x: Codes, axis: int, index: Codes, source: Codes) -> Codes:
    return _scatter(book, x, axis, index, source, adds=True)


@rule("index_add")
def _add_at(book: Codebook, x: Codes, axis: int, index: Codes, source: Codes, alpha: float = 1) -> Codes:
    along = index.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    scaled = source if alpha == 1 else book.each(lambda x: x * alpha, source)
    return _scatter(book, x, axis, np.broadcast_to(along, source.shape), scaled, adds=True)
