"""Other libraries' running normalisers are switched off, or refused by name."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd
from toy_envs import Cue, Match
from toy_training import pinned, train, weights

import sounder
from sounder import ConfigError, Vectorized


def plain():
    """Its observations and rewards lie beyond the 10 at which normalised ones are clipped."""
    return wrappers.TransformReward(Cue(visible=True, offset=100.0), lambda reward: 50 * reward)


def clipped():
    env = NormalizeObservation(wrappers.FlattenObservation(plain()))
    env = NormalizeReward(wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), None))
    return wrappers.RecordEpisodeStatistics(wrappers.TransformReward(env, lambda x: np.clip(x, -10, 10)))


def around_a_vector(n):
    env = wrappers.vector.NormalizeObservation(SyncVectorEnv([plain] * n))
    return wrappers.vector.ClipReward(wrappers.vector.NormalizeReward(env), -10, 10)


class VecNormalize(VectorWrapper):
    """What Stable-Baselines3's has: a `venv`, statistics, and a switch for each."""

    def __init__(self, n):
        super().__init__(SyncVectorEnv([plain] * n))
        self.venv, self.obs_rms, self.ret_rms = self.env, RunningMeanStd(), RunningMeanStd()
        self.norm_obs = self.norm_reward = self.training = True

    def step(self, actions):
        observations, rewards, *rest = self.venv.step(actions)
        return observations - 100 * self.norm_obs, rewards / (50 if self.norm_reward else 1), *rest

    step.__module__ = "stable_baselines3.common.vec_env"


VECTOR = Vectorized(lambda n: VectorWrapper(SyncVectorEnv([plain] * n)))


@pytest.mark.parametrize(
    ("env", "twin"),
    [
        (lambda: NormalizeReward(NormalizeObservation(plain())), plain),
        (clipped, plain),
        (Vectorized(lambda n: SyncVectorEnv([clipped] * n)), plain),
        (Vectorized(around_a_vector), VECTOR),
        (Vectorized(VecNormalize), VECTOR),
    ],
)
def test_a_run_is_that_of_the_plain_environment_with_sounders_own_normalisation(env, twin, caplog):
    expected = train(twin, eval_every=128)
    without = pinned("ppo", normalize_observations=False, normalize_rewards=False)
    run = train(env, without, eval_env=env, eval_every=128)
    assert "is switched off" in caplog.text
    np.testing.assert_array_equal(weights(run.agent), weights(expected.agent))
    for column in ("return_mean", "eval_return"):
        assert run.metrics[-1][column] == expected.metrics[-1][column]
    assert sounder.evaluate(run.agent, env) == sounder.evaluate(run.agent, plain)


def test_an_image_is_an_image_again():
    def pictures():
        return Match(Box(0, 255, (12, 12, 1), np.uint8))

    agent = train(lambda: wrappers.TimeLimit(NormalizeObservation(pictures()), 5), steps=0).agent
    assert agent.observation_space == pictures().observation_space


def test_the_users_own_wrapper_is_left_as_it_came():
    env = around_a_vector(2)
    statistics = env.env.env.obs_rms
    train(env, steps=16, envs=None)
    assert (env.env.env.obs_rms, env.env.env.epsilon, env.wrapper.func(50)) == (statistics, 1e-8, 10)


def test_statistics_that_were_learnt_and_frozen_stay_unless_those_of_training_did_not():
    def frozen():
        env = NormalizeObservation(plain())
        env.obs_rms.mean, env.obs_rms.count, env.update_running_mean = np.float32([100, 100]), 1000, False
        return env

    seen = []
    run = train(frozen, steps=64, on_update=lambda update: seen.append(update.batch.observations.max()))
    assert seen == pytest.approx([1])
    beside_running, expected = (
        train(clipped, steps=1024, eval_env=env, eval_every=1024).metrics[-1] for env in (frozen, plain)
    )
    assert beside_running["eval_return"] == expected["eval_return"] == 50
    with pytest.warns(UserWarning, match="frozen statistics, and plain has none"):
        sounder.evaluate(run.agent, plain, episodes=1)
    with pytest.warns(UserWarning, match="learnt from plain observations.* frozen NormalizeObservation"):
        sounder.evaluate(train(plain, steps=0).agent, frozen, episodes=1)


def test_a_function_sees_what_the_wrapper_gives_and_is_scored_in_true_units():
    seen = []
    result = sounder.evaluate(lambda observation: seen.append(observation) or 0, clipped)
    assert (np.max(seen) < 10, set(result.returns)) == (True, {0, 50})


class Shaped(gym.Wrapper):
    def step(self, action):
        return super().step(action)


class Homemade(gym.ObservationWrapper):
    obs_rms = RunningMeanStd()

    def observation(self, observation):
        return observation - self.obs_rms.mean


class Welford(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.n, self.running_mean = 0, np.zeros(2)

    def observation(self, observation):
        self.n += 1
        self.running_mean += (observation - self.running_mean) / self.n
        return observation - self.running_mean


def test_a_mean_over_one_episode_is_part_of_the_environment():
    class Episodic(Welford):
        def reset(self, **options):
            self.n = 0
            return super().reset(**options)

    assert train(lambda: Episodic(plain()), steps=64).steps == 64


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("env", "words"),
    [
        (
            lambda: wrappers.TransformObservation(NormalizeObservation(plain()), np.tanh, None),
            "NormalizeObservation .* TransformObservation may rely",
        ),
        (lambda: Shaped(NormalizeReward(plain())), "NormalizeReward .* Shaped may rely"),
        (lambda: Homemade(plain()), "Homemade normalises observations"),
        (lambda: Welford(plain()), "Welford normalises observations"),
        (Vectorized(lambda n: AsyncVectorEnv([clipped] * n)), "AsyncVectorEnv has a NormalizeObservation"),
    ],
)
def test_a_job_that_cannot_be_taken_over_is_refused_by_name(env, words):
    with pytest.raises(ConfigError, match=words):
        train(env)
