"""The numbers that a step reports beside its reward: in `info` or, for a `CompiledEnv`, in its fields."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sounder._compiled_env import CompiledEnv
from sounder._envs import dialects, infos
from sounder._specs.interface import Interface
from sounder._specs.values import SCALARS, as_array, one_number
from sounder.errors import ConfigError

NO_DURATION = -math.inf
"""What stands in a rollout for a duration that was left out. A cost that is left out is 0."""


def cost_in(info: Mapping[Any, Any], name: str, interface: Interface) -> float:
    """Return one of a step's `costs`. A name may be a path, as `numbers_in` gives them."""
    if (value := info.get(name)) is not None:
        return value if type(value) is float else one_number(f"info[{name!r}]", value)
    absent = _if_absent(name, interface)
    return infos.numbers_in(info).get(name, absent) if "/" in name else absent


def costs_in_vector(info: Any, name: str, count: int, interface: Interface) -> np.ndarray | None:
    """Return each member's cost at once, or None if the members' infos must be read one by one."""
    if not isinstance(info, Mapping) or "/" in name:
        return None
    if name not in info:
        return np.full(count, _if_absent(name, interface))
    if (array := as_array(info[name])) is None or array.size != count:
        return None
    return np.where(info.get(f"_{name}", True), array.ravel(), _if_absent(name, interface))


def _if_absent(name: str, interface: Interface) -> float:
    return NO_DURATION if name == interface.duration else 0.0


def settle_durations(durations: np.ndarray, valid: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """Zero the durations that nothing needs, and return the `[time, env]` places of those that cannot be used."""
    durations[~valid | (terminated & (durations == NO_DURATION))] = 0
    return np.argwhere(~(np.isfinite(durations) & (durations >= 0)))


def duration_problem(name: str, duration: float) -> str:
    if duration == NO_DURATION:
        return (
            f"a recent step has no {name!r} in its info. With duration={name!r}, every step needs the time that it "
            "took, unless it terminates the episode."
        )
    return f"a recent step's {name!r} is {duration:g}. A duration must be finite, and 0 or more."


def compiled_env_in(env: Any) -> CompiledEnv | None:
    bare = dialects.layers(env)[-1]
    return bare if isinstance(bare, CompiledEnv) else None


def fields_of(env: CompiledEnv) -> dict[str, Any]:
    """Return the fields that hold one number. Those in `logged` are an episode's, and not a step's."""
    return {
        name: value
        for name, value in vars(env).items()
        if isinstance(value, SCALARS) and not name.startswith("_") and name not in (*env.logged, "max_steps")
    }


def require_unlogged(env: CompiledEnv, names: Sequence[str]) -> None:
    for name in filter(env.logged.__contains__, names):
        raise ConfigError(
            f"The field {name!r} of {type(env).__name__} is in `logged`, so it may hold a whole episode's total, and "
            "Sounder would add it up over the steps. Name a field that `advance` sets to the amount of that one step, "
            "and leave that field out of `logged`."
        )
