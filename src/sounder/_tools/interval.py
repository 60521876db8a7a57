"""The mean of a few seeds, and how far to trust it."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Estimate(NamedTuple):
    """A mean and the half width of its 95% Student's t interval, which one value does not have."""

    mean: float
    margin: float | None

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    def __str__(self) -> str:
        form = _format_of(self.mean)
        return f"{self.mean:{form}}" + ("" if self.margin is None else f" ± {self.margin:{form}}")


def t_quantile(freedom: float) -> float:
    """Return the 97.5% quantile of t = sqrt(freedom) tan(angle). The angle's density is a power of its cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))


def estimate(values: Sequence[float | None]) -> Estimate | None:
    """Return the estimate from those values that are known, or None if none is."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return Estimate(known[0], None) if known else None
    error = statistics.stdev(known) / math.sqrt(len(known))
    return Estimate(statistics.fmean(known), t_quantile(len(known) - 1) * error)


def shown(score: float) -> str:
    """Return a score as text, with two decimals unless it is too small for those, as a reward for each second is."""
    return format(score, _format_of(score))


def _format_of(score: float) -> str:
    return ".3g" if 0 < abs(score) < 0.1 else ",.2f"
