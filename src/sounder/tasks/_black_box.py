"""Minimising a function of which only the values at chosen points are seen."""

import math
from typing import Any

import gymnasium
import numpy as np

from sounder._config import schema
from sounder.errors import ConfigError

_RIPPLE_HEIGHT, _RIPPLE_FREQUENCY = 0.05, 10.0


class BlackBox(gymnasium.Env[np.ndarray, np.ndarray]):
    """Propose `budget` points of `[-1, 1]^dimensions` to minimise a function that is new in each episode.

    The function is a bowl with ripples, whose centre, height, orientation and steepness are random. Its value
    at the origin is known from the start.

    - Observation: the value at the last point, and the lowest so far. The points themselves are not shown:
      an agent needs memory, and its last action as an input.
    - Action: the next point, which is clipped to the box.
    - Reward: how far the lowest value fell.
    - `info["regret"]`: the lowest value so far above the true minimum. It is for scoring, not for the agent.
    """

    def __init__(self, dimensions: int = 2, budget: int = 20) -> None:
        self._dimensions = schema.read("dimensions", schema.integer(), dimensions)
        self._budget = schema.read("budget", schema.integer(), budget)
        # A point is at most 1.8 from the centre along each axis, and the steepest bowl is 1.5 z².
        highest = 1 + self._dimensions * (1.5 * 1.8**2 + 2 * _RIPPLE_HEIGHT)
        self.observation_space = gymnasium.spaces.Box(-1, highest, (2,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (self._dimensions,), np.float32)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        random, size = self.np_random, self._dimensions
        self._centre = random.uniform(-0.8, 0.8, size)
        self._rotation = np.linalg.qr(random.standard_normal((size, size))).Q
        self._steepness = random.uniform(0.5, 1.5, size).tolist()
        self._minimum = random.uniform(-1, 1)
        self._left = self._budget
        self._best = self._value(np.zeros(size))
        return np.array([self._best, self._best], np.float32), {"regret": self._best - self._minimum}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        point = np.minimum(np.maximum(action, -1.0), 1.0)
        if point.shape != self._centre.shape or math.isnan(value := self._value(point)):
            raise ConfigError(f"The action must be {self._dimensions} numbers, not {action!r}.")
        gain = max(self._best - value, 0.0)
        self._best = min(self._best, value)
        self._left -= 1
        info = {"regret": self._best - self._minimum}
        return np.array([value, self._best], np.float32), gain, self._left == 0, False, info

    def _value(self, point: np.ndarray) -> float:
        # Python's floats are faster than NumPy on so few numbers.
        offsets = self._rotation.dot(point - self._centre).tolist()
        return self._minimum + sum(
            steepness * offset * offset + _RIPPLE_HEIGHT * (1 - math.cos(_RIPPLE_FREQUENCY * offset))
            for steepness, offset in zip(self._steepness, offsets, strict=True)
        )
