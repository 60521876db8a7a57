"""Workers that share memory go through epochs together, each repeating the chief's step for itself.

A round trip to the chief takes several times as long as a small network's gradient. Here the workers only
swap gradients, and the same arithmetic in the same order leaves them all with the chief's weights.
"""

import os
import time
from collections.abc import Sequence

import numpy as np

from sounder._models.optimizer import optimizer_fields
from sounder._workers.block import Block
from sounder._workers.pool import Pool

_PATIENCE_SECONDS = 0.5
"""Long enough to sit out a stall: giving up loses all the steps so far, and the chief would have to wait too."""


def weighted_mean(gradients: Sequence[np.ndarray], counts: Sequence[int], out: np.ndarray) -> int:
    """Set `out` to the mean by sample count, if there are any samples. Returns their number."""
    total, first = sum(counts), True
    for gradient, count in zip(gradients, counts, strict=True):
        if count and first:
            np.multiply(gradient, count / total, out=out)
            first = False
        elif count:
            out += count / total * gradient
    return total


class Lockstep:
    """`optimizer` carries the weights and their moments to the workers, and back from the first of them."""

    def __init__(self, pool: Pool, workers: int, size: int) -> None:
        self.optimizer: Block = pool.block(optimizer_fields(size))
        # Rounds alternate between two places, as a slower worker may still be reading the last.
        self._table = pool.block(
            {
                "reached": ((workers,), np.int64),
                "counts": ((2, workers), np.int64),
                "gradients": ((2, workers, size), np.float32),
            }
        )

    def prepare(self, optimizer: dict[str, np.ndarray]) -> None:
        """Call it while every worker is idle."""
        copy_arrays(self.optimizer.arrays, optimizer)
        self._table["reached"][:] = 0

    def average(self, rank: int, turn: int, gradient: np.ndarray, count: int) -> int:
        """Replace `gradient` by the mean of all workers', and return the samples behind it.

        Raises TimeoutError if a worker is lost or kept from its core.
        """
        table, deadline = self._table.arrays, time.monotonic() + _PATIENCE_SECONDS
        gradients, counts, reached = table["gradients"][turn % 2], table["counts"][turn % 2], table["reached"]
        gradients[rank], counts[rank] = gradient, count
        reached[rank] = turn + 1
        while min(reached.tolist()) <= turn:
            if time.monotonic() > deadline:
                raise TimeoutError
            os.sched_yield()
        return weighted_mean(list(gradients), counts.tolist(), gradient)


def copy_arrays(target: dict[str, np.ndarray], source: dict[str, np.ndarray]) -> None:
    for name, array in target.items():
        array[:] = source[name]
