import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_envs import Endless, Walk
from toy_training import ONE_OF_EACH_SCHEME, train, weights

import sounder
from sounder import ConfigError, EnvError


class Whole(Walk):
    """Rewards of 0 or 1, which every type can hold."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, float(reward > 0), *rest


@pytest.fixture(scope="module")
def clean():
    return weights(train(Whole).agent)


@pytest.mark.parametrize(
    "convert",
    [
        int,
        bool,
        np.float32,
        np.int8,
        np.bool_,
        lambda r: np.array([r]),
        torch.tensor,
        lambda r: torch.tensor([r]),
    ],
)
def test_a_reward_of_any_type_trains_as_a_float(convert, clean):
    run = train(lambda: gym.wrappers.TransformReward(Whole(), convert))
    np.testing.assert_array_equal(weights(run.agent), clean)


@pytest.mark.parametrize("convert", [np.ndarray.tolist, tuple, torch.tensor, np.float64])
def test_an_observation_of_any_type_trains_as_an_array(convert, clean):
    run = train(lambda: gym.wrappers.TransformObservation(Whole(), convert, None))
    np.testing.assert_array_equal(weights(run.agent), clean)


def test_an_environment_may_reuse_its_observation_array(clean):
    class Reusing(Whole):
        def __init__(self):
            super().__init__()
            self.array = np.zeros(3, np.float32)

        def observe(self):
            self.array[:] = super().observe()
            return self.array

    np.testing.assert_array_equal(weights(train(Reusing).agent), clean)


def test_the_old_gym_api_trains_as_the_new(clean):
    class Old:
        observation_space, action_space = Whole.observation_space, Whole.action_space

        def __init__(self):
            self.env, self.next_seed = Whole(), None

        def seed(self, seed):
            self.next_seed = seed

        def reset(self):
            seed, self.next_seed = self.next_seed, None
            return self.env.reset(seed=seed)[0]

        def step(self, action):
            observation, reward, terminated, truncated, _ = self.env.step(action)
            return observation, reward, terminated or truncated, {"TimeLimit.truncated": not terminated}

    np.testing.assert_array_equal(weights(train(Old).agent), clean)


def test_every_way_to_name_an_environment_trains_alike(clean, tmp_path):
    (tmp_path / "whole_task.py").write_text(
        "import gymnasium, toy_envs\n"
        "def make(cut=9):\n"
        "    return gymnasium.wrappers.TransformReward(toy_envs.Walk(), lambda r: float(r > cut))\n"
    )
    np.testing.assert_array_equal(weights(train(Whole()).agent), clean)
    from_file = train(f"{tmp_path}/whole_task.py:make", env_kwargs={"cut": 0})
    np.testing.assert_array_equal(weights(from_file.agent), clean)
    np.testing.assert_array_equal(weights(train("toy_envs:Walk").agent), weights(train(Walk).agent))


def test_an_environment_registered_in_a_function_reaches_the_workers():
    class Local(Endless): ...

    gym.register("Local-v0", Local, max_episode_steps=4, kwargs={"reward": 2.0})
    try:
        assert train("Local-v0", workers=2).metrics[-1]["return_mean"] == 8
    finally:
        del gym.registry["Local-v0"]


@pytest.mark.parametrize("algo", ONE_OF_EACH_SCHEME)
@pytest.mark.parametrize(
    ("observation", "reward", "ends", "message"),
    [
        (np.float32([np.nan]), 1.0, False, "observation holds nan at index 0"),
        (np.float32([np.inf]), 1.0, True, "observation holds inf at index 0"),
        (np.float32([0, 0]), 1.0, False, r"observation has shape \(2,\)"),
        (None, 1.0, False, "observation is .*not numbers"),
        (np.float32([0]), np.nan, False, "the reward is nan"),
        (np.float32([0]), -np.inf, True, "the reward is -inf"),
        (np.float32([0]), None, False, "the reward is None"),
    ],
)
def test_bad_data_is_named_and_leaves_the_weights_intact(observation, reward, ends, message, algo, tmp_path):
    class Faulty(Endless):
        def __init__(self):
            super().__init__()
            self.index = sounder.env_context().index

        def step(self, action):
            result = super().step(action)
            return (observation, reward, ends, False, {}) if (self.index, self.t) == (5, 20) else result

    with pytest.raises(EnvError, match=rf"Environment 5 of Faulty \(worker 0, step 20\): {message}"):
        train(Faulty, algo, 1000, out=tmp_path)
    assert np.isfinite(sounder.load(tmp_path).value([0]))


def test_environments_know_their_place_and_are_all_closed():
    opened, closed = [], []

    class Placed(Endless):
        def __init__(self):
            super().__init__(limit=2)
            opened.append(context := sounder.env_context())
            self.context = context

        def close(self):
            closed.append(self.context)

    train(Placed, "a3c", envs=3, eval_every=100)
    assert sorted((c.role, c.index) for c in opened) == [
        ("eval", 0),
        ("probe", 0),
        *(("train", n) for n in range(3)),
    ]
    assert len({context.seed for context in opened}) == 5
    assert sorted(closed) == sorted(opened)
    assert sounder.env_context().role == "direct"


def test_numbers_in_the_last_info_become_metrics():
    class Informative(Endless):
        def step(self, action):
            return *super().step(action)[:4], {"success": self.t == 3, "name": "text"}

    row = train(lambda: Informative(limit=3)).metrics[-1]
    assert row["info/success"] == 1
    assert "info/name" not in row


def test_a_function_must_make_a_new_environment_each_time():
    env = Walk()
    with pytest.raises(ConfigError, match="same environment twice"):
        train(lambda: env)
    with pytest.raises(ConfigError, match="not an environment"):
        train(lambda: None)
