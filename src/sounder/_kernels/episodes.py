"""Walking along the episodes in a replay buffer."""

import numpy as np
from numba import int64, uint8

from sounder._kernels.jit import DOUBLES, INDICES, kernel


@kernel((INDICES, DOUBLES, INDICES, uint8[::1], int64, int64))
def walk_ahead(
    positions: np.ndarray, shares: np.ndarray, following: np.ndarray, kinds: np.ndarray, step: int, most: int
) -> None:
    """Move each position by its share of the rows that are left in its episode, itself included, or of the `most`.

    An episode goes on for as long as the following row's kind is `step`.
    """
    capacity = len(following)
    for n in range(len(positions)):
        left, after = 1, following[positions[n] % capacity]
        while left < most and after >= 0 and kinds[after % capacity] == step:
            left, after = left + 1, following[after % capacity]
        for _ in range(int(shares[n] * left)):
            positions[n] = following[positions[n] % capacity]
