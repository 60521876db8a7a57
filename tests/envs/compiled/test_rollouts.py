"""Compiled, an environment gives what the same class gives in Python."""

import dataclasses

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toy_compiled import Dice, Drift, Fault, Faulty, Room, Slide, as_python
from toy_training import batches_of, joined, pinned, small, train, weights

import sounder
from sounder._data.metrics import Metrics
from sounder._envs.base import Placement
from sounder._envs.opening import open_envs
from sounder._envs.source import resolve
from sounder._rollout.collector import Collector, training_collector
from sounder._rollout.mapping import ONE_AGENT

pytestmark = pytest.mark.filterwarnings("ignore:.* is not compiled")


def assert_trains_alike(env, algo="ppo", **options):
    compiled, python = train(env, algo, compiled=True, **options), train(as_python(env), algo, **options)
    np.testing.assert_array_equal(weights(compiled.agent), weights(python.agent))
    for name in ("episodes", "return_mean", *(f"info/{field}" for field in env.logged)):
        assert compiled.metrics[-1][name] == pytest.approx(python.metrics[-1][name])


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "impala", "nstep-q", "dqn", "sac"])
def test_every_way_of_collecting_learns_the_same_weights(algo):
    assert_trains_alike(Drift if algo == "sac" else Slide, algo, steps=400)


@pytest.mark.slow
@pytest.mark.parametrize("env", [Room, Drift])
def test_so_it_does_with_any_spaces_and_with_memory_and_feedback(env):
    assert_trains_alike(env, "impala", model=small(memory="gru", feedback=True))


def test_so_it_does_one_step_at_a_time():
    assert_trains_alike(Room, on_env_error="restart")


def test_no_python_runs_between_steps(monkeypatch):
    monkeypatch.setattr(Collector, "step", None)
    assert sounder.evaluate(train(Slide).agent, Slide, episodes=2).lengths


def test_a_network_on_pytorch_can_act_in_one():
    import torch

    class Counting(torch.nn.Linear):
        def forward(self, observation):
            return super().forward(observation) + 0 * observation.sum().item()

    model = small(encoder=lambda space: Counting(2, 4))
    compiled, python = (batches_of(env, steps=64, model=model) for env in (Slide, as_python(Slide)))
    np.testing.assert_array_equal(joined(compiled, "observations"), joined(python, "observations"))


def test_a_collector_for_replay_keeps_the_same_final_observations():
    policy, batches = train(Room, steps=0).agent._policy, []
    for compiled in (True, False):
        envs = open_envs(dataclasses.replace(resolve(Room), compiled=compiled), Placement(range(4), seed=0))
        batches.append(policy.network.blank_batch(20, 4))
        collector = training_collector(envs, ONE_AGENT, [(policy.runner(), policy.runner())], for_replay=True)
        collector.collect(batches[-1:], 0.5, 0.9, Metrics())
    assert batches[0].terminated.any()
    assert batches[0].truncated.any()
    for name, array in batches[0].block.arrays.items():
        np.testing.assert_array_equal(array, batches[1].block[name], name)


@pytest.mark.slow
def test_it_draws_the_numbers_that_numpy_does():
    compiled, python = batches_of(Dice, compiled=True), batches_of(as_python(Dice))
    for field in ("observations", "rewards"):
        np.testing.assert_array_equal(joined(compiled, field), joined(python, field))


@pytest.mark.parametrize("max_steps", [None, 1])
def test_evaluation_is_the_same_and_fields_last_from_one_episode_to_the_next(max_steps):
    for player in (train(Slide).agent, lambda observation: int(observation[0] < 0), "random"):
        with pytest.warns(UserWarning, match="max_steps" if max_steps else "wrapper"):
            compiled, python = (
                sounder.evaluate(player, env, episodes=3, max_steps=max_steps)
                for env in (Slide, as_python(Slide))
            )
        assert (compiled, compiled.infos) == (python, python.infos)
        assert [info.get("episodes") for info in compiled.infos] == ([None] * 3 if max_steps else [1, 2, 3])


