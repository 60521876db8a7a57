"""The environment that trains is the one that the user gave."""

import collections
import pickle
import threading

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Endless
from toy_planning import Viewed
from toy_simulators import Native, Simulator
from toy_training import train

import sounder
from sounder import ConfigError
from sounder._envs.source import resolve


def score(run):
    return run.metrics[-1]["return_mean"]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "workers"), [(Simulator, 1), (Native, 1), (Native, 2)])
def test_copies_keep_changes_that_the_constructor_knows_nothing_of(kind, workers):
    env = gym.Wrapper(kind())
    env.unwrapped.reward = 7.0
    run = train(env, steps=64, workers=workers)
    assert score(run) == sounder.evaluate(run.agent, env).mean == 7


def test_a_mujoco_model_keeps_its_gravity_in_independent_copies():
    pytest.importorskip("mujoco")
    env = gym.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -1.62
    make = resolve(env).make
    first, second = make().unwrapped, make().unwrapped
    first.model.opt.gravity[2] *= 2
    assert (first.model.opt.gravity[2], second.model.opt.gravity[2]) == (-3.24, -1.62)


def changed_inside():
    env = Native()
    env.engine.power = 7.0
    return env


def locked():
    env = Endless(1, 7.0)
    env.lock, env.closed = threading.Lock(), False
    env.close = lambda: setattr(env, "closed", True)
    return env


@pytest.mark.parametrize("make", [changed_inside, locked])
def test_an_instance_that_cannot_be_copied_is_used_itself_where_one_is_enough(make):
    env = make()
    with pytest.raises(ConfigError, match=r"cannot be copied.*a function that makes it"):
        train(env)
    run = train(env, steps=16, envs=1)
    assert score(run) == sounder.evaluate(run.agent, env).mean == 7
    with pytest.raises(ConfigError, match="more than one is needed"):
        train(env, envs=1, eval_env=env)
    report = sounder.check(env, seconds=0.01, show=False)
    assert (report.ok, report.random_return, report.warnings[-1].code) == (True, 7, "not_copyable")
    assert not env.closed


def test_each_environment_gets_its_own_arguments_but_one_generator():
    draws = []

    def make(settings, rng, lock):
        draws.append(rng.random())
        return Endless(1, settings["rewards"].pop())

    settings = {"rewards": [1.0, 2.0]}
    kwargs = {"settings": settings, "rng": np.random.default_rng(0), "lock": threading.Lock()}
    assert score(train(make, steps=64, env_kwargs=kwargs)) == 2
    assert settings == {"rewards": [1.0, 2.0]}
    assert len(set(draws)) == len(draws)


def test_arguments_come_back_from_a_run_folder_with_their_types(tmp_path):
    seen = []

    def make(**kwargs):
        seen.append(kwargs)
        return Endless(1)

    kwargs = {"goal": (3, 4), "walls": [(0, [1]), ()], "map": {"size": (2,)}}
    train(make, steps=64, env_kwargs=kwargs, out=tmp_path / "plain")
    sounder.resume(tmp_path / "plain", env=make, steps=128, progress=False)
    assert seen[-1] == kwargs
    train(make, steps=64, env_kwargs={"goal": collections.Counter(a=1)}, out=tmp_path / "other")
    with pytest.raises(ConfigError, match=r"Pass it again: env_kwargs \(goal\)"):
        sounder.resume(tmp_path / "other", env=make, steps=128)


@pytest.fixture
def ids():
    gym.register("Paid-v0", Endless, kwargs={"limit": 1})
    gym.register("Paid-v1", Endless, kwargs={"limit": 2})
    yield
    del gym.registry["Paid-v0"], gym.registry["Paid-v1"]


