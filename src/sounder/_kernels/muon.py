"""Muon (Jordan et al. 2024): a matrix steps along its momentum, with every singular value of that brought near 1."""

import math

import numpy as np
from numba import float64, int64

from sounder._kernels.jit import VECTOR, ZERO, kernel
from sounder._kernels.linear import affine, dots, outer
from sounder._kernels.views import caller, matrix

MOMENTUM, ITERATIONS = 0.95, 4
POLYNOMIAL = 3.4445, -4.775, 2.0315
"""Each Newton-Schulz iteration takes a singular value `s` to `a s + b s³ + c s⁵`."""
SIZE = 0.2
"""The root mean square of a step at a rate of 1. It is about that of Adam's, so that one rate serves both."""
LEAST_NORM = 1e-12
TINY = np.float32(1e-30)
"""A smaller moment becomes 0. Those of an unused weight would decay into denormals, which are slow."""
_SIGNATURE = (*[VECTOR] * 4, int64, *[float64] * 3)


def scratch_size(rows: int, columns: int) -> int:
    return 2 * (rows * columns + min(rows, columns) ** 2)


@kernel(_SIGNATURE, ahead=False)
def muon(
    weights: np.ndarray,
    gradient: np.ndarray,
    momentum: np.ndarray,
    scratch: np.ndarray,
    rows: int,
    rate: float,
    scale: float,
    kept: float,
) -> int:
    """Step a flat matrix of so many `rows` on `scale * gradient`, from the share `kept` of its weights."""
    size = len(weights)
    columns = size // rows
    side = min(rows, columns)
    x, spare = matrix(scratch, 0, rows, columns), matrix(scratch, size, rows, columns)
    gram, factor = matrix(scratch, 2 * size, side, side), matrix(scratch, 2 * size + side * side, side, side)
    fade, clip, square = np.float32(1 - MOMENTUM), np.float32(scale), ZERO
    for i in range(size):
        g = clip * gradient[i]
        m = momentum[i] + fade * (g - momentum[i])
        momentum[i], scratch[i] = ZERO if abs(m) < TINY else m, m + fade * (g - m)  # Nesterov's look ahead.
        square += scratch[i] * scratch[i]
    shrink = np.float32(1 / (math.sqrt(square) + LEAST_NORM))
    for i in range(size):
        scratch[i] *= shrink

    a, b, c = np.float32(POLYNOMIAL[0]), np.float32(POLYNOMIAL[1]), np.float32(POLYNOMIAL[2])
    nothing = matrix(scratch, 0, 0, 0)
    for _ in range(ITERATIONS):
        if rows >= columns:
            outer(gram, x, x, True)
        else:
            dots(gram, x, x, nothing)
        affine(factor, gram, gram, nothing)
        for i in range(side):
            for j in range(side):
                factor[i, j] = b * gram[i, j] + c * factor[i, j]
            factor[i, i] += a
        if rows >= columns:
            affine(spare, x, factor, nothing)
        else:
            affine(spare, factor, x, nothing)
        x, spare = spare, x

    direction, length = matrix(x, 0, 1, size), np.float32(rate * SIZE * math.sqrt(max(rows, columns)))
    for i in range(size):
        weights[i] = np.float32(kept) * weights[i] - length * direction[0, i]
    return 0


call_muon = caller(int64(*_SIGNATURE))
"""Another kernel calls `muon` at its address, so that a run which has no use for it does not compile it."""
