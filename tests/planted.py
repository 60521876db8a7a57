"""Small environments and modules, each healthy until a fault is planted in it."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import sounder


class Sign(gym.Env):
    """Reward 1 for naming the sign of the first observation, in episodes that are cut at `length` steps."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=10, observation_scale=1.0, reward=lambda right, steps: float(right)):
        self.length, self.observation_scale, self.reward = length, observation_scale, reward
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        reward = self.reward(action == (self.state[0] > 0), self.steps)
        return self.observe(), reward, False, self.t == self.length, {}

    def draw(self):
        return self.np_random.standard_normal(2, np.float32)

    def observe(self):
        self.state = self.draw()
        return self.state * np.float32(self.observation_scale)


class OwnSeed(Sign):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def draw(self):
        return self.generator.standard_normal(2, np.float32)


class Blind(Sign):
    """The observation has nothing to do with the reward."""

    def observe(self):
        super().observe()
        return self.draw()


class Glitch(Sign):
    """One observation is huge."""

    def observe(self):
        return super().observe() + np.float32([1e9 * (self.steps == 1), 0])


class Centre(Sign):
    """The best action is 0, and the bounds are equally bad."""

    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(0)
        return observation, -abs(float(action[0])), terminated, truncated, info


class Slow(Sign):
    """The first environment takes `seconds` over each step, `after` so many."""

    def __init__(self, seconds, after=0):
        super().__init__()
        self.after = after
        self.seconds = seconds * (sounder.env_context()[::2] == (0, "train"))

    def step(self, action):
        if self.seconds and self.steps >= self.after:
            time.sleep(self.seconds)
        return super().step(action)


def encoder_with(layer):
    def make(space):
        from torch import nn

        return nn.Sequential(nn.Linear(2, 8), layer(nn))

    return sounder.Model(encoder=make, hidden=(8,))
