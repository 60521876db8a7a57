"""Operations that move columns, or give numbers, at every length as some arrays do at a few.

Whatever slicing, broadcasting, permuting and joining make is strided views side by side, perhaps under outer axes.
Every function here takes one array for each of the lengths, and raises `Irregular` if it finds no such pattern.
"""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from sounder._compiler.operations.elementwise import equal, where
from sounder._compiler.operations.lists import indices
from sounder._compiler.operations.movement import columns, join, take, transpose
from sounder._compiler.operations.reductions import spread
from sounder._compiler.operations.sources import constant
from sounder._compiler.sizes import terms_of
from sounder._compiler.tracing.codes import Codebook, Codes, parts_of
from sounder._compiler.tracing.lengths.polynomials import Irregular, Polynomials
from sounder._compiler.values import Value

Axis = tuple[Any, Any]
"""A count and a stride."""
_MOST_VIEWS, _MOST_OUTER_AXES = 16, 4
_LONGEST_STRIDE = 2**32
"""A longer step between two codes leads to another value."""


def moved(sources: Sequence[Value], arrays: Sequence[Codes], sizes: Polynomials) -> Value:
    """Return the columns that the codes name. A value's number in them is its place among the `sources`."""
    if _are_equal(arrays):
        return _fixed(sources, arrays[0])
    outer = [1] * len(arrays)
    for _ in range(_MOST_OUTER_AXES):
        with contextlib.suppress(Irregular):
            whole, count = _side_by_side(sources, arrays, outer, sizes), sizes.count(outer)
            return transpose(whole, whole.width // count, count)
        # With an outer axis turned inwards, what was interleaved comes to lie side by side.
        counts = [_outer_count(codes) for codes in arrays]
        arrays = [codes.reshape(count, -1).T.ravel() for codes, count in zip(arrays, counts, strict=True)]
        outer = [a * b for a, b in zip(outer, counts, strict=True)]
    raise Irregular


def numbers(arrays: Sequence[np.ndarray], sizes: Polynomials) -> Value:
    """Return these float32 numbers."""
    bits = [x.view(np.uint32) for x in arrays]
    if _are_equal(bits):
        return constant(arrays[0])
    tables = [np.unique(x) for x in bits]
    if _are_equal(tables) and len(tables[0]) == 1:
        return spread(constant(arrays[0][:1]), sizes.count(map(len, arrays)))
    if all((np.abs(x) < _LONGEST_STRIDE).all() and not (x % 1).any() for x in arrays):
        with contextlib.suppress(Irregular):
            offset, axes = _strided([x.astype(np.int64) for x in arrays], sizes)
            return indices(offset, *axes)
    with contextlib.suppress(Irregular):
        return _triangles(arrays, sizes)
    if not _are_equal(tables):
        raise Irregular
    return moved([constant(tables[0].view(np.float32))], [tables[0].searchsorted(x) for x in bits], sizes)


def _are_equal(arrays: Sequence[np.ndarray]) -> bool:
    return all(np.array_equal(x, arrays[0]) for x in arrays[1:])


def _fixed(sources: Sequence[Value], codes: Codes) -> Value:
    book, (places, wanted) = Codebook(1, {}), parts_of(codes)
    for place in np.unique(places).tolist():
        own = wanted[places == place]
        wanted[places == place] = book.codes(columns(sources[place], 0, int(own.max()) + 1))[own]
    return book.value(wanted)


def _triangles(arrays: Sequence[np.ndarray], sizes: Polynomials) -> Value:
    """A square with one number above its diagonal, one on it and one below it."""
    sides = [math.isqrt(len(x)) for x in arrays]
    if any(side < 2 or side * side != len(x) for side, x in zip(sides, arrays, strict=True)):
        raise Irregular
    on, above, below = kinds = arrays[0][[0, 1, sides[0]]]
    for side, x in zip(sides, arrays, strict=True):
        if not np.array_equal(x, kinds[np.sign(np.arange(side) - np.arange(side)[:, None])].ravel()):
            raise Irregular
    side = sizes.count(sides)
    past = indices(0, (side, -1), (side, 1))
    return where(equal(past, 0), float(on), where(past > 0, float(above), float(below)))


def _side_by_side(
    sources: Sequence[Value], arrays: Sequence[Codes], units: Sequence[int], sizes: Polynomials
) -> Value:
    """Each part has a multiple of so many columns as `units` says."""
    by_source = [_split_by_source(codes) for codes in arrays]
    if len(by_source[0]) > 1:
        return join(*(_in_units(sources, part, units, sizes) for part in _matched(by_source)))
    views = []
    for part in _matched([_split_into_views(*each) for each in zip(arrays, units, strict=True)]):
        places, wanted = zip(*map(parts_of, part), strict=True)
        if len({int(x[0]) for x in places}) > 1:
            raise Irregular
        views.append(_view(sources[places[0][0]], *_strided(wanted, sizes)))
    return join(*views)


def _in_units(
    sources: Sequence[Value], arrays: Sequence[Codes], units: Sequence[int], sizes: Polynomials
) -> Value:
    with contextlib.suppress(Irregular):
        return _side_by_side(sources, arrays, units, sizes)
    return moved(sources, arrays, sizes)


def _matched(parts: Sequence[list[Codes]]) -> list[tuple[Codes, ...]]:
    if len(set(map(len, parts))) > 1:
        raise Irregular
    return list(zip(*parts, strict=True))


def _split_by_source(codes: Codes) -> list[Codes]:
    """Cut wherever no value has columns on both sides."""
    places, count = parts_of(codes)[0], len(codes)
    last = np.zeros(places.max() + 1, np.int64)
    np.maximum.at(last, places, np.arange(count))
    return np.split(codes, np.flatnonzero(np.maximum.accumulate(last[places]) == np.arange(count))[:-1] + 1)


def _split_into_views(codes: Codes, unit: int) -> list[Codes]:
    parts: list[Codes] = []
    while len(codes):
        counts = [count for count, _ in _leading_axes(codes)]
        length = math.prod(counts)
        # Any two blocks of one shape pass for a view, although the second may be the start of another.
        if counts[:1] == [2] and 2 * unit <= length < len(codes):
            length //= 2
        length -= length % unit
        if not length or len(parts) == _MOST_VIEWS:
            raise Irregular
        parts.append(codes[:length])
        codes = codes[length:]
    return parts


def _leading_axes(codes: Codes) -> list[Axis]:
    """Return the axes of the strided view that they begin with, the outermost first."""
    axes: list[Axis] = []
    block = 1
    while 2 * block <= len(codes) and abs(stride := int(codes[block] - codes[0])) < _LONGEST_STRIDE:
        rows = codes[: len(codes) // block * block].reshape(-1, block)
        follows = (rows - rows[0] == stride * np.arange(len(rows))[:, None]).all(1)
        if (count := int(np.append(follows, False).argmin())) < 2:
            break
        axes.insert(0, (count, stride))
        block *= count
    return axes


def _outer_count(codes: Codes) -> int:
    """Return the most rows that they can be folded into, so that each column has a stride."""
    widths = np.arange(1, len(codes) // 2 + 1)
    for width in widths[len(codes) % widths == 0].tolist():
        steps = np.diff(codes.reshape(-1, width), axis=0)
        if (steps == steps[0]).all() and np.abs(steps[0]).max() < _LONGEST_STRIDE:
            return len(codes) // width
    raise Irregular


def _strided(arrays: Sequence[np.ndarray], sizes: Polynomials) -> tuple[Any, list[Axis]]:
    """Return the offset and the axes of the one view that each array is."""
    found = [_leading_axes(x) for x in arrays]
    for x, axes in zip(arrays, found, strict=True):
        if len(axes) != len(found[0]) or math.prod(count for count, _ in axes) != len(x):
            raise Irregular
    return sizes.fit(x[0] for x in arrays), [
        (sizes.count(count for count, _ in axis), sizes.fit(stride for _, stride in axis))
        for axis in zip(*found, strict=True)
    ]


def _view(source: Value, offset: Any, axes: Sequence[Axis]) -> Value:
    """Return the cheapest operations that give a strided view."""
    for k, ((count, stride), (inner, step)) in enumerate(itertools.pairwise(axes)):
        if stride == inner * step:
            return _view(source, offset, [*axes[:k], (count * inner, step), *axes[k + 2 :]])
    *outer, (count, stride) = axes or [(1, 1)]
    strides = [step for _, step in outer]
    if stride == 0:
        return spread(_view(source, offset, outer), count)
    if stride == 1 and not outer:
        return columns(source, offset, count)
    if stride != 1 and 1 in strides:
        k = strides.index(1)
        turned = _view(source, offset, [*axes[:k], *axes[k + 1 :], axes[k]])
        return transpose(turned, math.prod(count for count, _ in axes[k + 1 :]), axes[k][0])
    run = _common_divisor(count, offset, source.width, *strides) if stride == 1 else 1
    runs = indices(offset // run, *((count, step // run) for count, step in outer), (count // run, stride))
    return take(source, runs, run)


def _common_divisor(first: Any, *others: Any) -> Any:
    if all(each % first == 0 for each in others):
        return first
    return math.gcd(*(x for each in (first, *others) for _, x in terms_of(each)))
