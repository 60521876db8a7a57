"""Environments that copy themselves by calling their constructor again, as MuJoCo's and Box2D's do."""

import gymnasium as gym
from toy_envs import Endless


class Simulator(Endless, gym.utils.EzPickle):
    def __init__(self):
        Endless.__init__(self, limit=1)
        gym.utils.EzPickle.__init__(self)


class Engine:
    """Stands for native code, which cannot be copied."""

    power = 1.0

    def __reduce__(self):
        raise TypeError("cannot pickle 'Engine' object")


class Native(Simulator):
    def __init__(self):
        super().__init__()
        self.engine, self.closed = Engine(), False

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * self.engine.power, *rest

    def close(self):
        self.closed = True
