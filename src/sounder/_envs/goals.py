"""Goal environments, by Gymnasium-Robotics' convention: what they say of any goal, beside the one they set."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._envs.source import EnvContext, Source, making
from sounder._specs import structure
from sounder.errors import ConfigError, EnvError

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_COMPARED = 16


def has_goals(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()


def require_goals(space: Any) -> None:
    if not has_goals(space):
        raise ConfigError(
            f"hindsight=True needs a Dict observation with {ACHIEVED!r} and {DESIRED!r}, and this one is {space}."
        )
    achieved, desired = (
        [(p, x.shape) for p, x in structure.leaves(space[key])] for key in (ACHIEVED, DESIRED)
    )
    if achieved != desired:
        raise ConfigError(
            f"hindsight=True takes an {ACHIEVED} for a {DESIRED}, so {space[ACHIEVED]} must be shaped like "
            f"{space[DESIRED]}."
        )


def _method(env: Any, name: str) -> Callable[..., Any] | None:
    """Return a method of a wrapper, of what it wraps, or of a vector's first environment."""
    while env is not None and not hasattr(env, name):
        env = getattr(env, "env", None) or next(iter(getattr(env, "envs", ())), None)
    return getattr(env, name, None)


class _GoalFunction:
    """A function gets whole batches, if it then answers as it does for one goal at a time. Its `info` is empty."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._function, self._name = function, name
        self._batches = True
        self._trials_left = _COMPARED

    def __call__(self, achieved: Any, desired: Any, count: int) -> np.ndarray:
        if self._batches:
            with contextlib.suppress(Exception):  # If it cannot take one either, that is reported.
                found = np.asarray(self._function(achieved, desired, np.full(count, {})), float).reshape(
                    count
                )
                tried = np.linspace(0, count - 1, _COMPARED if self._trials_left else 0, dtype=int)
                self._trials_left = max(0, self._trials_left - 1)
                if all(np.isclose(found[n], self._one(achieved, desired, n), atol=1e-6) for n in tried):
                    return found
            self._batches = False
        return np.array([self._one(achieved, desired, n) for n in range(count)])

    def _one(self, achieved: Any, desired: Any, n: int) -> float:
        try:
            result = self._function(structure.member(achieved, n), structure.member(desired, n), {})
            if result is None:
                raise NotImplementedError("it returned None")
            return float(np.asarray(result).item())
        except Exception as error:
            raise EnvError(
                f"{self._name}({ACHIEVED}, {DESIRED}, info) failed: {error!r}. It must give one number from the two "
                "goals alone, since a replay buffer keeps no info."
            ) from error


class GoalRules:
    """It opens one more environment, to ask. `rewards` and `terminated` take two batches of goals, and their size."""

    def __init__(self, source: Source, seed: int) -> None:
        with making(EnvContext(0, seed, "probe")):
            self._env, self._release = source.make(1) if source.vectorized else source.make(), source.release
        reward, terminated = (_method(self._env, name) for name in ("compute_reward", "compute_terminated"))
        if reward is None:
            self.close()
            raise ConfigError(
                f"hindsight=True needs compute_reward({ACHIEVED}, {DESIRED}, info), and {source.name} has none."
            )
        self.rewards = _GoalFunction(reward, "compute_reward")
        self._ends = terminated and _GoalFunction(terminated, "compute_terminated")

    def terminated(self, achieved: Any, desired: Any, count: int) -> np.ndarray | None:
        """Return None if the environment has no rule, or only the stub of a base class."""
        try:
            return self._ends(achieved, desired, count) != 0 if self._ends else None
        except EnvError as error:
            if not isinstance(error.__cause__, NotImplementedError):
                raise
        self._ends = None
        return None

    def close(self) -> None:
        self._release(self._env)
