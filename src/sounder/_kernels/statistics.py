"""Bookkeeping that touches every step: running moments and episode totals."""

import math

import numpy as np
from numba import boolean, float64, int64, uint8

from sounder._kernels.jit import DOUBLES, FLAG_ROWS, FLAGS, MATRIX, kernel


@kernel(*((rows, FLAGS, int64, DOUBLES, DOUBLES) for rows in (MATRIX, uint8[:, ::1])))
def add_moments(
    rows: np.ndarray, valid: np.ndarray, count: int, mean: np.ndarray, squares: np.ndarray
) -> int:
    """Welford's update of each column's mean and sum of squared deviations. Returns the new count."""
    for n in range(len(valid)):
        if valid[n]:
            count += 1
            share = 1 / count
            for j in range(len(mean)):
                delta = rows[n, j] - mean[j]
                mean[j] += share * delta
                squares[j] += (1 - share) * delta * delta
    return count


@kernel(
    (
        *(MATRIX, FLAG_ROWS, FLAG_ROWS, float64[:, ::1], boolean),
        *(float64[:, ::1], MATRIX, float64[:, ::1], MATRIX, int64[:, ::1]),
    )
)
def follow_episodes(
    rewards: np.ndarray,
    starts: np.ndarray,
    valid: np.ndarray,
    discounts: np.ndarray,
    clip: bool,
    running: np.ndarray,
    discounted: np.ndarray,
    returns: np.ndarray,
    discounted_returns: np.ndarray,
    lengths: np.ndarray,
) -> bool:
    """Carry each environment's `running` totals through a rollout.

    Those are its return, its length, its rewards discounted back from the latest, its rewards discounted from the
    first, and how much of a reward that discount takes by now. `returns`, `discounted_returns` and `lengths` get an
    episode's totals at its last step; `lengths` is zero elsewhere.
    Returns whether every reward was finite.
    """
    finite = True
    for t in range(len(rewards)):
        for n in range(rewards.shape[1]):
            if valid[t, n]:
                reward, gamma = rewards[t, n], discounts[t, n]
                finite &= math.isfinite(reward)
                running[n, 0] += reward
                running[n, 1] += 1
                running[n, 2] = gamma * running[n, 2] + (min(max(reward, -1.0), 1.0) if clip else reward)
                running[n, 3] += (1 - running[n, 4]) * reward
                running[n, 4] = 1 - gamma * (1 - running[n, 4])
            discounted[t, n], returns[t, n], discounted_returns[t, n] = (
                running[n, 2],
                running[n, 0],
                running[n, 3],
            )
            lengths[t, n] = running[n, 1] if starts[t + 1, n] and valid[t, n] else 0
            if starts[t + 1, n]:
                running[n, 0] = running[n, 1] = running[n, 2] = running[n, 3] = running[n, 4] = 0.0
    return finite
