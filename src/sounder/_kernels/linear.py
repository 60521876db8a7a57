"""Matrix products for small layers, where a BLAS spends longer on packing than on multiplying."""

import numpy as np

from sounder._kernels.jit import ZERO, inlined, inner
from sounder._kernels.simd import (
    LANES,
    WIDE,
    add_lanes,
    copy_lanes,
    dot_tile,
    stack_matrix,
    tile,
    transpose_8x8,
)
from sounder._kernels.views import matrix

_SLAB = 128
"""Rows of the right-hand matrix that are used at once, so that they stay in cache."""
_PANEL = 4096 // WIDE
_panel, _one = stack_matrix(_PANEL, WIDE), stack_matrix(1, 1)
_WORTH_PACKING = 32, 128
"""Rows and columns of a product. Rows that lie that far apart fall on few of the cache's sets, and evict each other."""
_four_wide, _one_wide = tile(4, WIDE), tile(1, WIDE)
_MEDIUM = 2 * LANES
_eight_medium = tile(8, _MEDIUM)
_eight_narrow, _four_narrow, _one_narrow = (tile(rows, LANES, masked=True) for rows in (8, 4, 1))
_ABREAST = 4 if LANES == 16 else 2
_four_by_several, _one_by_several = dot_tile(4, _ABREAST), dot_tile(1, _ABREAST)
_four_by_one, _one_by_one = dot_tile(4, 1), dot_tile(1, 1)


@inner
def clear(target: np.ndarray) -> None:
    flat = matrix(target, 0, 1, target.size)
    for j in range(target.size):
        flat[0, j] = ZERO


@inlined
def copy_floats(
    target: np.ndarray, target_at: int | np.int64, source: np.ndarray, source_at: int, count: int
) -> None:
    """From one flat offset to another."""
    for j in range(0, count, LANES):
        copy_lanes(target, target_at + j, source, source_at + j, count - j)


@inlined
def add_floats(target: np.ndarray, target_at: int, source: np.ndarray, source_at: int, count: int) -> None:
    for j in range(0, count, LANES):
        add_lanes(target, target_at + j, source, source_at + j, count - j)


@inner
def _product(
    c: np.ndarray, a: np.ndarray, b: np.ndarray, start: np.ndarray, a_row: int, a_depth: int
) -> None:
    rows, columns = c.shape
    wide, medium = columns - columns % WIDE, columns - columns % _MEDIUM
    eights, fours = rows - rows % 8, rows - rows % 4
    packs, panel = rows >= _WORTH_PACKING[0] and columns >= _WORTH_PACKING[1], _panel()
    deep = _PANEL if packs else _SLAB
    for j in range(0, wide, WIDE):
        for k in range(0, max(len(b), 1), deep):
            depth, left, so_far = min(deep, len(b) - k), matrix(a, k * a_depth, 0, 0), c if k else start
            for n in range(depth if packs else 0):
                copy_floats(panel, n * WIDE, b, (k + n) * columns + j, np.int64(WIDE))  # type: ignore[arg-type]
            right = matrix(panel, -j, depth, WIDE) if packs else matrix(b, k * columns, depth, columns)
            for i in range(0, fours, 4):
                _four_wide(c, left, right, so_far, i, j, a_row, a_depth)
            for i in range(fours, rows):
                _one_wide(c, left, right, so_far, i, j, a_row, a_depth)
    for j in range(wide, medium, _MEDIUM):
        for i in range(0, eights, 8):
            _eight_medium(c, a, b, start, i, j, a_row, a_depth)
    for j in range(medium, columns, LANES):
        for i in range(0, eights, 8):
            _eight_narrow(c, a, b, start, i, j, a_row, a_depth)
    for j in range(wide, columns, LANES):  # The rows that the tiles of eight left.
        if eights < fours:
            _four_narrow(c, a, b, start, eights, j, a_row, a_depth)
        for i in range(fours, rows):
            _one_narrow(c, a, b, start, i, j, a_row, a_depth)


@inner
def dots(c: np.ndarray, a: np.ndarray, b: np.ndarray, start: np.ndarray) -> None:
    """`c = start + a @ b.T`, with `start` as for `affine`. The lanes run along the rows of both."""
    rows, columns = c.shape
    fours, whole = rows - rows % 4, columns - columns % _ABREAST
    for j in range(0, whole, _ABREAST):
        for i in range(0, fours, 4):
            _four_by_several(c, a, b, start, i, j)
        for i in range(fours, rows):
            _one_by_several(c, a, b, start, i, j)
    for j in range(whole, columns):
        for i in range(0, fours, 4):
            _four_by_one(c, a, b, start, i, j)
        for i in range(fours, rows):
            _one_by_one(c, a, b, start, i, j)


@inner
def affine(c: np.ndarray, a: np.ndarray, b: np.ndarray, start: np.ndarray) -> None:
    """`c = start + a @ b`, where `start` is a row, a matrix such as `c` itself, or has no rows."""
    _product(c, a, b, start, len(b), np.int64(1))  # type: ignore[arg-type]


@inner
def add_rows(c: np.ndarray, a: np.ndarray, fresh: bool) -> None:
    """Set the one row of `c` to the sum of the rows of `a` if `fresh`, and otherwise add that to it."""
    columns, one = a.shape[1], _one()
    one[0, 0], start, wide = 1, matrix(c, 0, 0 if fresh else 1, columns), columns - columns % WIDE
    for j in range(0, wide, WIDE):
        _one_wide(c, one, a, start, 0, j, 0, 0)
    for j in range(wide, columns, LANES):
        _one_narrow(c, one, a, start, 0, j, 0, 0)


@inner
def outer(c: np.ndarray, a: np.ndarray, b: np.ndarray, fresh: bool) -> None:
    """`c = a.T @ b` if `fresh`, and otherwise `c += a.T @ b`."""
    if c.shape[1] == 1:  # A column lies in memory as its transpose does, and that fills the lanes.
        c, a, b = matrix(c, 0, 1, len(c)), b, a
    _product(c, a, b, matrix(c, 0, 0 if fresh else len(c), c.shape[1]), np.int64(1), a.shape[1])  # type: ignore[arg-type]


@inner
def transpose(target: np.ndarray, source: np.ndarray) -> None:
    rows, columns = source.shape
    if rows == 4:  # A stack of frames. With a constant stride, the loop vectorises.
        flat = matrix(target, 0, 1, target.size)
        for j in range(columns):
            for i in range(4):
                flat[0, 4 * j + i] = source[i, j]
        return
    block_rows, block_columns = rows - rows % 8, columns - columns % 8
    for i in range(0, block_rows, 8):
        for j in range(0, block_columns, 8):
            transpose_8x8(target, j * rows + i, source, i * columns + j)
    for j in range(columns):
        for i in range(block_rows if j < block_columns else 0, rows):
            target[j, i] = source[i, j]
