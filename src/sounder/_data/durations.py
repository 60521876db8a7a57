"""Steps that take unequal times, each of which is discounted by `gamma ** duration` (Sutton et al. 1999)."""

import numpy as np


def discounts(
    gamma: float, durations: np.ndarray | None, unit: float | np.ndarray = 1.0
) -> float | np.ndarray:
    """Return each step's discount, where `gamma` is that of one `unit` of time. With no durations it is `gamma`."""
    return gamma if durations is None else gamma ** np.divide(durations, unit, dtype=np.float64)


def sums(durations: np.ndarray, valid: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Return `[2, env]`: the time and the number of the steps that are discounted, which a terminated one is not."""
    counted = valid & ~terminated
    return np.stack([durations.sum(0, np.float64, where=counted), counted.sum(0)])


def mean_of(totals: np.ndarray) -> np.ndarray:
    """Return the mean duration from such `sums`. Until time has passed, any unit will do, and it is 1."""
    time, steps = totals
    return np.divide(time, steps, out=np.ones_like(time), where=time > 0)
