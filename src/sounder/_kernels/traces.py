"""The backward recursion behind n-step returns, GAE and V-trace."""

import numpy as np
from numba import float32, float64

from sounder._kernels.jit import FLAG_ROWS, kernel


@kernel(
    *(
        (real[:, ::1],) * 3 + (FLAG_ROWS, FLAG_ROWS, float64[:, ::1], float64) + (real[:, ::1],) * 3
        for real in (float32, float64)
    )
)
def trace(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    discounts: np.ndarray,
    decay: float,
    rhos: np.ndarray,
    cs: np.ndarray,
    out: np.ndarray,
) -> None:
    """`out[t] = rhos[t] δ[t] + γ[t] decay cs[t] out[t + 1]`, cut where episodes end. Empty weights count as 1."""
    steps, envs = rewards.shape
    for t in range(steps - 1, -1, -1):
        for n in range(envs):
            gamma = discounts[t, n]
            total = rewards[t, n] + (0.0 if terminated[t, n] else gamma * next_values[t, n]) - values[t, n]
            if len(rhos):
                total *= rhos[t, n]
            if t + 1 < steps and not (terminated[t, n] or truncated[t, n]):
                total += gamma * decay * (cs[t, n] if len(cs) else 1.0) * out[t + 1, n]
            out[t, n] = total
