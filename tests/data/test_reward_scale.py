"""One huge reward is forgotten; one that recurs is not."""

import numpy as np
import pytest
from toy_envs import Endless
from toy_training import pinned, train

import sounder
from sounder._data.normaliser import Moments


class Spiked(Endless):
    """The first environment pays -1e9 once."""

    def __init__(self, when):
        super().__init__(limit=5)
        self.left = when if sounder.env_context()[::2] == (0, "train") else 0

    def step(self, action):
        self.left -= 1
        self.reward = -1e9 if self.left == 0 else 1.0
        return super().step(action)


@pytest.mark.parametrize(("algo", "when"), [("ppo", 1), ("a3c", 100)])
def test_values_are_learnt_after_one_huge_reward(algo, when):
    agent = train(lambda: Spiked(when), pinned(algo), 24_000).agent
    assert agent.value([0]) == pytest.approx(10, abs=0.5)


def spreads(rewards):
    """After each chunk of 1,000 one-step episodes."""
    moments, found = Moments.empty(0), []
    for chunk in rewards.reshape(-1, 1000):
        moments.merge(Moments(1000, chunk.mean(keepdims=True), 1000 * chunk.var(keepdims=True), 1000))
        moments.forget_outliers()
        found.append(moments.reward_spread)
    return np.array(found)


def test_a_huge_reward_that_recurs_comes_to_set_the_scale():
    rewards = np.random.default_rng(0).standard_normal(1_000_000)
    rewards[::40_000] = 1e6
    np.testing.assert_allclose(spreads(rewards)[-500:], rewards.std(), rtol=0.25)


def test_a_rare_reward_among_zeros_is_not_forgotten():
    rewards = np.zeros(100_000)
    rewards[0] = 1e6
    assert spreads(rewards)[-1] == pytest.approx(rewards.std(), rel=1e-3)
