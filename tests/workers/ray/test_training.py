import importlib
import json
import os
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import ray
from toy_games import Signal
from toy_workers import gone

import sounder

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent


@pytest.fixture
def task(cluster, monkeypatch):
    monkeypatch.syspath_prepend(HERE)  # After connecting, so the workers' path does not get it.
    return importlib.import_module("tiny_task")


def as_lambda(task, folder):
    return lambda: task.Tiny(folder)


def as_file(task, folder):
    (folder / "env.py").write_text(
        f"def make():\n    from tiny_task import Tiny\n    return Tiny({str(folder)!r})\n"
    )
    return f"{folder / 'env.py'}:make"


def as_registered(task, folder):
    class Inner(task.Tiny):
        pass

    gym.register("TinyInFunction-v0", partial(Inner, folder))
    return "TinyInFunction-v0"


def as_entry_point(task, folder):
    gym.register("TinyByName-v0", "tiny_task:Tiny", kwargs={"folder": str(folder)})
    return "TinyByName-v0"


def as_partial(task, folder):
    return partial(task.Tiny, folder)


def test_the_candidates_of_auto_take_turns_on_a_cluster_that_has_room_for_only_one(
    task, tmp_path, monkeypatch
):
    monkeypatch.setattr("sounder._auto.contest._SHORTEST_TURN", 0.4)  # Each change of turn starts workers.
    monkeypatch.setattr("sounder._auto.contest._LONGEST_TURN", 0.4)
    algo = sounder.Auto(candidates=[sounder.A2C(lr=0), sounder.A2C(lr=0.01)], gamma=0.9, rollout=task.LENGTH)
    run = sounder.train(
        lambda: task.Tiny(tmp_path),
        algo,
        steps=10_000,
        envs=32,
        workers=2,
        backend="ray",
        cpus_per_worker=2,
        progress=False,
    )
    assert (run.algo.lr, run.evaluation.mean) == (0.01, 1)


@pytest.mark.parametrize(
    ("kind", "settings", "named"),
    [
        (sounder.IMPALA, {}, as_lambda),
        (sounder.PPO, {"epochs": 2}, as_file),
        (sounder.DPPO, {"epochs": 1, "minibatch": 128}, as_registered),
        (sounder.A3C, {"envs_per_update": 16}, as_entry_point),
        (sounder.NStepQ, {"envs_per_update": 16, "target_interval": 500}, as_partial),
        (sounder.DQN, {"updates_per_step": 0.03, "tau": 0.2, "minibatch": 64}, as_lambda),
    ],
    ids=["impala", "ppo", "dppo", "a3c", "nstep-q", "dqn"],
)
def test_every_scheme_learns_the_known_answers(task, tmp_path, kind, settings, named):
    algo = kind(gamma=0.9, rollout=task.LENGTH, lr=sounder.Linear(0.01, 0), **settings)
    run = sounder.train(
        named(task, tmp_path), algo, steps=25_000, envs=32, workers=2, backend="ray", seed=0, progress=False
    )
    assert [run.agent.act(cue) for cue in task.LAST_STEPS] == [0, 1]
    assert run.agent.value(task.ENDLESS) == pytest.approx(10, abs=1)  # 4.1 at most, were the cut an end.

    pids, *streams = zip(*(json.loads(file.read_text()) for file in tmp_path.glob("*.json")), strict=True)
    assert len(set(pids) - {os.getpid()}) == 2
    assert [len(set(stream)) for stream in streams] == [32] * 3


def test_a_game_of_two_policies_gives_the_weights_that_it_does_locally(cluster):
    def weights(**where):
        run = sounder.train(
            Signal, self_play=sounder.SelfPlay(every=1000), steps=3000, workers=2, progress=False, **where
        )
        return np.concatenate([agent._policy.weights for agent in run.agents.values()])

    assert np.array_equal(weights(backend="ray"), weights())


def test_search_finds_the_best_choice_on_workers(cluster):
    caller = os.getpid()
    result = sounder.search(
        lambda choice: float((choice == [2, 0, 1, 2]).sum()) * (os.getpid() != caller),
        [3] * 4,
        budget=300,
        workers=2,
        backend="ray",
        seed=0,
        progress=False,
    )
    assert (result.best.tolist(), result.best_score, result.failures) == ([2, 0, 1, 2], 4, [])


def test_training_spans_two_nodes_and_outlives_the_second(cluster):
    level = sounder.SharedValue("level", np.zeros(1))
    nodes = [cluster.first.node_id, cluster.second.node_id]

    class Reporter(gym.Env):
        """Pays for action 1, and shows its node, its process and the shared value."""

        observation_space = gym.spaces.Box(0, np.inf, (3,))
        action_space = gym.spaces.Discrete(2)

        def __init__(self):
            self.place = [nodes.index(ray.get_runtime_context().get_node_id()), os.getpid()]

        def reset(self, *, seed=None, options=None):
            return np.array([*self.place, *level.get()], np.float32), {}

        def step(self, action):
            return self.reset()[0], float(action), True, False, {}

    informed, doomed, updates_without = {}, [], []

    def on_update(update):
        level.set([7])
        reports = {tuple(row) for row in update.batch.observations[0].astype(int).tolist()}
        informed.update({pid: node for node, pid, value in reports if value == 7})
        if len(informed) == 4 and not doomed:
            doomed.extend(pid for pid, node in informed.items() if node == 1)
            cluster.kill_second()
        elif doomed and update.metrics.get("worker_restarts") == 2:
            updates_without.append({node for node, _, _ in reports})
            if len(updates_without) == 50:
                update.stop()

    run = sounder.train(
        Reporter,
        "impala",
        envs=8,
        workers=4,
        backend="ray",
        shared=[level],
        on_update=on_update,
        seconds=120,
        seed=0,
        progress=False,
    )
    assert sorted(informed.values()) == [0, 0, 1, 1]
    assert gone(*doomed)
    assert updates_without == [{0}] * 50
    assert run.metrics[-1]["return_mean"] > 0.9
