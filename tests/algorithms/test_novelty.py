"""The bonus for rare observations."""

import collections

import gymnasium as gym
import numpy as np
import pytest

import sounder
from sounder._algorithms.novelty import rarity


class Corridor(gym.Env):
    """One action of three leads on, and the others lead back. Every step pays `wage`, and the far end pays 1."""

    observation_space, action_space = gym.spaces.Discrete(16), gym.spaces.Discrete(3)

    def __init__(self, wage=0.0):
        self.wage = wage

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        self.place = max(self.place + (1 if action == self.place % 3 else -1), 0)
        return self.place, self.wage + (self.place == 15), self.place == 15, self.time == 30, {}


def train(steps, env=Corridor, env_kwargs=None, **settings):
    return sounder.train(
        env, sounder.PPO(**settings), steps=steps, env_kwargs=env_kwargs, workers=1, seed=0, progress=False
    )


@pytest.mark.parametrize("seed", range(5))
def test_rarity_is_the_inverse_root_of_a_count_in_any_units(seed):
    rng = np.random.default_rng(seed)
    rows = np.c_[rng.integers(3, size=(200, 3)), np.ones(200)]
    counts = collections.Counter(map(tuple, rows))
    expected = np.array([counts[tuple(row)] ** -0.5 for row in rows])
    for unit in (1, 1e-20, -1e38):
        assert rarity((rows * unit).astype(np.float32)) == pytest.approx(expected - expected.mean())


def test_observations_that_are_all_alike_get_no_bonus():
    assert rarity(np.ones((9, 2), np.float32)) == pytest.approx(0)


def test_it_finds_a_reward_that_chance_does_not():
    assert train(30_000).metrics[-1]["return_mean"] > 0.9


def test_an_entropy_of_the_users_own_turns_it_off():
    assert train(30_000, entropy=0.0).metrics[-1]["return_mean"] == 0


def test_it_changes_nothing_where_there_are_rewards():
    on, off = (train(2048, env_kwargs={"wage": -0.1}, novelty=weight) for weight in (1, 0))
    assert np.array_equal(on.agent._policy.weights, off.agent._policy.weights)


def test_it_is_refused_for_images_alone():
    class Screen(Corridor):
        observation_space = gym.spaces.Box(0, 255, (1, 42, 42), np.uint8)

        def reset(self, **named):
            return self.observation_space.sample(), super().reset(**named)[1]

    with pytest.raises(sounder.ConfigError, match="novelty does not compare images"):
        train(8, Screen, novelty=0.1)
