"""Reading what a user's function returns."""

import math
from typing import Any

import numpy as np

from sounder.errors import ConfigError


def read_score(value: Any) -> float:
    """A number, NumPy scalar, or array or tensor of one element, as a float. None is NaN."""
    if value is None:
        return math.nan
    try:
        number = value.item() if hasattr(value, "item") else value
        if not isinstance(number, str | bytes):
            return float(number)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise ConfigError(f"A score must be one number, not {value!r:.200}.")


def read_scores(values: Any, count: int) -> np.ndarray:
    """`count` scores, as `[sample]`."""
    try:
        values = list(values)
    except TypeError:
        raise ConfigError(
            f"Expected a list of {count} scores, one for each choice, not {values!r:.200}."
        ) from None
    if len(values) != count:
        raise ConfigError(f"Expected {count} scores, one for each choice, not {len(values)}.")
    return np.array([read_score(value) for value in values])
