"""Gradient clipping and an optimizer step, in two passes over the flat vector."""

import math

import numpy as np
from numba import float64

from sounder._kernels import records
from sounder._kernels.activations import ONE, ZERO
from sounder._kernels.jit import inner, kernel
from sounder._kernels.records import Descent

_BETA_1, _BETA_2, _DECAY = 0.9, 0.999, 0.99
_TINY = np.float32(1e-30)  # The moments of an unused weight would decay into denormals, which are slow.


@inner
def squared_norm(vector: np.ndarray) -> np.float32:
    square = ZERO
    for i in range(len(vector)):
        square += vector[i] * vector[i]
    return square


@inner
def steps_taken(optimizer: Descent) -> int:
    count = 0
    for own in optimizer.counts:
        count += own
    return count


@inner
def count_step(optimizer: Descent, square: np.float32) -> None:
    if math.isfinite(square):
        optimizer.totals[0] += 1
        optimizer.totals[1] += math.sqrt(square)
        optimizer.counts[optimizer.slot] += 1
    else:
        optimizer.totals[2] += 1


@inner
def step(
    optimizer: Descent, whole: np.ndarray, begin: int, end: int, square: np.float32, count: int, rate: float
) -> None:
    """Make step number `count` on a part of the weights. `square` is of the `whole` gradient's norm."""
    weights, gradient = optimizer.weights[begin:end], whole[begin:end]
    first, second = optimizer.first[begin:end], optimizer.second[begin:end]
    clip, epsilon = (
        np.float32(min(1.0, optimizer.max_norm / (math.sqrt(square) + 1e-6))),
        np.float32(optimizer.epsilon),
    )
    if optimizer.rule == records.ADAM:
        size = np.float32(rate / (1 - _BETA_1 ** float(count)))
        correction = np.float32(1 / (1 - _BETA_2 ** float(count)))
        for i in range(len(gradient)):
            g = clip * gradient[i]
            m = first[i] + np.float32(1 - _BETA_1) * (g - first[i])
            v = second[i] + np.float32(1 - _BETA_2) * (g * g - second[i])
            first[i], second[i] = ZERO if abs(m) < _TINY else m, ZERO if v < _TINY else v
            weights[i] -= size * m / (np.sqrt(v * correction) + epsilon)
    elif optimizer.rule == records.RMSPROP:
        for i in range(len(gradient)):
            g = clip * gradient[i]
            v = second[i] + (ONE - np.float32(_DECAY)) * (g * g - second[i])
            second[i] = ZERO if v < _TINY else v
            weights[i] -= np.float32(rate) * g / np.sqrt(v + epsilon)
    else:
        for i in range(len(gradient)):
            weights[i] -= np.float32(rate) * clip * gradient[i]


@kernel((records.DESCENT, records.VECTOR, float64))
def descend(optimizer: Descent, gradient: np.ndarray, rate: float) -> None:
    """Take one step, unless the gradient is not finite. RMSprop has epsilon inside the root, as in A3C."""
    square = squared_norm(gradient)
    count_step(optimizer, square)
    if math.isfinite(square):
        step(optimizer, gradient, np.int64(0), len(gradient), square, steps_taken(optimizer), rate)  # type: ignore[arg-type]
