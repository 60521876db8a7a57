"""A time limit is bootstrapped by the same weights as every other step."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from toy_training import small, train

import sounder


class Clock(gym.Env):
    """Shows its step, whatever is done, until a time limit."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, limit, shape):
        self.limit = limit
        self.observation_space = gym.spaces.Box(0, 255, shape, np.uint8)

    def show(self, t):
        shape = self.observation_space.shape
        return np.full(shape, t * (40 if len(shape) > 1 else 1), np.uint8)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.show(0), {}

    def step(self, action):
        self.t += 1
        return self.show(self.t), 1.0, False, self.t == self.limit, {}


@pytest.mark.parametrize(
    ("limit", "shape", "memory", "vector"),
    [(3, (1,), None, False), (3, (1,), "gru", False), (3, (1,), None, True), (4, (180, 180), None, False)],
)
def test_recomputed_returns_use_the_present_value_of_the_final_observation(limit, shape, memory, vector):
    seen = {}

    @dataclass(frozen=True, kw_only=True)
    class Twice(sounder.Algorithm):
        def update(self, learner, batch):
            learner.estimate(batch, gae_lambda=0, normalize=False)
            seen["before"] = batch.returns[batch.truncated]
            learner.epoch(batch, sounder.Loss(None), minibatch=16, repeats=5)
            learner.estimate(batch, gae_lambda=0, normalize=False, values=learner.predict(batch).values)
            seen["after"] = batch.returns[batch.truncated]

    def make_vector(count):
        return gym.vector.SyncVectorEnv([lambda: Clock(limit, shape)] * count, autoreset_mode="SameStep")

    env = Clock(limit, shape)
    algo = Twice(rollout=8, gamma=0.9, lr=3e-3, normalize_observations=False, normalize_rewards=False)
    source = sounder.Vectorized(make_vector) if vector else env
    agent = train(source, algo, 16, envs=2, model=small(memory=memory)).agent
    for t in range(limit):
        agent.act(env.show(t))
    assert len(seen["after"]) == 4
    np.testing.assert_allclose(seen["after"], 1 + 0.9 * agent.value(env.show(limit)), rtol=1e-4)
    assert np.abs(seen["after"] - seen["before"]).min() > 0.01