def test_settings_and_the_time_limit_of_a_registered_id_apply(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Slide-v0", Slide, max_episode_steps=3, kwargs={"push": 0})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    for limit, expected in ((None, 3), (2, 2)):
        run = train(spec.id, env_kwargs={"max_steps": limit}, compiled=True)
        assert run.metrics[-1]["length_mean"] == expected


def test_start_can_set_each_episodes_time_limit():
    class Longer(Slide):
        def start(self, rng):
            self.max_steps = self.episodes = self.episodes + 1
            self.x = 0

    (batch,) = batches_of(Longer, steps=1, envs=1, env_kwargs={"push": 0}, compiled=True)
    assert np.flatnonzero(batch.truncated).tolist() == [0, 2, 5]


@pytest.mark.slow
def test_workers_follow_a_shared_value_in_a_class_that_they_cannot_import():
    level = sounder.SharedValue("level", 0.0)

    class Stairs(sounder.CompiledEnv):
        observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
        height: sounder.SharedValue = level

        def start(self, rng): ...

        def advance(self, action, rng):
            return self.height.get() * 10, True

        def observe(self, out):
            out[0] = self.np_random.random()

    def seen(workers):
        def climb(update):
            batches.append(update.batch)
            level.set(level.get() + 1)

        batches = []
        level.set(0)
        train(Stairs, steps=192, workers=workers, shared=[level], on_update=climb, compiled=True)
        assert [np.unique(batch.rewards).tolist() for batch in batches] == [[0], [10], [20]]
        return joined(batches, "observations")

    np.testing.assert_array_equal(seen(workers=2), seen(workers=1))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"on_env_error": "restart", "max_restarts": 0}])
@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (Fault.OBSERVATION, "observation holds inf at index 0"),
        (Fault.LAST_OBSERVATION, "observation holds inf at index 0"),
        (Fault.REWARD, "the reward is nan"),
        (Fault.MASK, "the action mask allows no action"),
    ],
)
def test_bad_numbers_are_caught_as_in_any_environment(fault, problem, options):
    with pytest.raises(sounder.EnvError, match=rf"Environment 2 of Faulty \(worker 0, step 4\): {problem}"):
        train(Faulty, env_kwargs={"fault": fault}, compiled=True, **options)


@pytest.mark.parametrize(
    ("fault", "lines"),
    [
        (Fault.INDEX, ["IndexError", "in advance", "self.mark()", "in mark", "(Fault.INDEX)] = 1"]),
        (Fault.INDEX_ARRAY, ["IndexError", "in mark", "(Fault.INDEX_ARRAY))] = 1"]),
        (Fault.SHAPE, ["ValueError: operands could not be broadcast", "self.cells +="]),
        (Fault.ASSERTION, ["AssertionError: out of stock", "toy_compiled.py", "assert not self.is_due"]),
        (Fault.RESET, ["AssertionError: cannot start", "in start"]),
    ],
)
def test_an_exception_names_the_environment_the_step_and_the_line(fault, lines):
    with pytest.raises(sounder.EnvError, match=r"Environment 2 of Faulty \(worker 0, step 4\)") as raised:
        train(Faulty, env_kwargs={"fault": fault}, compiled=True)
    assert [line for line in lines if line not in str(raised.value)] == []


@pytest.mark.parametrize("fault", [Fault.INDEX, Fault.RESET])
def test_one_that_raises_is_replaced_and_its_neighbours_go_on(fault):
    options = {"env_kwargs": {"fault": fault}, "on_env_error": "restart", "envs": 4}
    (batch,) = batches_of(Faulty, pinned("a2c", rollout=6), 20, compiled=True, **options)
    assert batch.rewards.T.tolist()[3] == [1, 2, 3, 4, 5, 6]
    assert batch.rewards.T.tolist()[2] == [1, 2, 3, 0 if fault == Fault.INDEX else 4, 1, 2]
    assert np.argwhere(~batch.valid).tolist() == ([[3, 2]] if fault == Fault.INDEX else [])


def test_a_discrete_observation_outside_its_space_is_an_error():
    class Counter(Slide):
        observation_space = Discrete(3)

        def observe(self, out):
            out[0] = self.episodes

    with pytest.raises(sounder.EnvError, match=r"the observation is 3, which is outside Discrete\(3\)"):
        train(Counter, compiled=True)
