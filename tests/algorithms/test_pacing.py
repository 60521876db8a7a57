"""PPO's defaults that follow the run, and the settings that turn them off."""

import math
import tomllib

import gymnasium as gym
import numpy as np
import pytest

import sounder


class Aim(gym.Env):
    """The best action is the first observation. An episode is truncated after 60 steps."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (8,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def draw(self):
        self.seen = self.np_random.uniform(-0.5, 0.5, 8).astype(np.float32)
        return self.seen

    def step(self, action):
        self.time += 1
        reward = -abs(float(action[0] - self.seen[0]))
        return self.draw(), reward, False, self.time == 60, {}


def train(updates, *, model=None, out=None, **settings):
    algo = sounder.PPO(rollout=256, **settings)
    a_row_each = {"eval_every": 512, "eval_episodes": 1}
    options = {
        "envs": 2,
        "workers": 1,
        "model": model,
        "progress": False,
        "out": out,
    }
    return sounder.train(Aim, algo, steps=512 * updates, **options, **a_row_each)


def test_the_rate_holds_a_wide_networks_kl_near_its_aim():
    def largest_kl(**settings):
        run = train(8, model=sounder.Model(hidden=(256, 256)), lr=1e-2, **settings)
        return max(row["kl"] for row in run.metrics[3:])

    assert largest_kl(rate_kl=0.02) < 0.05 < 0.1 < largest_kl()


def test_the_rate_starts_low_doubles_at_most_and_goes_on_after_a_resume(tmp_path):
    train(2, out=tmp_path, lr=1e-3, rate_kl=math.inf)
    run = sounder.resume(tmp_path, env=Aim, steps=512 * 7, progress=False)
    assert [row["lr"] for row in run.metrics] == pytest.approx([1e-3 / n for n in (32, 16, 8, 4, 2, 1, 1)])


@pytest.mark.parametrize(("floor", "bonus"), [(0.1, 0.0), (math.exp(-0.7), 0.005), (2.0, 0.01)])
def test_the_bonus_sets_in_under_the_floor(floor, bonus):
    paced, fixed = train(1, deviation_floor=floor, saturation_penalty=0), train(1, entropy=bonus)
    assert paced.agent._policy.weights == pytest.approx(fixed.agent._policy.weights, abs=1e-6)


def test_settings_that_are_given_are_followed_as_they_stand(tmp_path):
    run = train(2, out=tmp_path, lr=3e-4, gamma=0.9, entropy=0.0, model=sounder.Model(log_std=-0.5))
    config = tomllib.loads((tmp_path / "config.toml").read_text())
    assert not any(
        map(config["algo"].get, ("rate_kl", "limit_horizon", "deviation_floor", "saturation_penalty"))
    )
    assert config["model"]["log_std"] == -0.5
    assert [row["lr"] for row in run.metrics] == pytest.approx([3e-4] * 2)


@pytest.mark.parametrize(("inputs", "epochs"), [(63, 10), (64, 2)])
def test_many_inputs_get_few_epochs(inputs, epochs, tmp_path):
    def wide():
        space = gym.spaces.Box(-1, 1, (inputs,))
        return gym.wrappers.TransformObservation(Aim(), lambda seen: np.resize(seen, inputs), space)

    sounder.train(wide, "ppo", steps=0, out=tmp_path, workers=1, progress=False)
    assert tomllib.loads((tmp_path / "config.toml").read_text())["algo"]["epochs"] == epochs


def test_a_subclass_that_only_calls_super_trains_as_ppo_does():
    class Same(sounder.PPO):
        def update(self, learner, batch):
            super().update(learner, batch)

    runs = [
        sounder.train(Aim, kind(rollout=64), steps=1024, workers=1, progress=False)
        for kind in (sounder.PPO, Same)
    ]
    assert np.array_equal(*(run.agent._policy.weights for run in runs))