@pytest.mark.parametrize(
    ("env", "evaluation", "expected"),
    [
        (Endless, {"eval_env": Endless}, 15),
        ("Paid-v0", {"eval_env": "Paid-v0"}, 15),
        ("Paid-v0", {"eval_env": "Paid-v1"}, 10),
        (Endless, {"eval_env": lambda: Endless(4)}, 4),
        (Endless, {"eval_env_kwargs": {"limit": 7}}, 7),
        ("Paid-v0", {"eval_env": "Paid-v1", "eval_env_kwargs": {"reward": 4.0}}, 8),
    ],
)
def test_evaluation_gets_the_arguments_of_its_class_or_its_own(ids, env, evaluation, expected):
    run = train(env, steps=64, env_kwargs={"limit": 3, "reward": 5.0}, eval_episodes=1, **evaluation)
    assert run.metrics[-1]["eval_return"] == expected


@pytest.mark.parametrize(("own", "expected"), [(None, 3), ({}, 1), ({"reward": 4.0}, 4)])
def test_a_resume_keeps_the_arguments_of_evaluation(ids, own, expected, tmp_path):
    train("Paid-v0", steps=64, out=tmp_path, env_kwargs={"reward": 3.0}, eval_env_kwargs=own, eval_every=64)
    assert sounder.resume(tmp_path, steps=128, progress=False).metrics[-1]["eval_return"] == expected


def test_a_resume_asks_for_arguments_of_evaluation_that_it_could_not_record(ids, tmp_path):
    own = {"eval_env_kwargs": {"reward": np.float32(4)}}
    train("Paid-v0", steps=64, out=tmp_path, **own)
    with pytest.raises(ConfigError, match="Pass it again: eval_env_kwargs"):
        sounder.resume(tmp_path, steps=128)
    assert sounder.resume(tmp_path, steps=128, progress=False, **own).metrics[-1]["eval_return"] == 4


@pytest.mark.parametrize("name", ["Paid", "toy_envs:Paid", "toy_envs:Paid-v1"])
def test_an_id_without_a_version_is_the_latest(ids, name):
    assert resolve(name).make().unwrapped.limit == 2


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("MiniGrid-Empty-5x5-v0", "as in 'minigrid:MiniGrid-Empty-5x5-v0'."),
        ("toy_envs/Maze-v0", "as in 'toy_envs:toy_envs/Maze-v0'."),
        ("Warehouse-v0", "as in 'package:Warehouse-v0'."),
        ("toy_envs:Warehouse-v0", "Importing 'toy_envs' did not register it."),
        ("CartPole-v9", "Did you mean 'CartPole-v1'?"),
        ("cartpol-v0", "Did you mean 'CartPole-v0'?"),
    ],
)
def test_an_unknown_id_gets_a_hint_that_helps(name, hint):
    with pytest.raises(ConfigError) as caught:
        resolve(name)
    assert str(caught.value).endswith(hint)


@pytest.mark.parametrize(("name", "hint"), [("num_envs", "Did you mean 'envs'"), ("verbose", "Choose from")])
def test_a_name_is_suggested_only_if_it_is_close(name, hint):
    with pytest.raises(ConfigError, match=hint):
        train(Endless, **{name: 1})


def test_opening_looks_at_each_environment_a_fixed_number_of_times():
    class Counted(Endless):
        looks = 0

        @property
        def unwrapped(self):
            Counted.looks += 1
            return self

    train(Counted, "a2c", 1, envs=200)
    assert Counted.looks < 10 * 200


@pytest.mark.parametrize("way", ["closure", "default", "global", "helper"])
def test_a_function_inside_an_instance_reads_its_own_copy(way):
    env = Endless(3)
    module = {"env": env, "factor": 1}
    exec("def direct(reward): return factor * env.t\ndef indirect(reward): return direct(reward)", module)
    function = {
        "closure": lambda reward: env.t,
        "default": lambda reward, inner=env: inner.t,
        "global": module["direct"],
        "helper": module["indirect"],
    }[way]
    assert sounder.evaluate("random", gym.wrappers.TransformReward(env, function)).mean == 1 + 2 + 3


def test_copies_keep_the_views_of_an_array():
    given = resolve(env := Viewed())
    for source in (given, pickle.loads(pickle.dumps(given)), resolve(lambda inner: inner, {"inner": env})):
        one, other = source.make(), source.make()
        assert one.step(1)[1] == 1
        assert not other.board.any()
