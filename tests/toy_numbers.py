"""Environments whose numbers try a user's module. A worker imports them without PyTorch."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

CENTRE = np.float32([100, -50])


class Far(gymnasium.Env):
    observation_space, action_space = Box(-np.inf, np.inf, (2,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action):
        return CENTRE + self.np_random.standard_normal(2, np.float32), float(action), False, False, {}


class Late(gymnasium.Env):
    """It shows zero, and `number` from the step `when` on."""

    observation_space, action_space = Box(-1e5, 1e5, (1,)), Discrete(2)

    def __init__(self, number=1.0, when=10):
        self.number, self.when = number, when

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.number * (self.time >= self.when)]), float(action), False, False, {}
