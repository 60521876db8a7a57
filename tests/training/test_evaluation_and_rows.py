"""Periodic evaluation, numbers from `info`, and TensorBoard."""

import gymnasium as gym
import numpy as np
import pytest

import sounder
from sounder._runs.folder import RunFolder


class Steps(gym.Env):
    """Two steps, each worth 1. Every other episode is a success."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    episodes = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        self.episodes += (ended := self.time == 2)
        info = {"success": self.episodes % 2 == 0, "time": self.time, "name": "text"}
        return np.zeros(1, np.float32), self.reward(), ended, False, info

    def reward(self):
        return 1.0


class Exam(Steps):
    """Its third episode pays most."""

    def reward(self):
        return [1.0, 2.0, 9.0, 3.0, 4.0][self.episodes - 1] * (self.time == 2)


def train(env=Steps, algo="a2c", **settings):
    return sounder.train(env, algo, **{"envs": 16, "workers": 1, "progress": False} | settings)


def test_evaluation_picks_the_best_checkpoint_and_keeps_it(tmp_path):
    settings = {"eval_env": Exam, "eval_every": 256, "eval_episodes": 1, "checkpoint_seconds": 0}
    run = train(algo=sounder.A2C(rollout=8), steps=1152, out=tmp_path, keep_checkpoints=1, **settings)
    scores = {row["steps"]: row["eval_return"] for row in run.metrics if "eval_return" in row}
    assert scores == {256: 1, 512: 2, 768: 9, 1024: 3, 1152: 4}
    assert RunFolder(tmp_path).checkpoint_steps() == [768, 1152]
    best, at_768 = (sounder.load(tmp_path, checkpoint=which)._policy.weights for which in ("best", 768))
    assert best.tolist() == at_768.tolist() != run.agent._policy.weights.tolist()
    assert all((row["time_eval"] > 0) == ("eval_return" in row) for row in run.metrics)


def test_evaluating_does_not_change_what_is_learnt():
    plain, evaluated = (
        train("CartPole-v1", steps=1000, eval_every=every, eval_episodes=2) for every in (None, 300)
    )
    np.testing.assert_array_equal(plain.agent._policy.weights, evaluated.agent._policy.weights)


@pytest.mark.parametrize("algo", [sounder.A2C, sounder.A3C, sounder.IMPALA, sounder.DPPO])
@pytest.mark.parametrize("vectorized", [False, True])
def test_numbers_in_the_last_info_are_averaged(algo, vectorized):
    env = sounder.Vectorized(lambda n: gym.vector.SyncVectorEnv([Steps] * n)) if vectorized else Steps
    row = train(env, algo(rollout=8), steps=256).metrics[-1]
    assert {name: row[name] for name in row if name.startswith("info/")} == {
        "info/success": 0.5,
        "info/time": 2,
    }


def test_tensorboard_has_every_row_across_a_resume(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(steps=3000, out=tmp_path, track="tensorboard")
    run = sounder.resume(tmp_path, env=Steps, steps=6000, progress=False)
    board = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in board.Scalars("return_mean")] == [
        (row["steps"], 2) for row in run.metrics
    ]
    assert "info/success" in board.Tags()["scalars"]


class Seldom(Steps):
    """Every fourth of its first 16 episodes is a success, which takes 7. `crashed` is given only at other times."""

    def step(self, action):
        observation, reward, ended, *_ = super().step(action)
        info = {1: {"success": True, "time": 7}, 2: {"crashed": True}, 3: {"crashed": False}}.get(
            self.episodes % 4, {}
        )
        return observation, reward, ended, False, info if self.episodes <= 16 else {}


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_flag_is_counted_over_all_episodes_and_a_number_over_those_that_have_it(vectorized):
    env = sounder.Vectorized(lambda n: gym.vector.SyncVectorEnv([Seldom] * n)) if vectorized else Seldom
    steps = 16 * 32
    settings = {"eval_every": steps, "eval_episodes": 16, "eval_env": Seldom}
    first, last = train(env, sounder.A2C(rollout=32), steps=2 * steps, **settings).metrics
    shares = {"success": 0.25, "crashed": 0.25, "time": 7}
    assert {name: (first[f"info/{name}"], first[f"eval_info/{name}"]) for name in shares} == {
        name: (share, share) for name, share in shares.items()
    }
    assert (first["info_count/time"], "info_count/success" in first) == (64, False)
    assert (last["info/success"], last["eval_info/success"], "info/time" in last) == (0, 0, False)
