"""Numbers as environments spell them: arrays, lists, tensors and table rows."""

import numbers
from typing import Any

import numpy as np

from sounder._specs.structure import Malformed

SCALARS = (float, int, np.floating, np.integer, np.bool_)


def as_array(value: Any) -> np.ndarray | None:
    """An array of bools, integers or floats; None if the value is something else."""
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        if array.dtype == object:  # A table row of mixed types, or a list of arrays.
            array = np.array(array.tolist())
    except (TypeError, ValueError, RuntimeError):
        return None
    if array.dtype == object and all(isinstance(item, numbers.Number) for item in array.flat):
        return array.astype(np.float64)  # Decimals and fractions.
    return array if array.dtype.kind in "biuf" else None


def one_number(name: str, value: Any) -> float:
    if isinstance(value, SCALARS) and not isinstance(
        value, np.timedelta64
    ):  # NumPy counts that as an integer.
        return float(value)
    array = as_array(value)
    if array is None or array.size != 1:
        raise Malformed(f"{name} is {value!r:.80}, not one number")
    return float(array.item())


def one_each(name: str, value: Any, count: int) -> np.ndarray:
    """A number for each of a vector's `count` environments."""
    if type(value) is np.ndarray and value.shape == (count,) and value.dtype.kind in "biuf":
        return value
    if (array := as_array(value)) is None:
        raise Malformed(f"{name} are {value!r:.80}, not numbers")
    if array.size != count:
        raise Malformed(f"{name} have shape {array.shape}, not ({count},)")
    return array.ravel()
