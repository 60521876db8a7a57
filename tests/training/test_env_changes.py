"""The best checkpoint and the replay buffer, when the environment changes or an episode is lucky."""

import argparse
import functools
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Cue
from toy_training import train

import sounder
from sounder._runs.folder import RunFolder


class Wage(gym.Env):
    """One step, which pays what `pay` is or returns."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    bonus = 0

    def __init__(self, pay=1.0, render_mode=None):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.bonus + float(self.pay() if callable(self.pay) else self.pay)
        return np.zeros(1, np.float32), reward, True, False, {"pay": reward}


def best_steps(folder):
    return (RunFolder(folder).best() or {}).get("steps")


class Lucky(Wage):
    """The first episode takes one step and is a success. The rest take eight, and succeed more and more often."""

    def __init__(self):
        self.episodes = self.time = 0

    def step(self, action):
        self.time += 1
        ended = self.time == (8 if self.episodes else 1)
        success = ended and (not self.episodes or (self.episodes > 8 and self.episodes % 2))
        self.episodes, self.time = (self.episodes + 1, 0) if ended else (self.episodes, self.time)
        info = {"success": True, "time": 9 if self.episodes > 1 else 2} if success else {}
        return np.zeros(1, np.float32), float(success), ended, False, info


@pytest.mark.parametrize("best_by", [None, "info/success", "-info/time"])
def test_one_lucky_episode_does_not_make_a_checkpoint_the_best(best_by, tmp_path):
    train(Lucky, "a2c", 128, envs=1, out=tmp_path, best_by=best_by, checkpoint_seconds=0, target_window=10)
    assert best_steps(tmp_path) in ((None,) if best_by == "-info/time" else (120, 128))


@pytest.mark.parametrize("best_by", [None, "info/pay", "eval_return"])
@pytest.mark.parametrize("means", ["shared value", "dict", "class attribute"])
def test_an_easier_stage_of_a_curriculum_does_not_keep_the_best(best_by, means, tmp_path, monkeypatch):
    level, table = sounder.SharedValue("level", 0.0), {"level": 0}

    def harden(update):
        if update.steps == 256 and means == "class attribute":
            monkeypatch.setattr(Wage, "bonus", -1)
        elif update.steps == 256:
            level.set(1) if means == "shared value" else table.update(level=1)

    def env():
        return Wage(lambda: 5 - level.get() - table["level"])

    settings = {"best_by": best_by, "checkpoint_seconds": 0, "shared": [level], "on_update": harden}
    run = train(
        env, "a2c", 640, out=tmp_path, eval_every=128 if best_by == "eval_return" else None, **settings
    )
    assert [row.get("env_changes") for row in run.metrics] == [None] * 4 + [1] * 6
    assert RunFolder(tmp_path).best() == {"steps": 640, "score": 4}


class Hardening(Wage):
    """After 256 steps it pays less, and reports that under a name."""

    def __init__(self, name):
        self.name, self.steps = name, 0

    def step(self, action):
        self.steps += 1
        level = int(self.steps > 256)
        return np.zeros(1, np.float32), 5.0 - level, True, False, {self.name: level}


@pytest.mark.parametrize(("name", "score"), [("level", 4), ("curriculum_stage", 4), ("water_level", 5)])
def test_an_environment_that_raises_its_own_level(name, score, tmp_path):
    train(lambda: Hardening(name), "a2c", 640, envs=1, out=tmp_path, checkpoint_seconds=0)
    assert RunFolder(tmp_path).best()["score"] == score


class Counting(Wage):
    steps_taken = 0

    def step(self, action):
        Counting.steps_taken += 1
        return super().step(action)


def test_what_an_environment_changes_by_itself_is_no_curriculum():
    run = train(
        Counting, "a2c", on_update=lambda update: sounder.evaluate(update.agent, Counting, episodes=1)
    )
    assert "env_changes" not in run.metrics[-1]


class Falling(Wage):
    def step(self, action):
        self.pay -= 1
        return super().step(action)


def test_a_curriculum_leaves_the_best_of_a_fixed_evaluation_alone(tmp_path):
    level = sounder.SharedValue("level", 0.0)
    settings = {"eval_env": Falling, "eval_every": 64, "eval_episodes": 1, "shared": [level], "out": tmp_path}
    train(lambda: Wage(level.get), "a2c", on_update=lambda update: level.set(update.steps), **settings)
    assert RunFolder(tmp_path).best() == {"steps": 64, "score": 0}


def test_the_best_is_evaluated_again_on_a_changed_environment(tmp_path):
    train(Wage, "a2c", 128, out=tmp_path, eval_every=64, eval_episodes=1)
    sounder.resume(tmp_path, env=Wage, eval_env=Falling, steps=256, progress=False)
    assert RunFolder(tmp_path).best() == {"steps": 128, "score": 0}


def edited(step, **settings):
    scope = {"Wage": Wage, "__name__": "script", **settings}
    exec(
        f"class Mine(Wage):\n    def step(self, action):\n        {step}\n        return super().step(action)",
        scope,
    )
    return {"env": scope["Mine"]}


def flagged(**flags):
    return edited("self.pay = flags.pay; self.steps = 0", flags=argparse.Namespace(**flags))


PLAIN = {"env": Wage}
CHANGES = {
    "env_kwargs": (PLAIN, PLAIN | {"env_kwargs": {"pay": 0.5}}),
    "an array": tuple(PLAIN | {"env_kwargs": {"pay": np.array(pay)}} for pay in (1, 0.5)),
    "another class": (PLAIN, edited("self.pay = 0.5")),
    "a lambda": ({"env": lambda: Wage(1)}, {"env": lambda: Wage(0.5)}),
    "a partial": ({"env": functools.partial(Wage, 1)}, {"env": functools.partial(Wage, 0.5)}),
    "an instance": ({"env": Wage(1)}, {"env": Wage(0.5)}),
    "its code": (edited("self.pay = 1"), edited("self.pay = 0.5")),
    "a global": (edited("self.pay = PAY", PAY=1), edited("self.pay = PAY", PAY=0.5)),
    "a script's flag": (flagged(pay=1), flagged(pay=0.5)),
}
NO_CHANGES = {
    "a default spelt out": (PLAIN, PLAIN | {"env_kwargs": {"pay": 1, "render_mode": "human"}}),
    "an equal instance": ({"env": Wage(1)}, {"env": Wage(1)}),
    "a print": (edited("self.pay = 1"), edited("self.pay = 1\n        print(\n'', end='')")),
    "a renamed local": (edited("x = 1; self.pay = x"), edited("y = 1; self.pay = y")),
    "other flags": (flagged(pay=1, steps=1, lr=1), flagged(pay=1, steps=2, lr=2)),
    "a log that it keeps": (edited("seen.append(1)", seen=[]), edited("seen.append(1)", seen=[0])),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", [*CHANGES, *NO_CHANGES])
def test_a_resumed_run_keeps_its_buffer_and_scores_only_in_the_same_environment(case, tmp_path, caplog):
    (before, after), changed = (CHANGES | NO_CHANGES)[case], case in CHANGES
    held = train(algo="dqn", steps=64, out=tmp_path, **before).metrics[-1]["replay_held"]
    row = sounder.resume(tmp_path, steps=128, progress=False, **after).metrics[-1]
    assert (row["replay_held"], row["return_mean"]) == ((held, 0.5) if changed else (2 * held, 1))
    assert best_steps(tmp_path) == (None if changed else 128)
    assert ("environment has changed" in caplog.text) == changed
    row = sounder.resume(tmp_path, steps=192, progress=False, **after).metrics[-1]
    assert row["replay_held"] == (2 if changed else 3) * held


def test_a_run_is_kept_as_it_was_before_a_change(tmp_path):
    held = train(Wage, "dqn", 64, out=tmp_path).metrics[-1]["replay_held"]
    settings = {"env": Wage, "progress": False}
    sounder.resume(tmp_path, steps=384, env_kwargs={"pay": 2}, checkpoint_seconds=0, **settings)
    row = sounder.resume(tmp_path / "before-change-64", steps=128, **settings).metrics[-1]
    assert (row["replay_held"], row["return_mean"]) == (2 * held, 1)


def test_an_edited_data_file_is_a_change(tmp_path, caplog):
    (file := tmp_path / "pay.txt").write_text("1")
    env = edited("self.pay = float(FILE.read_text())", FILE=file)
    train(algo="a2c", steps=64, out=tmp_path / "run", **env)
    file.write_text("2")
    assert sounder.resume(tmp_path / "run", steps=128, progress=False, **env).metrics[-1]["return_mean"] == 2
    assert "(the file pay.txt)" in caplog.text


@pytest.mark.parametrize(
    ("env", "env_kwargs", "changes"),
    [
        (Cue, None, None),
        (Cue, {"visible": False}, None),
        (lambda: Cue(), None, None),
        (Cue, {"visible": True}, 1),
    ],
)
def test_an_older_run_goes_by_its_config(env, env_kwargs, changes, tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2/replay", tmp_path / "run")
    run = sounder.resume(folder, env=env, env_kwargs=env_kwargs, steps=320, progress=False)
    assert run.metrics[-1].get("env_changes") == changes
