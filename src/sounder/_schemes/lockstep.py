"""Workers that share memory go through epochs together, each repeating the chief's step for itself.

A round trip to the chief takes several times as long as a small network's gradient. Here each worker averages its
own share of everyone's gradients, so its cost does not grow with their number, and the same arithmetic in the
same order leaves them all with the chief's weights.
"""

import time
from collections.abc import Sequence

import numpy as np
from numba import int64

from sounder._compiler.engines.optimizer import optimizer_fields
from sounder._compiler.layout import aligned
from sounder._kernels.atomics import release, wait_for
from sounder._kernels.jit import INDICES, kernel
from sounder._workers.block import Block
from sounder._workers.pool import Pool

_PATIENCE_SECONDS = 0.5
"""Long enough to sit out a stall: giving up loses all the steps so far, and the chief would have to wait too."""
_YIELDS, _APART = 20, 16
"""How often to offer the core to others between looks at the clock; and integers between two workers' counters."""


@kernel((INDICES, int64, int64))
def meet(reached: np.ndarray, rank: int, meeting: int) -> bool:
    """Say that this worker has reached a meeting, and see for a while whether all others do."""
    release(reached, _APART * rank, meeting)
    met = True
    for other in range(0, len(reached), _APART):
        met = met and wait_for(reached, other, meeting, np.int64(_YIELDS))
    return met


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
        self._share = aligned(-(-size // workers))
        self._table = pool.block(
            {
                "reached": ((_APART * workers,), np.int64),
                "counts": ((workers,), np.int64),
                "gradients": ((workers, size), np.float32),
                "mean": ((size,), np.float32),
            }
        )

    def prepare(self, optimizer: dict[str, np.ndarray]) -> None:
        """Call it while every worker is idle."""
        copy_arrays(self.optimizer.arrays, optimizer)
        self._table["reached"][:] = 0

    def average(self, rank: int, turn: int, gradient: np.ndarray, count: int) -> np.ndarray | None:
        """The mean of all workers' gradients, until this worker's next turn; None if they had no samples.

        Raises TimeoutError if a worker is lost or kept from its core.
        """
        table = self._table.arrays
        if turn == 0:
            own = slice(rank * self._share, (rank + 1) * self._share)
            self._shares, self._mean_of_shares = list(table["gradients"][:, own]), table["mean"][own]
        table["gradients"][rank], table["counts"][rank] = gradient, count
        self._meet(rank, 2 * turn + 1)
        total = weighted_mean(self._shares, table["counts"].tolist(), self._mean_of_shares)
        self._meet(rank, 2 * turn + 2)
        return table["mean"] if total else None

    def _meet(self, rank: int, meeting: int) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not meet.unchecked(self._table["reached"], rank, meeting):
            if time.monotonic() > deadline:
                raise TimeoutError


def copy_arrays(target: dict[str, np.ndarray], source: dict[str, np.ndarray]) -> None:
    for name, array in target.items():
        array[:] = source[name]
