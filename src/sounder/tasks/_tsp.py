"""The travelling salesman problem, one city at a time."""

import math
from typing import Any

import gymnasium
import numpy as np

from sounder._config import schema
from sounder.errors import ConfigError

_VISITED, _CURRENT = 2, 3


class TSP(gymnasium.Env[np.ndarray, Any]):
    """Build a short round trip from city 0 through `cities` random points of the unit square.

    - Observation `[city, 4]`: x, y, 1 if visited, 1 if the salesman is there.
    - Action: the next city. `info["action_mask"]` marks those not yet visited.
    - Reward: minus the distance travelled, which on the last step includes the way home. So the return is
      minus the tour's length. Choosing a visited city ends the episode, at a cost that no tour exceeds.

    `reset(options={"cities": points})` poses a given instance.
    """

    def __init__(self, cities: int = 20) -> None:
        self._count = schema.read("cities", schema.integer(2), cities)
        self.observation_space = gymnasium.spaces.Box(0, 1, (self._count, 4), np.float32)
        self.action_space = gymnasium.spaces.Discrete(self._count)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if options and "cities" in options:
            points = np.asarray(options["cities"], np.float32)
            if points.shape != (self._count, 2) or not ((points >= 0) & (points <= 1)).all():
                raise ConfigError(f"cities must be {self._count} pairs of coordinates from 0 to 1.")
        else:
            points = self.np_random.random((self._count, 2), np.float32)
        self._points = points.tolist()
        self._table = np.zeros((self._count, 4), np.float32)
        self._table[:, :2] = points
        self._table[0, _VISITED:] = 1
        self._open = np.ones(self._count, np.int8)
        self._open[0] = 0
        self._current, self._legs_left = 0, self._count
        return self._table.copy(), {"action_mask": self._open.copy()}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        city = int(action)
        if not 0 <= city < self._count:
            raise ConfigError(f"The action must be a city from 0 to {self._count - 1}, not {action}.")
        if self._open[city]:
            cost = math.dist(self._points[self._current], self._points[city])
            self._table[self._current, _CURRENT] = self._open[city] = 0
            self._table[city, _VISITED] = self._table[city, _CURRENT] = 1
            self._current, self._legs_left = city, self._legs_left - 1
            if done := self._legs_left == 1:
                cost += math.dist(self._points[city], self._points[0])
                self._open[0] = 1  # A mask always allows something.
        else:
            cost, done = math.sqrt(2) * self._legs_left, True
        return self._table.copy(), -cost, done, False, {"action_mask": self._open.copy()}
