"""Ordinary environments, stepped one after another with as little Python around them as possible."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._envs import base
from sounder._envs.base import Envs, Placement
from sounder._envs.interface import MASK_KEY, Rollout
from sounder._envs.source import Source
from sounder._envs.structure import Malformed
from sounder.errors import ConfigError


def _mask_method(env: Any) -> Callable[[], Any] | None:
    try:
        method = (
            env.get_wrapper_attr("action_masks") if hasattr(env, "get_wrapper_attr") else env.action_masks
        )
    except AttributeError:
        return None
    return method if callable(method) else None


def _scalar(reward: Any) -> float:
    try:
        return float(np.asarray(reward.detach() if hasattr(reward, "detach") else reward).item())
    except (TypeError, ValueError):
        raise Malformed(f"the reward is {reward!r:.80}, not one number") from None


class EnvList(Envs):
    def __init__(self, source: Source, placement: Placement) -> None:
        super().__init__(source, placement)
        count = len(placement.indices)
        self.envs: list[Any] = [None] * count
        self._steps: list[Any] = [None] * count
        self._mask_methods: list[Any] = [None] * count
        self._ended: list[int] = []
        try:
            self._first = [self._open(n) for n in range(count)]
            env = self.envs[0]
            masked = self._mask_methods[0] is not None
            self.interface = base.describe(env.observation_space, env.action_space, *self._first[0], masked)
        except BaseException:
            self.close()
            raise
        layout = self.interface.observations
        plain = (
            isinstance(layout.space, spaces.Box) and len(layout.space.shape) == 1 and not self.interface.masks
        )
        self._plain_shape = layout.space.shape if plain else None
        self._columns = slice(0, layout.features)

    def begin(self, rollout: Rollout, row: int) -> None:
        for n, first in enumerate(self._first):
            self._write_first(rollout, row, n, first)
        self._first.clear()

    def step(self, rollout: Rollout, t: int, actions: np.ndarray, commands: np.ndarray) -> int:
        self.steps += 1
        features, rewards = rollout.features[t + 1, :, self._columns], rollout.rewards[t]
        plain_shape, outcome = self._plain_shape, base.RUNNING
        separate = self.interface.actions.separate(actions, commands)
        for n, step in enumerate(self._steps):  # Iterating an array ends in an exception, which is slow.
            try:
                result = step(separate[n])
                observation, reward, terminated, truncated, info = (
                    result if len(result) == 5 else base.from_old_api(result)
                )
                rewards[n] = reward if isinstance(reward, float) else _scalar(reward)
                if terminated or truncated:
                    rollout.terminated[t, n], rollout.truncated[t, n] = bool(terminated), not terminated
                    outcome = max(outcome, base.ENDED if terminated else base.TRUNCATED)
                    self._write(rollout, t + 1, n, observation, info, final=True)
                    if info:
                        self.infos.append(base.numbers_in(info))
                    self._ended.append(n)
                elif type(observation) is np.ndarray and observation.shape == plain_shape:
                    features[n] = observation
                else:
                    self._write(rollout, t + 1, n, observation, info)
            except Exception as error:
                self._discard(n, error)
                rewards[n], rollout.valid[t, n] = 0.0, False
                outcome = max(outcome, base.ENDED)
                self._ended.append(n)
        return outcome

    def reset(self, rollout: Rollout, t: int) -> None:
        for n in self._ended:
            if self.envs[n] is not None:
                try:
                    self._write(rollout, t + 1, n, *self._reset(self.envs[n]))
                except Exception as error:
                    self._discard(n, error)
            if self.envs[n] is None:
                self._write_first(rollout, t + 1, n, self._open(n))
            rollout.starts[t + 1, n] = True
        self._ended.clear()

    def reseed(self, seed: int) -> None:
        self._first.clear()
        for n, env in enumerate(self.envs):
            try:
                self._first.append(self._reset(env, seed + n))
            except Exception as error:
                raise self._blame(n, error) from None

    def close(self) -> None:
        while self.envs:
            base.close_quietly(self.envs.pop())

    def _open(self, n: int) -> tuple[Any, Any]:
        while True:
            try:
                env, seed = self._make(n)
                self._adopt(n, env)
                return self._reset(env, seed)
            except Exception as error:
                self._discard(n, error)

    def _discard(self, n: int, error: Exception) -> None:
        self._survive(n, error)
        base.close_quietly(self.envs[n])
        self.envs[n] = None

    def _write_first(self, rollout: Rollout, row: int, n: int, first: tuple[Any, Any]) -> None:
        try:
            self._write(rollout, row, n, *first)
        except Exception as error:
            raise self._blame(n, error) from None

    def _adopt(self, n: int, env: Any) -> None:
        if any(getattr(env, "unwrapped", env) is getattr(other, "unwrapped", other) for other in self.envs):
            raise ConfigError(
                f"{self.source.name} returned the same environment twice. It must make a new one."
            )
        self.envs[n] = env
        if hasattr(env, "single_action_space"):
            raise ConfigError(
                f"{self.source.name} is a vector environment. Pass sounder.Vectorized(lambda n: ...)."
            )
        self._steps[n], self._mask_methods[n] = self._watched(env.step), _mask_method(env)

    def _write(
        self, rollout: Rollout, row: int, n: int, observation: Any, info: Any, final: bool = False
    ) -> None:
        if type(observation) is np.ndarray and observation.shape == self._plain_shape:
            rollout.features[row, n, self._columns] = observation
            return
        interface = self.interface
        interface.observations.write(observation, rollout.features[row, n], rollout.pixels[row, n])
        if interface.masks == "method":
            rollout.masks[row, n] = interface.actions.flat_mask(self._mask_methods[n]())
        elif interface.masks:
            holder = info if interface.masks == "info" else observation
            if MASK_KEY not in holder and not final:
                raise Malformed(f"the {interface.masks} has no {MASK_KEY!r}, although the first one had")
            rollout.masks[row, n] = interface.actions.flat_mask(holder.get(MASK_KEY))
