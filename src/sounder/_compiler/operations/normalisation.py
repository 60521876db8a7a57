"""Giving each group of `size` neighbouring columns a mean of 0 and a variance of 1, as layer norm does."""

from typing import Any

import numpy as np

from sounder._compiler.operations.sources import constant
from sounder._compiler.values import Cursor, Operation, Value
from sounder._kernels.jit import ONE, ZERO, inlined, inner
from sounder._kernels.views import matrix


@inlined
def _means(means: np.ndarray, groups: np.ndarray) -> None:
    """Each pass goes over all groups before the next begins, so that no group waits for its own sums."""
    size = groups.shape[1]
    for i in range(len(groups)):
        total = ZERO
        for j in range(size):
            total += groups[i, j]
        means[0, i] = total / np.float32(size)


@inlined
def _scales(squares: np.ndarray, size: int, epsilon: np.float32) -> None:
    """Turn sums of squares into one over the deviation."""
    for i in range(squares.size):
        squares[0, i] = ONE / np.sqrt(squares[0, i] / np.float32(size) + epsilon)


def _standard_and_scale(x: Any, epsilon: Any, size: int) -> tuple[Any, Any]:
    centred = (groups := x.unflatten(1, (-1, size))) - groups.mean(2, keepdim=True)
    scale = 1 / ((centred * centred).mean(2, keepdim=True) + epsilon).sqrt()
    return centred * scale, scale


class _OnGroups(Operation):
    def scratch(self, y: Value, steps: int) -> int:
        return 4 * steps * y.width // y.settings[0]


class Standardise(_OnGroups):
    def __call__(self, x: Value, size: int, epsilon: float) -> Value:
        return self.node((x, constant(epsilon)), (size,))

    def shape(self, x: Value, epsilon: Value, size: int) -> int:
        self.require(
            size > 0 and x.width % size == 0 and epsilon.operation is constant and epsilon.width == 1
        )
        return x.width

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, epsilon: np.ndarray, size: int) -> None:
        count = x.size // size
        groups, results = matrix(x, 0, count, size), matrix(out, 0, count, size)
        means, scales = matrix(at.scratch, 0, 1, count), matrix(at.scratch, count, 1, count)
        _means(means, groups)
        for i in range(count):
            mean, squares = means[0, i], ZERO
            for j in range(size):
                squares += (groups[i, j] - mean) * (groups[i, j] - mean)
            scales[0, i] = squares
        _scales(scales, size, epsilon[0, 0])
        for i in range(count):
            mean, scale = means[0, i], scales[0, i]
            for j in range(size):
                results[i, j] = (groups[i, j] - mean) * scale

    def reference(self, at: Any, x: Any, epsilon: Any, size: int) -> Any:
        return _standard_and_scale(x, epsilon, size)[0].flatten(1)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, epsilon: Value, size: int) -> Value:
        return standardise_backward(dy, x, epsilon, size)


class StandardiseBackward(_OnGroups):
    """`dy`, less its parts along a constant and along the result, over the deviation. That map is symmetric."""

    def shape(self, dy: Value, x: Value, epsilon: Value, size: int) -> int:
        self.require((dy.width, dy.per_step) == (x.width, x.per_step))
        return standardise.shape(x, epsilon, size)

    @staticmethod
    @inner
    def kernel(
        at: Cursor, out: np.ndarray, dy: np.ndarray, x: np.ndarray, epsilon: np.ndarray, size: int
    ) -> None:
        count = x.size // size
        groups, slopes, results = (
            matrix(x, 0, count, size),
            matrix(dy, 0, count, size),
            matrix(out, 0, count, size),
        )
        means, scales = matrix(at.scratch, 0, 1, count), matrix(at.scratch, count, 1, count)
        levels, alongs = matrix(at.scratch, 2 * count, 1, count), matrix(at.scratch, 3 * count, 1, count)
        _means(means, groups)
        for i in range(count):
            mean, squares, level, along = means[0, i], ZERO, ZERO, ZERO
            for j in range(size):
                squares += (groups[i, j] - mean) * (groups[i, j] - mean)
                level += slopes[i, j]
                along += slopes[i, j] * (groups[i, j] - mean)
            scales[0, i], levels[0, i], alongs[0, i] = squares, level, along
        _scales(scales, size, epsilon[0, 0])
        for i in range(count):
            mean, scale = means[0, i], scales[0, i]
            level, along = levels[0, i] / np.float32(size), alongs[0, i] * scale * scale / np.float32(size)
            for j in range(size):
                results[i, j] = (slopes[i, j] - level - along * (groups[i, j] - mean)) * scale

    def reference(self, at: Any, dy: Any, x: Any, epsilon: Any, size: int) -> Any:
        (y, scale), slopes = _standard_and_scale(x, epsilon, size), dy.unflatten(1, (-1, size))
        return (
            (slopes - slopes.mean(2, keepdim=True) - y * (slopes * y).mean(2, keepdim=True)) * scale
        ).flatten(1)

    def derivative(
        self, k: int, dz: Value, z: Value, dy: Value, x: Value, epsilon: Value, size: int
    ) -> Value:
        if k:
            raise NotImplementedError(f"{self.name} has no derivative for its input {k}.")
        return self(dz, x, epsilon, size)


standardise, standardise_backward = Standardise("standardise"), StandardiseBackward("standardise_backward")
