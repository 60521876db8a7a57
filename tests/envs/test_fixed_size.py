"""Vectors whose simulator fixes their size, cannot be seeded, or opens only once."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv, VectorEnv
from toy_envs import Cue, Endless, MaskedCue
from toy_training import pinned, train, weights

import sounder
from sounder import ConfigError, EnvError, Vectorized


class Simulator:
    """It opens a scene once, of four environments unless it is `flexible`."""

    def __init__(self, flexible=False):
        self.scene, self.flexible = None, flexible

    def open(self, n):
        assert self.scene is None, "the port is taken"
        self.scene = SyncVectorEnv([Cue] * (n if self.flexible else 4))
        return self.scene


@pytest.mark.parametrize("algo", [pinned("ppo"), pinned("a3c", envs_per_update=None), pinned("dqn")])
def test_a_fixed_vector_is_opened_once_and_sets_the_number_of_environments(algo):
    simulator = Simulator()
    run = train(Vectorized(simulator.open), algo, envs=None, workers=None)
    twin = train(Cue, pinned("a3c", envs_per_update=4) if isinstance(algo, sounder.A3C) else algo, envs=4)
    np.testing.assert_array_equal(weights(run.agent), weights(twin.agent))
    assert simulator.scene.closed


def test_a_function_that_allows_only_its_own_size():
    def make(n):
        assert n == 8
        return SyncVectorEnv([Cue] * n)

    np.testing.assert_array_equal(weights(train(Vectorized(make)).agent), weights(train(Cue).agent))


def test_a_vector_that_is_already_made_is_used_itself_and_left_open():
    vector = SyncVectorEnv([MaskedCue] * 4)
    agent = train(vector, envs=None).agent
    for episodes in (1, 7):
        assert sounder.evaluate(agent, vector, episodes=episodes) == sounder.evaluate(
            agent, MaskedCue, episodes=episodes
        )
    assert len(sounder.evaluate("random", vector, episodes=7).returns) == 7
    assert not sounder.check(vector, seconds=0.05, show=False).errors
    assert not vector.closed
    with pytest.raises(ConfigError, match="two are needed at once"):
        train(vector, envs=None, eval_every=64)


def test_a_vector_that_is_not_seeded():
    class Remote:
        """As godot-rl's adapter for Stable-Baselines3."""

        num_envs, observation_space, action_space = 2, Endless.observation_space, Endless.action_space

        def reset(self):
            return np.zeros((2, 1))

        def step(self, actions):
            return self.reset(), actions, np.ones(2, bool), [{}, {}]

        def seed(self, *arguments):
            raise NotImplementedError

        env_method = has_attr = seed

    assert sounder.evaluate(train(Remote(), envs=None).agent, Remote()).mean == 1


def test_what_cannot_be_is_named():
    with pytest.raises(EnvError, match=r"(?s)the port is taken.*pass it as env"):
        train(Vectorized(Simulator(flexible=True).open))
    simulator = Simulator()
    with pytest.raises(ConfigError, match="envs_per_update out, or make it 4"):
        train(Vectorized(simulator.open), "a3c", envs=4)
    assert simulator.scene.closed


def test_a_vector_without_single_spaces_is_a_vector():
    class Concatenated(VectorEnv):
        """As SuperSuit's, its spaces are those of one member."""

        num_envs, observation_space, action_space = 2, Endless.observation_space, Endless.action_space

        def reset(self, seed=None, options=None):
            return np.zeros((2, 1)), [{}, {}]

        def step(self, actions):
            ended, infos = np.ones(2, np.uint8), [{"terminal_observation": np.zeros(1)}] * 2
            return np.zeros((2, 1)), np.full(2, 3.0), ended, 0 * ended, infos

    assert train(Concatenated(), envs=None, steps=64).metrics[-1]["return_mean"] == 3
