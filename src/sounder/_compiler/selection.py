"""The cheapest operation that gives a list of a value's columns."""

import math

import numpy as np

from sounder._compiler.operations.movement import columns, take, transpose
from sounder._compiler.operations.reductions import spread
from sounder._compiler.operations.sources import constant
from sounder._compiler.values import Value


def select(value: Value, wanted: np.ndarray) -> Value:
    first, count, steps = int(wanted[0]), len(wanted), np.diff(wanted)
    if (steps == 1).all():
        return columns(value, first, count)
    if (repeats := math.gcd(count, *(np.flatnonzero(steps) + 1).tolist())) > 1:
        return spread(select(value, wanted[::repeats]), repeats)
    height, width = int(np.argmax(wanted == first + 1)), int(steps[0])
    if min(height, width) > 1 and count % (height * width) == 0:
        turned = np.arange(first, first + count).reshape(-1, height, width).swapaxes(1, 2)
        if np.array_equal(wanted, turned.ravel()):
            return transpose(columns(value, first, count), height, width)
    starts = np.flatnonzero(steps != 1) + 1
    run = math.gcd(count, value.width, first, *starts.tolist(), *wanted[starts].tolist())
    return take(value, constant(wanted[::run] // run), run)
