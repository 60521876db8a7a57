"""The numbers that a step reports beside its reward: in `info` or, for a `CompiledEnv`, in its fields."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sounder._compiled_env import CompiledEnv
from sounder._envs import dialects, infos
from sounder._specs.values import SCALARS, as_array, one_number
from sounder.errors import ConfigError


def cost_in(info: Mapping[Any, Any], name: str) -> float:
    """Return one step's cost, which is 0 where it is left out. A name may be a path, as `numbers_in` gives them."""
    if (value := info.get(name)) is not None:
        return value if type(value) is float else one_number(f"info[{name!r}]", value)
    return infos.numbers_in(info).get(name, 0.0) if "/" in name else 0.0


def costs_in_vector(info: Any, name: str, count: int) -> np.ndarray | None:
    """Return each member's cost at once, or None if the members' infos must be read one by one."""
    if not isinstance(info, Mapping) or "/" in name:
        return None
    if name not in info:
        return np.zeros(count)
    if (array := as_array(info[name])) is None or array.size != count:
        return None
    return np.where(info.get(f"_{name}", True), array.ravel(), 0)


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
            "Sounder would add it up over the steps. Name a field that `advance` sets to the cost of that one step, "
            "and leave that field out of `logged`."
        )
