"""Vector environments in all three autoreset modes: Gymnasium's, ale-py's and EnvPool's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from sounder._envs import base
from sounder._envs.base import Envs, Placement
from sounder._envs.interface import MASK_KEY, Rollout
from sounder._envs.source import Source
from sounder._envs.structure import Malformed, member
from sounder.errors import ConfigError


def _autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute comes first, because `metadata` is often one dict shared by a whole class.
    declared = getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
    mode = AutoresetMode(getattr(getattr(env, "unwrapped", env), "autoreset_mode", declared))
    if mode is AutoresetMode.NEXT_STEP and type(env) in (SyncVectorEnv, AsyncVectorEnv):
        return AutoresetMode.DISABLED  # These can reset some of their members, so no step is spent on it.
    return mode


def _has_mask_method(env: Any) -> bool:
    inner = getattr(env, "unwrapped", env)
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return all(inner.call("has_wrapper_attr", "action_masks"))
    return callable(getattr(inner, "action_masks", None))


class EnvVector(Envs):
    env: Any = None

    def __init__(self, source: Source, placement: Placement) -> None:
        super().__init__(source, placement)
        self._count = len(placement.indices)
        self._ended = np.zeros(self._count, bool)
        try:
            self._latest = self._open()
            self._mode = _autoreset_mode(self.env)
            self.interface = base.describe(
                getattr(self.env, "single_observation_space", self.env.observation_space),
                getattr(self.env, "single_action_space", self.env.action_space),
                *self._latest,
                _has_mask_method(self.env),
            )
        except BaseException:
            self.close()
            raise

    def begin(self, rollout: Rollout, row: int) -> None:
        try:
            self._write(rollout, row, *self._latest)
        except Exception as error:
            raise self._blame(None, error) from None

    def step(self, rollout: Rollout, t: int, actions: np.ndarray, commands: np.ndarray) -> int:
        self.steps += 1
        try:
            return self._step(rollout, t, self.interface.actions.batched(actions, commands))
        except Exception as error:
            self._discard(error)
            rollout.valid[t], rollout.rewards[t] = False, 0.0
            return base.ENDED

    def reset(self, rollout: Rollout, t: int) -> None:
        if self.env is not None:
            try:
                self._start_episodes(rollout, t + 1)
            except Exception as error:
                self._discard(error)
                rollout.valid[t] &= self._ended  # The others' episodes are lost with it.
        if self.env is None:
            self._latest = self._open()
            self.begin(rollout, t + 1)
            rollout.starts[t + 1] = True

    def reseed(self, seed: int) -> None:
        try:
            self._latest = self._reset_all(seed)
        except Exception as error:
            raise self._blame(None, error) from None

    def close(self) -> None:
        base.close_quietly(self.env)
        self.env = None

    def _open(self) -> tuple[Any, Any]:
        while True:
            try:
                self.env, seed = self._make(0, self._count)
                made = len(self.env) if hasattr(self.env, "__len__") else getattr(self.env, "num_envs", None)
                if made != self._count:
                    raise ConfigError(
                        f"Vectorized's make({self._count}) must return a vector of {self._count} environments, "
                        f"not {self.env!r:.80}."
                    )
                self._step_all = self._watched(self.env.step)
                return self._reset_all(seed)
            except Exception as error:
                self._discard(error)

    def _reset_all(self, seed: int) -> tuple[Any, Any]:
        self._idle = np.zeros(self._count, bool)  # Their next step only resets them.
        self._lives = (
            np.zeros(self._count, int) if self.source.atari and self.source.atari.episodic_life else None
        )
        # EnvPool takes its seed when it is made, and warns about any other.
        return self._reset(self.env, None if hasattr(self.env, "all_env_ids") else seed)

    def _discard(self, error: Exception) -> None:
        self._survive(None, error)
        self.close()

    def _step(self, rollout: Rollout, t: int, actions: Any) -> int:
        observation, rewards, terminated, truncated, info = self._step_all(actions)
        if np.size(rewards) != self._count:
            raise Malformed(f"the rewards have shape {np.shape(rewards)}, not ({self._count},)")
        rollout.rewards[t] = np.ravel(rewards)
        self._latest = observation, info
        self._write(rollout, t + 1, observation, info)
        rollout.terminated[t], rollout.starts[t + 1] = terminated, self._idle
        ended = self._ended = np.logical_or(terminated, truncated)
        if self._lives is not None:
            rollout.terminated[t] |= (info["lives"] < self._lives) & ~ended
            self._lives = np.where(ended, 0, info["lives"])
        if not ended.any():
            self._idle = ended
            return base.RUNNING
        cut = rollout.truncated[t] = ended & ~rollout.terminated[t]
        if info and not self.source.atari:
            self._note_infos(info)
        if not cut.any():
            return base.ENDED
        if self._mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                raise Malformed("an episode was truncated, but info has no 'final_obs' to bootstrap from")
            for n in np.flatnonzero(cut).tolist():
                final = member(info["final_obs"], n)
                self.interface.observations.write(final, rollout.features[t + 1, n], rollout.pixels[t + 1, n])
                holder = (
                    final if self.interface.masks == "observation" else member(info.get("final_info", {}), n)
                )
                if self.interface.masks:
                    rollout.masks[t + 1, n] = self.interface.actions.flat_mask(holder.get(MASK_KEY))
        return base.TRUNCATED

    def _start_episodes(self, rollout: Rollout, row: int) -> None:
        ended = self._ended
        rollout.starts[row] |= ended
        if self._mode is AutoresetMode.NEXT_STEP:
            self._idle, rollout.valid[row] = ended, ~ended
        elif self._mode is AutoresetMode.SAME_STEP:
            self._write(rollout, row, *self._latest)
        else:
            kept = [
                (array, array[~ended])
                for array in (rollout.features[row], rollout.pixels[row], rollout.masks[row])
            ]
            self._write(rollout, row, *self._reset(self.env, options={"reset_mask": ended.copy()}))
            for array, running in kept:
                array[~ended] = running

    def _note_infos(self, info: Mapping[str, Any]) -> None:
        final = info.get("final_info", info)
        columns = {key: value for key, value in final.items() if np.shape(value) == (self._count,)}
        for n in np.flatnonzero(self._ended):
            own = {key: value[n] for key, value in columns.items() if columns.get(f"_{key}", self._ended)[n]}
            self.infos.append(base.numbers_in(own))

    def _write(self, rollout: Rollout, row: int, observation: Any, info: Any) -> None:
        interface = self.interface
        interface.observations.write(observation, rollout.features[row], rollout.pixels[row])
        if not interface.masks:
            return
        if interface.masks == "method":
            inner = getattr(self.env, "unwrapped", self.env)
            masks = list(inner.call("action_masks")) if hasattr(inner, "call") else inner.action_masks()
        else:
            masks = (info if interface.masks == "info" else observation).get(MASK_KEY)
        if isinstance(masks, np.ndarray) and masks.shape == rollout.masks[row].shape:
            rollout.masks[row] = masks
        else:
            for n in range(self._count):
                rollout.masks[row, n] = interface.actions.flat_mask(
                    None if masks is None else member(masks, n)
                )
