"""Reductions of each column over the valid steps of a minibatch. Any step may use their results again."""

from typing import Any

import numpy as np

from sounder._compiler.operations.elementwise import equal, where
from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import argument
from sounder._compiler.values import Cursor, Operation, Value
from sounder._kernels.jit import ZERO, inner
from sounder._kernels.views import address, doubles_at, matrix

SHARE = "share"
"""The argument in which an engine holds one over the number of valid steps."""


def valid_steps() -> Value:
    return load("valid", of_bytes=True)


def share() -> Value:
    """Return one over the number of valid steps."""
    return argument(SHARE, 1)


class BatchReduction(Operation):
    """A tape that has one of these takes its whole minibatch as one chunk, so the kernel sees every step."""

    sums_steps = True

    def __call__(self, x: Value) -> Value:
        return self.node((x, valid_steps()), ()) if x.per_step else x

    def shape(self, x: Value, valid: Value) -> int:
        self.require(x.per_step and valid is valid_steps())
        return x.width


class BatchMean(BatchReduction):
    def scratch(self, y: Value, steps: int) -> int:
        return 2 * y.width

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, valid: np.ndarray) -> None:
        width, count = x.shape[1], 0
        totals, numbers, flags = (
            doubles_at(address(at.scratch), width),
            matrix(x, 0, 1, 0),
            matrix(valid, 0, 1, 0),
        )
        for n in range(len(x)):
            count += flags[0, n] != 0
        if width == 1:  # Then the loop over steps is the one to vectorise.
            total = 0.0
            for n in range(len(x)):
                number = numbers[0, n]
                total += float(number if flags[0, n] else ZERO)
            totals[0] = total
        else:
            for j in range(width):
                totals[j] = 0.0
            for n in range(len(x)):
                for j in range(width if flags[0, n] else 0):
                    totals[j] += x[n, j]
        for j in range(width):
            out[0, j] = totals[j] / max(count, 1)

    def reference(self, at: Any, x: Any, valid: Any) -> Any:
        return x.where(valid != 0, 0).sum(0, keepdim=True) / valid.sum().clamp(min=1)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, valid: Value) -> Value | None:
        return None if k else where(valid, dy * share(), 0)


class BatchMax(BatchReduction):
    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, valid: np.ndarray) -> None:
        for j in range(x.shape[1]):
            peak = np.float32(-np.inf)
            for n in range(len(x)):
                if valid[n, 0] and (x[n, j] > peak or x[n, j] != x[n, j]):
                    peak = x[n, j]
            out[0, j] = peak

    def reference(self, at: Any, x: Any, valid: Any) -> Any:
        return x.where(valid != 0, -np.inf).amax(0, keepdim=True)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, valid: Value) -> Value | None:
        """Equal steps share the gradient."""
        chosen = valid * equal(x, y)
        return None if k else chosen * (dy * share() / batch_mean(chosen))


batch_mean, batch_max = BatchMean("batch_mean"), BatchMax("batch_max")
