"""What `reset` and `step` return under the old Gym API and Stable-Baselines3's, in Gymnasium's terms."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from sounder._envs import infos
from sounder._specs.structure import Malformed
from sounder._specs.values import one_each, one_number

_SEQUENCES = (tuple, list)
_CUT_SHORT = "TimeLimit.truncated"


def layers(env: Any) -> list[Any]:
    """Return a wrapper and all that it wraps, outermost first. One written by hand counts if it keeps the actions."""
    found = [env]
    while True:
        # Not by `vars`, which makes every later access to the object's attributes slower.
        inner: Any = getattr(env, "venv" if hasattr(env, "venv") else "env", None)
        if not hasattr(inner, "action_space") or any(inner is layer for layer in found):
            return found
        if getattr(env, "unwrapped", env) is env and inner.action_space != env.action_space:
            return found
        found.append(env := inner)


def is_sb3_vector(env: Any) -> bool:
    return hasattr(env, "env_method") and hasattr(env, "num_envs")


def is_vector(env: Any) -> bool:
    return isinstance(env, VectorEnv) or hasattr(env, "single_action_space") or is_sb3_vector(env)


def vector_size(env: Any) -> int | None:
    return len(env) if hasattr(env, "__len__") else getattr(env, "num_envs", None)


def is_envpool(env: Any) -> bool:
    return hasattr(getattr(env, "unwrapped", env), "all_env_ids")


def takes_seed(env: Any) -> bool:
    """Return whether `reset` does. EnvPool takes its seed when it is made, and warns about any other."""
    try:
        parameters = inspect.signature(env.reset).parameters.values()
    except ValueError:  # It is compiled, and does not say.
        return not has_seed_method(env)
    return any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters) and not is_envpool(env)


def has_seed_method(env: Any) -> bool:
    return callable(getattr(env, "seed", None)) and not is_envpool(env)


def seed_if_possible(env: Any, seed: int) -> None:
    """Call the `seed` of the older APIs, which a simulator in another program often leaves unimplemented."""
    with contextlib.suppress(NotImplementedError):
        env.seed(seed)


def observation_and_info(result: Any, env: Any) -> tuple[Any, Any]:
    """Split the result of `reset`, which under the older APIs is only an observation."""
    if not isinstance(result, _SEQUENCES) or len(result) != 2:
        return result, {}
    first, last = result
    if type(last) is dict and not last:
        return first, last
    info = last[0] if isinstance(last, list | tuple) and last else last
    if isinstance(info, Mapping):  # Unless it is the Dict at the end of a Tuple.
        parts = getattr(env.observation_space, "spaces", None)
        inner = getattr(parts[-1], "spaces", None) if isinstance(parts, tuple) and parts else None
        is_info = not (isinstance(inner, Mapping) and inner.keys() == info.keys())
    else:
        is_info = info is None or (isinstance(info, list | tuple) and not info)
    return (first, last) if is_info else (result, {})


def _require_step(result: Any) -> None:
    if not isinstance(result, _SEQUENCES) or len(result) not in (4, 5):
        found = f"{len(result)} values" if isinstance(result, tuple | list) else f"{result!r:.80}"
        hint = ". A cost belongs in info" if found == "6 values" else ""
        raise Malformed(f"step returned {found}, not observation, reward, terminated, truncated, info{hint}")


def single_step(result: Any) -> tuple[Any, float, bool, bool, Mapping[Any, Any]]:
    _require_step(result)
    (observation, reward, terminated), info = result[:3], infos.as_mapping(result[-1])
    terminated = bool(terminated is not None and one_number("terminated", terminated))
    if len(result) == 5:
        truncated = bool(result[3] is not None and one_number("truncated", result[3]))
    else:
        truncated = terminated and bool(info.get(_CUT_SHORT))
        terminated = terminated and not truncated
    return observation, one_number("the reward", reward), terminated, truncated, info


def vector_step(result: Any, env: Any, count: int) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Any]:
    _require_step(result)
    observations, info = result[0], result[-1]
    rewards = one_each("the rewards", result[1], count)
    ended = one_each("the terminations", result[2], count).astype(bool, copy=False)
    if len(result) == 5:
        truncated = one_each("the truncations", result[3], count).astype(bool, copy=False)
        return observations, rewards, ended, truncated, info
    members, truncated = [infos.of_member(info, n, count) for n in range(count)], np.zeros(count, bool)
    for n in np.flatnonzero(ended).tolist():  # These have started anew, but their info is the old episode's.
        last = members[n]
        truncated[n] = last.get(_CUT_SHORT, False)
        finals = {key: last[key] for key in infos.FINAL_KEYS if key in last}
        members[n] = {**infos.of_member(reset_infos(env), n, count), **finals, "final_info": last}
    return observations, rewards, ended & ~truncated, truncated, members


def reset_infos(env: Any) -> Any:
    """Stable-Baselines3 keeps what `reset` said in an attribute."""
    return getattr(getattr(env, "unwrapped", env), "reset_infos", None)
