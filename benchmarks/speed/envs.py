"""Environments of the speed benchmark. Peers import this too, so it needs only Gymnasium."""

import functools
import time
from typing import Any

import gymnasium as gym
import numpy as np

HIDDEN_VELOCITIES = "CartPole-v1 without velocities"
NUMPY_VECTOR = "CartPole-v1, NumPy vector version"


def make(name: str) -> gym.Env:
    """A stock Gymnasium environment by id, or HIDDEN_VELOCITIES."""
    if name != HIDDEN_VELOCITIES:
        return gym.make(name)
    positions = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    return gym.wrappers.TransformObservation(gym.make("CartPole-v1"), lambda state: state[::2], positions)


class Sleeping(gym.Wrapper):
    """CartPole behind a simulator that keeps the caller waiting for `seconds` a step."""

    def __init__(self, seconds: float) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self._seconds)
        return self.env.step(action)


def step_only(name: str, envs: int, seconds: float, start: float) -> float:
    """Steps a second of a SyncVectorEnv under actions drawn beforehand, from the time of day `start` on."""
    vector = gym.vector.SyncVectorEnv([functools.partial(make, name)] * envs)
    vector.reset(seed=0)
    vector.action_space.seed(0)
    actions = [vector.action_space.sample() for _ in range(100)]
    time.sleep(max(0, start - time.time()))
    steps, begun = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - begun) < seconds:
        for action in actions:
            vector.step(action)
        steps += len(actions) * envs
    return steps / elapsed
