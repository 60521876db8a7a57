"""Tasks that cannot be solved without memory."""

from typing import Any

import gymnasium
import numpy as np


class Recall(gymnasium.Env):
    """Shows one of two cues, then nothing for ten steps, and pays 1 for naming it. Chance is 0.5."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,))
    action_space = gymnasium.spaces.Discrete(2)
    delay = 10

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(2)), 0
        return np.array([self._cue == 0, self._cue == 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._time += 1
        over = self._time > self.delay + 1
        asking = np.array([0, 0, self._time == self.delay + 1], np.float32)
        return asking, float(over and action == self._cue), over, False, {}


def blind_cartpole() -> gymnasium.Env:
    """CartPole with its two velocities hidden."""
    env = gymnasium.make("CartPole-v1", disable_env_checker=True)
    space: Any = env.observation_space
    positions = gymnasium.spaces.Box(space.low[::2], space.high[::2])
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation[::2], positions)
