"""A task with known answers, in a file that is not on the workers' import path."""

import json
import os
import random
from pathlib import Path

import gymnasium as gym
import numpy as np

import sounder

LENGTH = 4
LAST_STEPS, ENDLESS = (LENGTH - 1, LENGTH), LENGTH + 1


class Tiny(gym.Env):
    """Even environments pay 1 on the last of LENGTH steps, for naming a cue.

    Odd ones pay 1 a step until they are cut off. Each writes its first random numbers to `folder`.
    """

    observation_space = gym.spaces.Discrete(ENDLESS + 1)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, folder):
        self.context, self.folder, self.steps = sounder.env_context(), Path(folder), None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return ENDLESS * (self.context.index % 2), {}

    def step(self, action):
        if self.folder and self.context.role == "train":
            draws = [os.getpid(), self.np_random.random(), np.random.random(), random.random()]
            (self.folder / f"{self.context.index}.json").write_text(json.dumps(draws))
            self.folder = None
        self.steps += 1
        if self.context.index % 2:
            return ENDLESS, 1.0, False, self.steps == 5, {}
        if self.steps == LENGTH:
            return 0, float(action == self.cue), True, False, {}
        self.cue = int(self.np_random.integers(2))
        return LAST_STEPS[self.cue] if self.steps == LENGTH - 1 else self.steps, 0.0, False, False, {}
