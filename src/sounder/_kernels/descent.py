"""Gradient clipping and an optimizer step, in two passes over the flat vector."""

import math

import numpy as np
from numba import float64

from sounder._kernels import records
from sounder._kernels.activations import ONE, ZERO
from sounder._kernels.jit import kernel
from sounder._kernels.records import Descent

_BETA_1, _BETA_2, _DECAY = 0.9, 0.999, 0.99
_TINY = np.float32(1e-30)  # The moments of an unused weight would decay into denormals, which are slow.


@kernel((records.DESCENT, records.VECTOR, float64))
def descend(optimizer: Descent, gradient: np.ndarray, rate: float) -> None:
    """Take one step, unless the gradient is not finite. RMSprop has epsilon inside the root, as in A3C."""
    weights, first, second = optimizer.weights, optimizer.first, optimizer.second
    square = ZERO
    for i in range(len(gradient)):
        square += gradient[i] * gradient[i]
    if not math.isfinite(square):
        optimizer.totals[2] += 1
        return
    norm = math.sqrt(square)
    optimizer.totals[0] += 1
    optimizer.totals[1] += norm
    optimizer.counts[optimizer.slot] += 1
    clip, epsilon = np.float32(min(1.0, optimizer.max_norm / (norm + 1e-6))), np.float32(optimizer.epsilon)

    if optimizer.rule == records.ADAM:
        count = 0.0
        for own in optimizer.counts:
            count += own
        step = np.float32(rate / (1 - _BETA_1**count))
        correction = np.float32(1 / (1 - _BETA_2**count))
        for i in range(len(gradient)):
            g = clip * gradient[i]
            m = first[i] + np.float32(1 - _BETA_1) * (g - first[i])
            v = second[i] + np.float32(1 - _BETA_2) * (g * g - second[i])
            first[i], second[i] = ZERO if abs(m) < _TINY else m, ZERO if v < _TINY else v
            weights[i] -= step * m / (np.sqrt(v * correction) + epsilon)
    elif optimizer.rule == records.RMSPROP:
        for i in range(len(gradient)):
            g = clip * gradient[i]
            v = second[i] + (ONE - np.float32(_DECAY)) * (g * g - second[i])
            second[i] = ZERO if v < _TINY else v
            weights[i] -= np.float32(rate) * g / np.sqrt(v + epsilon)
    else:
        for i in range(len(gradient)):
            weights[i] -= np.float32(rate) * clip * gradient[i]
