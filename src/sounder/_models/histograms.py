"""A value that is learnt by classification, as a histogram (Imani and White 2018, Farebrother et al. 2024).

The bins are even in the inverse hyperbolic sine of the value, so they are fine near zero and coarse far from it. What
lies beyond the last of them is a plain number, so no value is out of reach. What is learnt is the targets' mean.
"""

import math

import numpy as np

from sounder._compiler.tensor import Tensor, as_tensor
from sounder._compiler.values import Value

_BINS, _SPARE_BINS = 31, 3
"""The spare ones on each side hold the tail of a target at the `_LIMIT`."""
WIDTH = _BINS + 1
"""A histogram is the logit of each bin, and then the excess over the limit."""
_UNIT, _LIMIT = 0.5, 20.0
_SPACING = math.asinh(_LIMIT / _UNIT) / (_BINS // 2 - _SPARE_BINS)
_PLACES = _SPACING * (np.arange(_BINS) - _BINS // 2)
_BLUR = 0.75 * _SPACING
_CENTRES = _UNIT * np.sinh(_PLACES) * math.exp(-(_BLUR**2) / 2)
"""A normal blur multiplies the mean of a hyperbolic sine by a constant, which the last factor undoes."""
_LEAST_LOGIT = -30  # Lower ones would give denormal numbers, which are slow.


def mean(histogram: Value) -> Value:
    """Return the value that a histogram stands for."""
    logits, excess = _parts(histogram)
    return ((logits.softmax(1) * as_tensor(_CENTRES.tolist())).sum(1) + excess).value


def error(histogram: Value, target: Tensor) -> Tensor:
    """Return the cross-entropy from the blurred target, plus the squared error of the excess."""
    logits, excess = _parts(histogram)
    within = target.clamp(-_LIMIT, _LIMIT)
    size = within.abs() / _UNIT
    place = within.sign() * (size + (size.square() + 1).sqrt()).log()
    distances = (as_tensor(_PLACES.tolist()) - place.unsqueeze(1)) / _BLUR
    wanted = (-0.5 * distances.square()).clamp(min=_LEAST_LOGIT).softmax(1)
    return (excess - (target - within)).square() - (wanted * logits.log_softmax(1)).sum(1)


def _parts(histogram: Value) -> tuple[Tensor, Tensor]:
    whole = Tensor(histogram)
    return whole[:, :_BINS], whole[:, _BINS]
