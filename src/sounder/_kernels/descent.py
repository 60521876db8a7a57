"""Gradient clipping and an optimizer step, in two passes over ranges of the flat vector."""

import math
from typing import NamedTuple

import numpy as np
from numba import float64, int64

from sounder._kernels.jit import DOUBLES, INDEX_ROWS, INDICES, VECTOR, ZERO, inner, kernel, record_type

RULES = ("adam", "rmsprop", "sgd")
ADAM, RMSPROP, SGD = range(len(RULES))
BETA_1, BETA_2, RMSPROP_DECAY = 0.9, 0.999, 0.99
NORM_EPSILON = 1e-6
_TINY = np.float32(1e-30)  # The moments of an unused weight would decay into denormals, which are slow.
_NONE = np.zeros(0, np.float32)


class Descent(NamedTuple):
    """An optimizer. Each writer counts its steps in its own `slot` of `counts`, so that none is lost.

    `totals` collects this writer's steps taken, their gradient norms, and the steps refused as non-finite.
    A `target`, unless it is empty, follows each step by the share `tau`. Delayed weights take one step in `delay`.
    """

    rule: int
    epsilon: float
    max_norm: float
    weight_decay: float
    weights: np.ndarray
    first: np.ndarray
    second: np.ndarray
    counts: np.ndarray
    slot: int
    totals: np.ndarray
    target: np.ndarray = _NONE
    tau: float = 0.0
    delay: int = 1


DESCENT = record_type(
    Descent, int64, *[float64] * 3, *[VECTOR] * 3, INDICES, int64, DOUBLES, VECTOR, float64, int64
)
NO_DESCENT = Descent(SGD, 0.0, 0.0, 0.0, _NONE, _NONE, _NONE, np.zeros(0, np.int64), 0, np.zeros(0))
"""For a kernel that may take steps, when it is to take none."""


@inner
def squared_norm(whole: np.ndarray, begin: int, end: int) -> float:
    square, vector = ZERO, whole[begin:end]
    for i in range(len(vector)):
        square += vector[i] * vector[i]
    return float(square)


@inner
def count_step(optimizer: Descent, square: float) -> None:
    if square < math.inf:
        optimizer.totals[0] += 1
        optimizer.totals[1] += math.sqrt(square)
        optimizer.counts[optimizer.slot] += 1
    else:
        optimizer.totals[2] += 1


@inner
def step(
    optimizer: Descent, whole: np.ndarray, begin: int, end: int, square: float, count: int, rate: float
) -> None:
    """Make step number `count` on a range of the weights. `square` is of the norm of all that is stepped."""
    weights, gradient = optimizer.weights[begin:end], whole[begin:end]
    first, second = optimizer.first[begin:end], optimizer.second[begin:end]
    clip = np.float32(min(1.0, optimizer.max_norm / (math.sqrt(square) + NORM_EPSILON)))
    epsilon, kept = np.float32(optimizer.epsilon), np.float32(1 - rate * optimizer.weight_decay)
    if optimizer.rule == ADAM:
        size = np.float32(rate / (1 - BETA_1 ** float(count)))
        correction = np.float32(1 / (1 - BETA_2 ** float(count)))
        for i in range(len(gradient)):
            g = clip * gradient[i]
            m = first[i] + np.float32(1 - BETA_1) * (g - first[i])
            v = second[i] + np.float32(1 - BETA_2) * (g * g - second[i])
            first[i], second[i] = ZERO if abs(m) < _TINY else m, ZERO if v < _TINY else v
            weights[i] = kept * weights[i] - size * m / (np.sqrt(v * correction) + epsilon)
    elif optimizer.rule == RMSPROP:
        for i in range(len(gradient)):
            g = clip * gradient[i]
            v = second[i] + np.float32(1 - RMSPROP_DECAY) * (g * g - second[i])
            second[i] = ZERO if v < _TINY else v
            weights[i] = kept * weights[i] - np.float32(rate) * g / np.sqrt(v + epsilon)
    else:
        for i in range(len(gradient)):
            weights[i] = kept * weights[i] - np.float32(rate) * clip * gradient[i]
    target, tau = optimizer.target[begin:end], np.float32(optimizer.tau)
    for i in range(len(target)):
        target[i] += tau * (weights[i] - target[i])


@kernel((DESCENT, VECTOR, INDEX_ROWS, float64))
def descend(optimizer: Descent, gradient: np.ndarray, ranges: np.ndarray, rate: float) -> None:
    """Take one step, unless the gradient is not finite. RMSprop has epsilon inside the root, as in A3C.

    `ranges` has rows of a beginning, an end, and the period with which those weights are stepped.
    """
    square, taken = 0.0, 0
    for slot in range(len(optimizer.counts)):
        taken += optimizer.counts[slot]
    for k in range(len(ranges)):
        if taken % ranges[k, 2] == 0:
            square += squared_norm(gradient, ranges[k, 0], ranges[k, 1])
    count_step(optimizer, square)
    for k in range(len(ranges)):
        if square < math.inf and taken % ranges[k, 2] == 0:
            step(optimizer, gradient, ranges[k, 0], ranges[k, 1], square, taken // ranges[k, 2] + 1, rate)
