"""Activation functions in a form that vectorises, which the C library's do not."""

import numpy as np

from sounder._kernels.jit import inner

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)
"""A Python literal would make Numba compute in float64."""

# tanh(x) as x·p(x²)/q(x²): a minimax fit on [0, 8], within 1e-6 everywhere after rounding.
_NUMERATOR = tuple(map(np.float32, (1, 0.134437402, 0.00357069483, 2.18796479e-05, 1.52091015e-08)))
_DENOMINATOR = tuple(map(np.float32, (1, 0.46777068, 0.0261610144, 0.000340980933, 8.51384683e-07)))
_LIMIT = np.float32(8)


@inner
def tanh(x: np.float32) -> np.float32:
    x = _LIMIT if x > _LIMIT else x
    x = -_LIMIT if x < -_LIMIT else x
    square, p, q = x * x, _NUMERATOR, _DENOMINATOR
    above = p[0] + square * (p[1] + square * (p[2] + square * (p[3] + square * p[4])))
    below = q[0] + square * (q[1] + square * (q[2] + square * (q[3] + square * q[4])))
    return x * above / below


@inner
def sigmoid(x: np.float32) -> np.float32:
    return HALF + HALF * tanh(HALF * x)
