"""Whether a graph's results agree with those of the code that it was made from."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 1e-2
"""Shares of the largest number. One ReLU that rounding puts on its other side moves a gradient visibly."""
ROUNDING = 1e-5
"""What a relative change of this size to the inputs decides, as at a tie, may differ. That is the `slack`."""
_NUDGE = 0.02


def nudge(weights: np.ndarray) -> None:
    """Add a little noise to a parameter before a comparison, since a layer of zeros hides what is before it."""
    noise = np.random.default_rng(weights.size).standard_normal(weights.shape, np.float32)
    weights += _NUDGE * (weights.std() or 1) * noise


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def numbers_differ(ours: np.ndarray, theirs: np.ndarray, slack: Any) -> bool:
    """A huge one, such as a masked logit, is judged by itself."""
    allowed = _TOLERANCE * np.maximum(min(1, _largest(theirs)), np.abs(theirs)) + 1e-7 + slack
    both_nan = np.isnan(ours) & np.isnan(theirs)
    return not (
        (ours == theirs) | both_nan | (np.isfinite(theirs) & (np.abs(ours - theirs) <= allowed))
    ).all()


def differing_gradient(
    ours: Mapping[str, np.ndarray], theirs: Mapping[str, np.ndarray], slack: Mapping[str, Any]
) -> str | None:
    """Return the name of the first parameter whose gradients differ."""
    floor = _TOLERANCE**2 * 10 * max(map(_largest, theirs.values()), default=0)
    for name, expected in theirs.items():
        allowed = _GRADIENT_TOLERANCE * _largest(expected) + floor + slack[name]
        if not ((np.abs(ours[name] - expected) <= allowed) | ~np.isfinite(expected)).all():
            return name
    return None
