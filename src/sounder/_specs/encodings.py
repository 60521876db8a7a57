"""Formulas by which observations and actions are encoded.

Each takes NumPy arrays while an agent acts, and symbols with the same operators when it is exported. So an export
cannot encode otherwise than the agent does.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class OneHot:
    """It turns `[..., part]` choices into `[..., option]` truths. Each part has `sizes` options, from its `first`."""

    def __init__(self, sizes: np.ndarray, first: np.ndarray | int = 0) -> None:
        self._parts = np.repeat(np.arange(len(sizes)), sizes) if len(sizes) != 1 else slice(None)
        self._options = np.arange(sizes.sum()) + np.repeat(first + sizes - sizes.cumsum(), sizes)

    def __call__(self, choices: Any) -> Any:
        return choices[..., self._parts] == self._options


class Conversion(NamedTuple):
    """A step that needs float64: `formula(x, origin, *others)`, with a number for each column."""

    formula: Callable[..., Any]
    origin: np.ndarray
    others: tuple[np.ndarray, ...] = ()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.formula(x, self.origin, *self.others)


def shifted(x: Any, origin: Any) -> Any:
    return x - origin


def scaled(x: Any, origin: Any, scale: Any, low: Any, high: Any) -> Any:
    return (origin + scale * x).clip(low, high)


def rounded(x: Any, origin: Any, scale: Any, low: Any, high: Any) -> Any:
    return (origin + scale * x).round().clip(low, high)
