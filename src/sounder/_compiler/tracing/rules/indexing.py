"""Reading at places that depend on the data. Fixed places only move codes, and need no rule."""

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
    for_samples,
    is_number,
    numbers_of,
    samples_of,
)
from sounder._compiler.tracing.rules.table import rule
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value


def _look_up(book: Codebook, tables: Codes, which: np.ndarray, index: Codes) -> Codes:
    """`tables[which, index]`, for tables of `[table, option, column]`. An index that is out of range gives NaNs."""
    which, index = np.broadcast_arrays(which, index)
    (options, run), flat = tables.shape[1:], tables.reshape(len(tables), -1)
    places, kinds = book.distinct([flat])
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


def reached_by(x: Codes, axis: int, index: Codes) -> Codes:
    """Return a view of the part that an index along this axis can reach."""
    return x[tuple(slice(None if a == axis % x.ndim else n) for a, n in enumerate(index.shape))]


def axes_of_runs(x: Codes, axis: int, index: Codes) -> tuple[list[int], list[int]]:
    """Sort the other axes: those that part tables, and those that an index was expanded along, within one sample."""
    others = [a for a in range(x.ndim) if a != axis]
    apart = [a for a in others if np.diff(index, axis=a).any() or np.diff(samples_of(x), axis=a).any()]
    return apart, [a for a in others if a not in apart]


def gather(book: Codebook, x: Codes, axis: int, index: Codes) -> Codes:
    x, axis = reached_by(x, axis, index), axis % x.ndim
    apart, whole = axes_of_runs(x, axis, index)
    order, run = (*apart, axis, *whole), math.prod(x.shape[a] for a in whole)
    tables, index = x.transpose(order).reshape(-1, x.shape[axis], run), index.transpose(order)
    firsts = index.reshape(len(tables), -1, run)[..., 0]
    found = _look_up(book, tables, np.arange(len(tables))[:, None], firsts)
    return found.reshape(index.shape).transpose(np.argsort(order))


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
