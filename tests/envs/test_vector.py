import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from toy_envs import Endless, MaskedCue, Match, Walk
from toy_training import ONE_OF_EACH_SCHEME, batches_of, joined, pinned, small, train, weights

import sounder
from sounder import ConfigError, EnvError, Vectorized

FIELDS = ("observations", "actions", "rewards", "terminated", "truncated", "log_probs", "values")


def vectorized(make, mode, wrap=lambda env: env):
    return Vectorized(lambda n: wrap(SyncVectorEnv([make] * n, autoreset_mode=mode)))


def wrapped_next_step(make):
    """A wrapper cannot be asked to reset only some members, so a step is spent on each reset."""
    return vectorized(make, AutoresetMode.NEXT_STEP, VectorWrapper)


class Pool:
    """EnvPool's Gymnasium interface: single spaces, a length, next-step resets, a seed given when made."""

    def __init__(self, make, n):
        self._env = SyncVectorEnv([make] * n)
        self._env.reset(seed=sounder.env_context().seed)
        self.observation_space = self._env.single_observation_space
        self.action_space = self._env.single_action_space
        self.all_env_ids = np.arange(n, dtype=np.int32)

    def __len__(self):
        return len(self.all_env_ids)

    def reset(self, env_id=None):
        return self._env.reset()[0], self._info()

    def step(self, action, env_id=None):
        observation, reward, terminated, truncated, _ = self._env.step(action)
        return observation, reward.astype(np.float32), terminated, truncated, self._info()

    def _info(self):
        return {"env_id": self.all_env_ids, "players": {"env_id": self.all_env_ids}}


@pytest.mark.parametrize("make", [Walk, MaskedCue])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_trains_to_the_same_weights_as_a_list(mode, make):
    model = small(memory="lstm", feedback=True)
    plain, vector = (train(env, model=model) for env in (make, vectorized(make, mode)))
    np.testing.assert_array_equal(weights(vector.agent), weights(plain.agent))
    assert vector.metrics[-1]["return_mean"] == plain.metrics[-1]["return_mean"]


@pytest.mark.parametrize("memory", [None, "lstm"])
def test_the_step_that_only_resets_is_left_out(memory):
    frozen = pinned("ppo", lr=0, normalize_observations=False, normalize_rewards=False)
    model = small(memory=memory, feedback=True)
    plain, vector = (batches_of(env, frozen, 512, model=model) for env in (Walk, wrapped_next_step(Walk)))
    valid = joined(vector, "valid")
    assert 0.1 < (~valid).mean() < 0.4
    for field in FIELDS:
        for n in range(8):
            found, expected = joined(vector, field)[valid[:, n], n], joined(plain, field)[:, n]
            np.testing.assert_array_equal(found[:40], expected[:40], err_msg=field)


@pytest.mark.parametrize("algo", [*ONE_OF_EACH_SCHEME, "nstep-q"])
@pytest.mark.parametrize(
    "vector",
    [wrapped_next_step, lambda make: Vectorized(lambda n: Pool(make, n))],
    ids=["wrapped", "envpool"],
)
def test_next_step_environments_bootstrap_and_count_whole_episodes(vector, algo):
    env = vector(lambda: Endless(limit=5))
    run = train(env, algo, 10_000)
    assert run.agent.value([0]) == pytest.approx(10, abs=0.5)
    assert (run.metrics[-1]["return_mean"], run.metrics[-1]["length_mean"]) == (5, 5)
    assert sounder.evaluate(run.agent, env, episodes=20).lengths == [5] * 20


def test_gymnasiums_numpy_cartpole_is_learnt():
    env = Vectorized(lambda n: gym.make_vec("CartPole-v1", n, vectorization_mode="vector_entry_point"))
    run = train(env, pinned("ppo", gamma=0.98, rollout=32, minibatch=256, epochs=4), 30_000, envs=32)
    assert run.metrics[-1]["return_mean"] == run.metrics[-1]["length_mean"]
    assert sounder.evaluate(run.agent, "CartPole-v1", episodes=3).mean > 200


@pytest.mark.parametrize("mode", AutoresetMode)
def test_nested_spaces_in_a_vector(mode):
    spaces = Dict(a=Discrete(3, start=1), b=gym.spaces.Tuple([Discrete(2)])), Dict(c=Discrete(3, start=-1))
    agent = train(vectorized(lambda: Match(*spaces), mode), steps=1000).agent
    assert Match(*spaces).worst_score(agent) == 1


def test_evaluation_gives_the_same_episodes_as_a_list():
    class Timeless(Walk):
        def observe(self):
            return super().observe() * np.float32([1, 1, 0])

    agent = train(Timeless).agent
    expected = sounder.evaluate(agent, Timeless, episodes=21, seed=5)
    for env in (wrapped_next_step(Timeless), *(vectorized(Timeless, mode) for mode in AutoresetMode)):
        assert sounder.evaluate(agent, env, episodes=21, seed=5) == expected


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match=r"Pass sounder\.Vectorized"):
        train(lambda: SyncVectorEnv([Walk] * 2))
    with pytest.raises(ConfigError, match=r"make\(1\) must return a vector of 1"):
        train(Vectorized(lambda n: SyncVectorEnv([Walk] * 3)))
    with pytest.raises(ConfigError, match="function of the number"):
        Vectorized(SyncVectorEnv([Walk]))


def test_a_same_step_environment_must_give_the_final_observation():
    class Forgetful(VectorWrapper):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    with pytest.raises(EnvError, match="final_obs"):
        train(vectorized(lambda: Endless(3), AutoresetMode.SAME_STEP, Forgetful))
