"""Recording gives the episodes that an evaluation plays."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import sounder


class Countdown(gym.Env):
    """It shows the time and the last dose. Stopping is legal from the third step, and the sixth is the last."""

    observation_space = Dict(time=Discrete(7), dose=Box(0, 400, (1,)))
    action_space = Dict(stop=Discrete(2), dose=Box(0, 400, (1,)))

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return {"time": 0, "dose": np.zeros(1)}, {"action_mask": np.int8([1, 0])}

    def step(self, action):
        self.time += 1
        seen, info = {"time": self.time, "dose": action["dose"]}, {"action_mask": np.int8([1, self.time > 1])}
        return seen, action["dose"][0], action["stop"] == 1, self.time == 6, info


def test_every_step_is_kept_with_its_mask_and_its_result():
    data = sounder.record("random", Countdown, steps=200)
    (read,) = data._encoded(data._interface)
    time, lasts = data.observations["time"], read.lengths.cumsum() - 1
    assert (len(data), data.action_space) == (200, Countdown.action_space)
    assert time.tolist() == [t for length in data.lengths for t in range(length)]
    assert (read.masks[:, 1] == (time > 1)).all()
    assert (read.terminated == data.actions["stop"][lasts]).all()
    np.testing.assert_allclose(data.rewards, data.actions["dose"][:, 0])
    finals = data._interface.observations.read(read.final_features, read.final_pixels)
    np.testing.assert_allclose(finals["dose"][:, 0], data.rewards[lasts])


@pytest.mark.parametrize("vectorised", [False, True])
def test_the_returns_are_those_of_evaluate(vectorised):
    agent = sounder.train("CartPole-v1", steps=0, workers=1, progress=False).agent
    env = (
        sounder.Vectorized(lambda n: gym.make_vec("CartPole-v1", n, "sync")) if vectorised else "CartPole-v1"
    )
    for player in (agent, lambda observation: int(observation[2] > 0)):
        settings = {"episodes": 19, "seed": 3, "deterministic": False}
        data = sounder.record(player, env, **settings)
        assert data.returns.tolist() == sounder.evaluate(player, env, **settings).returns
        (read,) = data._encoded(data._interface)
        assert (np.abs(read.final_features[:, 2]) > 0.2094).all()


def test_it_needs_a_limit_and_a_player():
    with pytest.raises(sounder.ConfigError, match="steps= or episodes="):
        sounder.record("random", "CartPole-v1")
    with pytest.raises(sounder.ConfigError, match="record takes an Agent"):
        sounder.record("runs/a", "CartPole-v1", steps=1)
