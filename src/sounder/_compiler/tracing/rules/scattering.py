"""Writing at places that depend on the data."""

import math
from typing import Any

import numpy as np

from sounder._compiler.operations.elementwise import equal, for_each_step, maximum, where
from sounder._compiler.operations.lists import indices
from sounder._compiler.operations.movement import put
from sounder._compiler.tracing.codes import Codebook, Codes
from sounder._compiler.tracing.rules.indexing import axes_of_runs, reached_by
from sounder._compiler.tracing.rules.pointwise import add
from sounder._compiler.tracing.rules.table import RULES, rule
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._compiler.values import Value


def _written(book: Codebook, index: Codes, source: Any) -> Codes:
    """Return what is written for each element of the index."""
    if np.ndim(source):
        return source[tuple(map(slice, index.shape))]
    return np.full(index.shape, source if isinstance(source, np.ndarray) else book.of_numbers(source))


def _sums(book: Codebook, places: int, axis: int, index: Codes, source: Codes) -> Codes:
    """Return the sum of what arrives at each of so many places along the axis."""
    apart, whole = axes_of_runs(source, axis, index)
    order, length = (*apart, axis, *whole), index.shape[axis]
    run = math.prod(index.shape[a] for a in whole)

    def sums(source: Value, index: Value) -> Value:
        tables = index.width // length
        index = index + indices(0, (tables, places), (length, 0)) if tables > 1 else index
        return put(for_each_step(source) if index.per_step else source, index, run, tables * places * run)

    firsts = index.transpose(order).reshape(-1, length, run)[..., 0]
    found = book.apply(sums, source.transpose(order).reshape(-1, length * run), firsts)
    return found.reshape([places if a == axis else index.shape[a] for a in order]).transpose(
        np.argsort(order)
    )


@rule("scatter_add")
def _scatter_onto(book: Codebook, x: Codes, axis: int, index: Codes, source: Any) -> Codes:
    book.require_index(index, 0, x.shape[axis])
    result, axis = x.copy(), axis % x.ndim
    if index.size:
        target = reached_by(result, axis, index)
        sums = _sums(book, x.shape[axis], axis, index, _written(book, index, source))
        target[...] = add(book, target, sums) if target.any() else sums  # The code of zero is zero.
    return result


@rule("index_add")
def _add_at(book: Codebook, x: Codes, axis: int, index: Codes, source: Codes, alpha: float = 1) -> Codes:
    along = index.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    scaled = source if alpha == 1 else book.each(lambda x: x * alpha, source)
    return _scatter_onto(book, x, axis, np.broadcast_to(along, source.shape), scaled)


@rule("scatter")
def _scatter_over(
    book: Codebook, x: Codes, axis: int, index: Codes, source: Any, reduce: str | None = None
) -> Codes:
    """One slice of the index at a time, against every place."""
    if reduce == "add":
        return _scatter_onto(book, x, axis, index, source)
    if reduce:
        raise Unsupported(f"uses scatter with reduce={reduce!r}")
    book.require_index(index, 0, x.shape[axis])
    result, places = x.copy(), book.of_numbers(np.arange(x.shape[axis]))
    target = np.moveaxis(reached_by(result, axis, index), axis, -1)
    slices = (np.moveaxis(each, axis, 0)[..., None] for each in (index, _written(book, index, source)))
    for at, new in zip(*slices, strict=True):
        target[...] = book.each(where, book.each(equal, at, places), new, target)
    return result


@rule("scatter_reduce")
def _scatter_reducing(
    book: Codebook, x: Codes, axis: int, index: Codes, source: Codes, reduce: str, include_self: bool = True
) -> Codes:
    if reduce == "prod":
        raise Unsupported("uses scatter_reduce with reduce='prod'")
    book.require_index(index, 0, x.shape[axis])
    result, axis, source = x.copy(), axis % x.ndim, _written(book, index, source)
    target, places = reached_by(result, axis, index), x.shape[axis]
    counts = _sums(book, places, axis, index, _written(book, index, 1))
    if reduce in ("sum", "mean"):
        found = _sums(book, places, axis, index, source)
        found = add(book, target, found) if include_self else found
        if reduce == "mean":
            found = book.each(lambda total, n: total / maximum(n + int(include_self), 1), found, counts)
    else:  # Every place looks at all that is written.
        at, new = (np.moveaxis(each, axis, -1)[..., None, :] for each in (index, source))
        hits = book.each(equal, at, book.of_numbers(np.arange(places)[:, None]))
        rivals = book.each(where, hits, new, -math.inf if reduce == "amax" else math.inf)
        if include_self:
            rivals = np.concatenate([rivals, np.moveaxis(target, axis, -1)[..., None]], axis=-1)
        found = np.moveaxis(RULES[reduce](book, rivals, -1), -1, axis)
    target[...] = found if include_self else book.each(where, counts, found, target)
    return result
