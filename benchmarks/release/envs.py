"""Environments that cost almost nothing, so that a rate is the network's."""

from typing import Any

import gymnasium as gym
import numpy as np

_IMAGE = gym.spaces.Box(0, 255, (4, 42, 42), np.uint8)
_VECTOR = gym.spaces.Box(-1, 1, (8,), np.float32)
_LENGTH = 64


class Image(gym.Env):
    """Plays the same frames of noise in each episode, and pays for naming the parity of the step."""

    observation_space: gym.Space = _IMAGE
    action_space = gym.spaces.Discrete(4)

    def __init__(self) -> None:
        self.observation_space.seed(0)
        self._observations = [self.observation_space.sample() for _ in range(_LENGTH + 1)]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._time = 0
        return self._observations[0], {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self._time += 1
        return (
            self._observations[self._time],
            float(action == self._time % 2),
            self._time == _LENGTH,
            False,
            {},
        )


class ImageAndVector(Image):
    observation_space = gym.spaces.Dict(image=_IMAGE, vector=_VECTOR)
