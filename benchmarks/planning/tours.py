"""The shortest tours of `sounder/TSP-v1`, by Held and Karp's dynamic programme."""

import functools

import numba
import numpy as np

from sounder.tasks import Salesman


@functools.cache
def optimum(seed: int) -> float:
    """Return the length of the best tour in the episode with this seed."""
    (env := Salesman()).reset(seed=seed)
    return _shortest(np.linalg.norm(env.points[:, None] - env.points, axis=2).astype(np.float32))


@numba.njit(fastmath={"nnan", "nsz", "reassoc"})
def _shortest(distances: np.ndarray) -> float:
    others = len(distances) - 1
    lengths = np.full((1 << others, others), np.float32(1e9))
    for city in range(others):
        lengths[1 << city, city] = distances[0, 1 + city]
    for visited in range(1, 1 << others):
        for city in range(others):
            if not visited >> city & 1:
                best = np.float32(1e9)
                for last in range(others):
                    best = min(best, lengths[visited, last] + distances[1 + city, 1 + last])
                lengths[visited | 1 << city, city] = best
    return (lengths[-1] + distances[0, 1:]).min()
