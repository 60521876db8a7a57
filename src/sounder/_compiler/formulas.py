"""Formulas on values, and questions about them. `size` neighbouring columns make one vector."""

from collections.abc import Iterable

import numpy as np

from sounder._compiler.operations.batch import BatchReduction
from sounder._compiler.operations.convolution import convolution
from sounder._compiler.operations.elementwise import clamp, detach, equal, floor, relu, sqrt, where
from sounder._compiler.operations.lists import indices
from sounder._compiler.operations.movement import take, transpose
from sounder._compiler.operations.reductions import largest, spread
from sounder._compiler.order import reachable
from sounder._compiler.values import Value

_HUGE = float(np.finfo(np.float32).max)


def first_largest(x: Value, size: int) -> Value:
    """Return the place of each vector's largest element. A NaN counts as the largest."""
    places = indices(0, (x.width // size, 0), (size, -1))
    is_largest = where(equal(x, x), equal(x, spread(largest(x, size), size)), 1)
    return detach(-largest(where(is_largest, places, indices(1 - size)), size))


def shift_for_exp(peak: Value) -> Value:
    """Return what to subtract before `exp`, given the largest element. It is finite even if all are masked."""
    return clamp(detach(peak), -_HUGE, _HUGE)


def root(x: Value) -> Value:
    """Return the square root, with no gradient at zero."""
    return where(x, sqrt(where(x, x, 1)), 0)


def truncate(x: Value) -> Value:
    return where(x < 0, -floor(-x), floor(x))


def is_sparse(x: Value) -> bool:
    """Return whether a value comes from a convolution's ReLU, after which nine numbers in ten are often zero."""
    while x.operation in (take, transpose):
        x = x.inputs[0]
    return x.operation is relu and x.inputs[0].operation is convolution


def reduces_over_batch(values: Iterable[Value]) -> bool:
    return any(isinstance(value.operation, BatchReduction) for value in reachable(values))
