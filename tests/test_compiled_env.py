"""A `CompiledEnv` as an ordinary Gymnasium environment."""

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Tuple
from toy_compiled import Room, Slide

import sounder


def test_it_takes_wrappers_and_vectors():
    envs = gymnasium.vector.SyncVectorEnv([lambda: gymnasium.wrappers.FlattenObservation(Room())] * 2)
    observations, infos = envs.reset(seed=0)
    assert observations in envs.observation_space
    assert infos["action_mask"].shape == (2, 5)


def test_a_step_follows_the_methods_and_the_time_limit():
    env, rng = Slide(push=0.25, max_steps=2), np.random.default_rng(3)
    x = rng.uniform(-1, 1)
    assert env.reset(seed=3) == (pytest.approx([x, 0]), {})
    x += rng.normal(0, 0.1)
    assert env.step(0) == (pytest.approx([x, 1]), -abs(x), False, False, {})
    x += 0.25 + rng.normal(0, 0.1)
    assert env.step(1)[1:] == (-abs(x), False, True, {"episodes": 1, "x": x})
    assert Slide().visits.tolist() == [0, 0, 0]


def test_settings_take_their_fields_types_and_a_read_only_table_is_shared():
    env = Slide(push=1, episodes=2.0, visits=[1, 2, 3])
    assert (type(env.push), type(env.episodes), env.visits.dtype) == (float, int, np.int32)
    table = np.ones(3, np.int32)
    assert Slide(visits=table).visits is not table
    table.flags.writeable = False
    assert Slide(visits=table).visits is table


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"psuh": 1}, "Did you mean 'push'"),
        ({"push": "hard"}, "push must be of type float"),
        ({"episodes": 1.5}, "episodes must be of type int"),
        ({"episodes": np.nan}, "episodes must be of type int"),
        ({"visits": [1, 2]}, r"int32 and shape \(3,\)"),
        ({"visits": [0.5, 0, 0]}, "must be an array of int32"),
        ({"max_steps": 0}, "max_steps must be"),
        ({"push": sounder.SharedValue("push", 0.0)}, "Annotate the field as a SharedValue"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(sounder.ConfigError, match=message):
        Slide(**settings)


def test_an_observe_that_scales_its_array_in_place_is_accepted():
    class Scaled(Slide):
        def observe(self, out):
            place, length = 5, 10
            out[0] = place
            out /= length

    assert Scaled().reset()[0].tolist() == [0.5, 0]


def replaces_out(self, out):
    out = np.ones(2)  # noqa: F841


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"observe": replaces_out}, "replaces the array that it should fill"),
        ({"observe": lambda self, out: np.ones(2)}, "must write into its argument"),
        ({"observe": sounder.CompiledEnv.observe}, r"needs a method observe\(self, out\)"),
        ({"advance": lambda self, action, rng: 1.0}, "must return the reward and `terminated`"),
        ({"__annotations__": {"step": int}}, "would hide a method"),
        ({"logged": "x"}, "must be a tuple of names"),
        ({"logged": ("episode",)}, "Did you mean 'episodes'"),
        ({"action_space": Tuple([Discrete(2)])}, "side by side"),
        ({"observation_space": Tuple([Discrete(2)])}, "or a Dict"),
        ({"action_space": Box(0, 1), "legal": lambda self, out: None}, "masks discrete actions"),
    ],
)
def test_a_mistake_in_the_class_is_named(members, message):
    def play():
        env = type("Odd", (Slide,), members)()
        env.reset()
        env.step(0)

    with pytest.raises((sounder.ConfigError, TypeError, NotImplementedError), match=message):
        play()
