"""Matrix products that skip the zeros of `a`. After a convolution's ReLU, those are often nine values in ten."""

import numpy as np

from sounder._kernels.jit import ZERO, inner
from sounder._kernels.linear import clear
from sounder._kernels.simd import LANES, SPAN, WIDE, lowest_bit, nonzero_bits, tile
from sounder._kernels.views import matrix

_LONG = 4 * WIDE
_long, _wide = tile(1, _LONG, sparse=True), tile(1, WIDE, sparse=True)
_narrow = tile(1, LANES, masked=True, sparse=True)


@inner
def sparse_affine(c: np.ndarray, a: np.ndarray, b: np.ndarray, start: np.ndarray) -> None:
    """`c = start + a @ b`, as `linear.affine`."""
    depth, columns = b.shape
    long, wide = columns - columns % _LONG, columns - columns % WIDE
    for k in range(0, max(depth, 1), SPAN):
        left, slab = matrix(a, k, 0, 0), matrix(b, k * columns, min(SPAN, depth - k), columns)
        so_far = c if k else start
        for i in range(len(c)):
            for j in range(0, long, _LONG):
                _long(c, left, slab, so_far, i, j, depth, 1)
            for j in range(long, wide, WIDE):
                _wide(c, left, slab, so_far, i, j, depth, 1)
            for j in range(wide, columns, LANES):
                _narrow(c, left, slab, so_far, i, j, depth, 1)


@inner
def product_where(c: np.ndarray, a: np.ndarray, b: np.ndarray, wanted: np.ndarray) -> None:
    """`c = a @ b.T` where `wanted` is not zero, and zero elsewhere."""
    rows, columns = c.shape
    clear(c)
    for first in range(0, columns, SPAN):
        for i in range(rows):
            bits = nonzero_bits(wanted, i * columns + first, min(SPAN, columns - first))
            while bits:
                j, total = first + lowest_bit(bits), ZERO
                for k in range(a.shape[1]):
                    total += a[i, k] * b[j, k]
                c[i, j] = total
                bits &= bits - 1
