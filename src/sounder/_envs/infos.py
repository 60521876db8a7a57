"""Reading `info`, from one environment or from a vector of them."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from sounder._specs.interface import MASK_KEY
from sounder._specs.structure import Malformed, member
from sounder._specs.values import SCALARS, as_array

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
"""Where a vector environment that resets in the same step leaves an episode's last observation."""
_NOT_MEASURES = frozenset({MASK_KEY, *FINAL_KEYS})
_LARGEST_LOGGED_ARRAY = 8


def as_mapping(info: Any) -> Mapping[Any, Any]:
    """Return one environment's info. The dicts in a list are merged, and anything else says nothing."""
    if type(info) is dict or isinstance(info, Mapping):
        return info
    parts = info if isinstance(info, list | tuple) else ()
    return {key: value for part in parts if isinstance(part, Mapping) for key, value in part.items()}


def of_member(info: Any, n: int, count: int) -> Mapping[Any, Any]:
    """Return one member's part of a list of infos, or of a dict of batches in which `_key` marks who has `key`."""
    if info is None:
        return {}
    if not isinstance(info, Mapping):
        if not hasattr(info, "__len__") or len(info) not in (0, count):
            raise Malformed(f"the infos are {info!r:.80}, not a dict or a list of {count}")
        return as_mapping(info[n]) if len(info) else {}
    own = {}
    for key, batch in info.items():
        with contextlib.suppress(LookupError, TypeError):  # Not every entry is a batch.
            if f"_{key}" in info and not info[f"_{key}"][n]:
                continue
            if isinstance(batch, Mapping):
                own[key] = of_member(batch, n, count)
            elif isinstance(batch, tuple) or len(batch) == count:
                own[key] = member(batch, n)
    return own


def kept(value: Any) -> Any:
    """Return a copy of an info that later steps cannot change. Objects of the environment's own are not copied."""
    if type(value) in (float, int):  # The tests below would take far longer.
        return value
    if isinstance(value, Mapping):
        return {key: kept(part) for key, part in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(kept, value))
    if isinstance(value, GraphInstance):
        return GraphInstance(*map(kept, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def contents(value: Any) -> Any:
    """Return something that is equal, and prints alike, for observations that hold the same."""
    if isinstance(value, Mapping):
        return tuple((key, contents(part)) for key, part in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(contents, value))
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


def numbers_in(info: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """Return every number by its path, as in `name`, `name/key` and, for a small array, `name/0`."""
    found = {}
    for key, value in info.items():
        name = f"{prefix}{key}"
        if key in _NOT_MEASURES or str(key).startswith("_"):
            continue
        if isinstance(value, SCALARS):
            found[name] = float(value)
        elif isinstance(value, Mapping):
            found |= numbers_in(value, f"{name}/")
        elif isinstance(value, list | tuple) and len(value) > _LARGEST_LOGGED_ARRAY:
            continue
        elif (array := as_array(value)) is not None and array.size <= _LARGEST_LOGGED_ARRAY:
            for index, number in enumerate(array.flat):
                found[name if array.size == 1 else f"{name}/{index}"] = float(number)
    return found
