"""The spaces of demonstrations that come with no environment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._data import logs
from sounder.errors import ConfigError


def space_of(given: Any, role: str) -> spaces.Space:
    """Return the "observation" or the "action" space: the one that a dataset has, or one that its data fit."""
    if isinstance(own := getattr(given, f"{role}_space", None), spaces.Space):
        return own
    try:
        each = [logs.Log(log) for log in ([given] if logs.is_log(given) else given)]
        if len(each) > 1 and _could_be_one_step(each[0]):
            raise ValueError
        return _fitting([log.part(f"{role}s") for log in each], is_action=role == "action")
    except (TypeError, ValueError, LookupError):
        raise ConfigError(
            f"The {role} space cannot be told from these demonstrations. Pass {role}_space=, or an environment."
        ) from None


def _could_be_one_step(log: logs.Log) -> bool:
    observations = np.asarray(logs.by_position(log.part("observations")))
    return observations.ndim == 1 and observations.dtype.kind == "f"


def _fitting(parts: list[Any], is_action: bool) -> spaces.Space:
    """Return a space for these `[step, ...]` arrays. Actions keep to the range that they were seen in."""
    if isinstance(parts[0], Mapping):
        return spaces.Dict({key: _fitting([part[key] for part in parts], is_action) for key in parts[0]})
    steps = np.concatenate([np.asarray(logs.by_position(part)) for part in parts])
    if steps.dtype.kind not in "biuf" or not np.isfinite(steps).all():
        raise ValueError
    low, high, shape = steps.min(0), steps.max(0), steps.shape[1:]
    if steps.dtype.kind != "f" and (is_action or not shape):
        first = np.minimum(low.astype(int), 0)
        counts = high.astype(int) - first + 1
        return (
            spaces.MultiDiscrete(counts, start=first)
            if shape
            else spaces.Discrete(int(counts), start=int(first))
        )
    if is_action:
        return spaces.Box(np.asarray(low, np.float32), np.asarray(high, np.float32))
    return (
        spaces.Box(0, 255, shape, np.uint8) if steps.dtype == np.uint8 else spaces.Box(-np.inf, np.inf, shape)
    )
