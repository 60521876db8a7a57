import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate
from toy_envs import Endless, MaskedCue, Match, Walk
from toy_training import batches_of, joined, pinned, small, train, weights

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


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "impala", "nstep-q"])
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
    with pytest.raises(ConfigError, match="always holds 3 environments, so envs=8 cannot be"):
        train(Vectorized(lambda n: SyncVectorEnv([Walk] * 3)))
    with pytest.raises(ConfigError, match="function of the number"):
        Vectorized(SyncVectorEnv([Walk]))


def test_a_same_step_environment_must_give_the_final_observation():
    class Forgetful(VectorWrapper):
        def step(self, actions):
            return *super().step(actions)[:4], {}

    with pytest.raises(EnvError, match="final_obs"):
        train(vectorized(lambda: Endless(3), AutoresetMode.SAME_STEP, Forgetful))


class Baselines:
    """Stable-Baselines3's `VecEnv`: four values from `step`, infos as a list, and what `reset` said kept aside."""

    def __init__(self, make, n):
        self.envs, self.num_envs = [make() for _ in range(n)], n
        self.observation_space, self.action_space = self.envs[0].observation_space, self.envs[0].action_space

    def seed(self, seed):
        self.first_seed = seed

    def reset(self):
        observations, infos = zip(
            *(env.reset(seed=self.first_seed + n) for n, env in enumerate(self.envs)), strict=True
        )
        self.reset_infos = list(infos)
        return np.stack(observations)

    def step(self, actions):
        rows = []
        for n, action in enumerate(iterate(batch_space(self.action_space, self.num_envs), actions)):
            observation, reward, terminated, truncated, info = self.envs[n].step(action)
            info["TimeLimit.truncated"] = truncated and not terminated
            if terminated or truncated:
                info["terminal_observation"] = observation
                observation, self.reset_infos[n] = self.envs[n].reset()
            rows.append((observation, reward, terminated or truncated, info))
        *arrays, infos = zip(*rows, strict=True)
        return *map(np.stack, arrays), list(infos)

    def env_method(self, name):
        return [getattr(env, name)() for env in self.envs]


class Undeclared:
    """A vector written by hand, which returns tensors and does not say when it resets."""

    def __init__(self, make, n, infos=True):
        self._env, self.num_envs, self._infos = SyncVectorEnv([make] * n, autoreset_mode="SameStep"), n, infos
        self.observation_space, self.action_space = (
            self._env.single_observation_space,
            self._env.single_action_space,
        )
        self.reset = self._env.reset

    def step(self, actions):
        *arrays, info = self._env.step(actions)
        return *map(torch.tensor, arrays), info if self._infos else None


def with_listed_infos(make, n):
    return gym.wrappers.vector.DictInfoToList(SyncVectorEnv([make] * n, autoreset_mode="SameStep"))


@pytest.mark.parametrize("make", [Walk, MaskedCue])
@pytest.mark.parametrize("vector", [Baselines, Undeclared, with_listed_infos])
def test_other_kinds_of_vector_train_to_the_same_weights_as_a_list(vector, make):
    plain, found = (train(env) for env in (make, Vectorized(lambda n: vector(make, n))))
    np.testing.assert_array_equal(weights(found.agent), weights(plain.agent))


def test_a_vector_that_hides_when_it_resets_is_asked_to_say():
    with pytest.raises(EnvError, match="autoreset_mode"):
        train(Vectorized(lambda n: Undeclared(lambda: Endless(3), n, infos=False)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_asynchronous_vector_without_shared_memory_has_the_same_episodes():
    env = Vectorized(lambda n: gym.vector.AsyncVectorEnv([lambda: Endless(3)] * n, shared_memory=False))
    run = train(env, steps=64, envs=2, eval_every=32, eval_episodes=2)
    assert {(row["return_mean"], row["length_mean"], row["eval_return"]) for row in run.metrics} == {
        (3, 3, 3)
    }


def test_envpool_is_evaluated_on_the_same_episodes_every_time():
    env = Vectorized(lambda n: Pool(Walk, n))
    run = train(env, pinned("ppo", lr=0, normalize_observations=False), eval_every=64)
    assert len(run.metrics) > 1 == len({row["eval_return"] for row in run.metrics})
