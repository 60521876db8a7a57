"""`Simulation`: an environment made from a function that runs its own loop, and asks for each action."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from sounder._config import schema
from sounder._envs import bytecode, infos
from sounder._envs.source import name_of
from sounder._specs.interface import MASK_KEY
from sounder._specs.structure import Malformed
from sounder._specs.values import one_number
from sounder.errors import ConfigError, EnvError

_MOST_EMPTY_EPISODES = 1000
_NO_MASK: Any = object()
"""The default `mask`. An explicit None says more: that this call may have a mask another time."""


class Simulation(gymnasium.Env):
    """A Gymnasium environment in which each episode is one call of `function(decide, rng)`.

    The function runs its own loop. At any depth in it, `decide(observation, reward=0, mask=None, info=None,
    truncated=False)` returns an action. `reward` and `info` are of the time since the last call, and a reward from
    before the first action is added to that action's. `mask` has a flag for each option, or is a function that serves
    as `next_action_mask`, or a pair of both. `rng` is a seeded NumPy generator.

    The episode terminates when the function returns its last reward, a pair of that and an info, or None. A call with
    no decision in it is passed over. The episode is truncated after `max_steps` actions, or by `truncated=True`. Then,
    and at a `reset` or `close`, `decide` raises a `GeneratorExit`, so that the function's `finally` blocks run.
    """

    _episode: "_Episode | None" = None
    _first_mask: Any = _NO_MASK
    """The mask of the first decision that this environment ever had, which says what kind it gives."""
    _has_begun = False

    def __init__(
        self,
        function: Callable[..., Any],
        observation_space: gymnasium.Space,
        action_space: gymnasium.Space,
        max_steps: int | None = None,
    ) -> None:
        _require_ordinary(function)
        for name, space in (("observation_space", observation_space), ("action_space", action_space)):
            if not isinstance(space, gymnasium.Space):
                raise ConfigError(f"A Simulation's {name} must be a Gymnasium space, not {space!r:.80}.")
        self.func, self.observation_space, self.action_space = function, observation_space, action_space
        self.max_steps = None if max_steps is None else schema.read("max_steps", schema.integer(), max_steps)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.close()  # First, since a `finally` block may draw from the generator.
        super().reset(seed=seed)
        for _ in range(_MOST_EMPTY_EPISODES):
            self._episode = episode = _Episode(self.func, self.np_random, self.observation_space)
            observation, episode.unpaid, terminated, truncated, info = episode.advance(None, is_last=False)
            if not (terminated or truncated):
                if not self._has_begun:
                    self._has_begun, self._first_mask = True, episode.mask
                self._require_known_kind(episode.mask)
                return observation, info
        raise EnvError(
            f"{name_of(self.func)} ended {_MOST_EMPTY_EPISODES:,} times in a row with no action. It must call decide."
        )

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if (episode := self._episode) is None or episode.call.is_over:
            raise gymnasium.error.ResetNeeded("This Simulation has no episode under way. Call reset first.")
        episode.steps += 1
        result = episode.advance(action, is_last=episode.steps == self.max_steps)
        self._require_known_kind(episode.mask)
        return result

    def close(self) -> None:
        episode, self._episode = self._episode, None
        if episode:
            episode.call.unwind()

    @property
    def next_action_mask(self) -> Callable[[tuple[Any, ...]], Any]:
        """The function that `decide` was given as `mask`. It is there once a first decision has had one."""
        if not callable(self._first_mask):
            raise AttributeError("This Simulation has not been given a function as a mask.")
        return self._next_action_mask

    def may_give_masks(self) -> bool:
        """Return whether, by its first decision and its code, some steps may have a mask in their info."""
        if self._first_mask is not _NO_MASK:
            return not callable(self._first_mask)
        code = getattr(getattr(self.func, "func", self.func), "__code__", None)
        constants = (each for part in (bytecode.nested(code) if code else ()) for each in part.co_consts)
        return any(isinstance(keywords, tuple) and "mask" in keywords for keywords in constants)

    def __getstate__(self) -> dict[str, Any]:
        """A running function cannot be copied, so a copy needs a `reset`."""
        return {
            name: x for name, x in vars(self).items() if name not in ("_episode", "_first_mask", "_has_begun")
        }

    def __del__(self) -> None:
        self.close()

    def _next_action_mask(self, chosen: tuple[Any, ...]) -> Any:
        mask = self._episode and self._episode.mask
        return mask(chosen) if callable(mask) else None

    def _require_known_kind(self, mask: Any) -> None:
        if callable(mask) and not callable(self._first_mask):
            raise EnvError(
                f"{name_of(self.func)} gave a function as a mask only now, when the agent had been made without one. "
                "Give one to the first decide too. It may return None where every option is legal."
            )


class _Episode:
    """One call of the function. It does not refer to its `Simulation`, which can therefore be collected."""

    def __init__(
        self, function: Callable[..., Any], rng: np.random.Generator, space: gymnasium.Space
    ) -> None:
        from sounder._envs.suspension import SuspendableCall  # Other environments need not load greenlet.

        self._name, self._space = name_of(function), space
        self.call = SuspendableCall(functools.partial(_play, function, rng), self._name)
        self.steps, self.unpaid = 0, 0.0
        self.mask: Any = _NO_MASK
        self._observation: Any = None

    def advance(self, action: Any, is_last: bool) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Run to the next decision or to the end, and return what `step` does.

        Values are read here and not in `decide`, where the function's own `except` could hide what is wrong with them.
        """
        result = self.call.resume(action)
        try:
            if self.call.is_over:
                return self._ending(result)
            observation, reward, self.mask, info, truncated = result
            self._observation = _snapshot(self._space, observation)
            reward, info = self._paid("the reward", reward), _info(info)
        except Malformed as error:
            self.call.unwind()
            raise EnvError(f"In {self._name}, {error}.") from None
        if isinstance(self.mask, tuple | list) and len(self.mask) == 2 and callable(self.mask[1]):
            ordinary, self.mask = self.mask
            info |= {} if ordinary is None else {MASK_KEY: infos.kept(ordinary)}
        elif not (self.mask is _NO_MASK or self.mask is None or callable(self.mask)):
            info[MASK_KEY] = infos.kept(self.mask)
        if truncated := bool(truncated or is_last):
            self.mask = _frozen(self.mask) if callable(self.mask) else None
            self.call.unwind()
        return self._observation, reward, False, truncated, info

    def _ending(self, result: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Nothing follows the end, so the last observation stands in for the final one."""
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        reward, info = result if is_pair else (result, None)
        self.mask = None
        reward = self._paid("the result, which must be the last reward,", reward)
        return infos.kept(self._observation), reward, True, False, _info(info)

    def _paid(self, name: str, reward: Any) -> float:
        if type(reward) is not float:
            reward = 0.0 if reward is None else one_number(name, reward)
        reward, self.unpaid = reward + self.unpaid, 0.0
        return reward


def _play(function: Callable[..., Any], rng: np.random.Generator, pause: Callable[[Any], Any]) -> Any:
    def decide(
        observation: Any, reward: Any = 0.0, mask: Any = _NO_MASK, info: Any = None, truncated: bool = False
    ) -> Any:
        """Return the action for this observation. `reward` and `info` are of the time since the last call."""
        return pause((observation, reward, mask, info, truncated))

    return function(decide, rng)


def _frozen(mask: Callable[[tuple[Any, ...]], Any]) -> Callable[[tuple[Any, ...]], Any]:
    """Return a mask that outlives its simulator, and knows the first part's options, by which the future is valued."""
    first = None
    with contextlib.suppress(Exception):  # No action is taken here, so the function need not have an answer.
        first = infos.kept(mask(()))
    return lambda chosen: None if chosen else first


def _info(info: Any) -> dict[str, Any]:
    if info is None:
        return {}
    if type(info) is not dict and not isinstance(info, Mapping):
        raise Malformed(f"the info is {info!r:.80}, not a dict")
    return infos.kept(info)


def _snapshot(space: gymnasium.Space | None, observation: Any) -> Any:
    """Return an observation that the function cannot go on changing, with the real numbers of a `Box` as its array."""
    if type(space) is spaces.Box and space.dtype is not None and space.dtype.kind == "f":
        try:
            return np.array(observation, space.dtype)
        except (TypeError, ValueError, RuntimeError):  # Its reader says what is wrong with it.
            return observation
    if isinstance(space, spaces.Dict) and isinstance(observation, Mapping):
        return {key: _snapshot(space.spaces.get(key), part) for key, part in observation.items()}
    return infos.kept(observation)


def _require_ordinary(function: Any) -> None:
    if not callable(function):
        raise ConfigError(f"A Simulation takes a function of decide and rng, not {function!r:.80}.")
    kinds = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(is_kind(function) for is_kind in kinds):
        raise ConfigError(
            f"{name_of(function)} has yield or async, so a call does not run it. Give Simulation an ordinary function, "
            "which builds the model and runs it. The processes inside it may call decide."
        )
    try:
        with contextlib.suppress(ValueError):  # A function from an extension module may have no signature.
            inspect.signature(function).bind("decide", "rng")
    except TypeError as error:
        raise ConfigError(f"A Simulation calls {name_of(function)}(decide, rng): {error}.") from None
