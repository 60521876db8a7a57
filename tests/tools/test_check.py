import json
import os
import threading
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from planted import OwnSeed, Sign

import sounder
from sounder._cli import main
from sounder._tools.check import copies


@pytest.fixture
def check(monkeypatch):
    """Without the worker process, and bounded by steps so that a loaded machine sees as much."""
    monkeypatch.setattr(copies, "send_to_worker", lambda *arguments: None)
    monkeypatch.setattr("sounder._tools.check.play._MOST_STEPS", 5000)
    monkeypatch.setattr("sounder._tools.check.driver._COMPARED_STEPS", 30)
    return lambda env: sounder.check(env, seconds=100)


class Unseeded(Sign):
    def draw(self):
        return np.random.default_rng().standard_normal(2, np.float32)


class Global(Sign):
    def draw(self):
        return np.random.standard_normal(2).astype(np.float32)


class Reseeded(Sign):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=0)


class Narrow(Sign):
    observation_space = spaces.Box(-3, 3, (2,), np.float32)


class Reusing(Sign):
    def __init__(self):
        super().__init__()
        self.buffer = np.zeros(2, np.float32)

    def observe(self):
        self.buffer[:] = super().observe()
        return self.buffer


class Terminating(Sign):
    def step(self, action):
        observation, reward, _, truncated, info = super().step(action)
        return observation, reward, truncated, False, info


class Sharing(Sign):
    position: ClassVar = [0.0]

    def observe(self):
        self.position[0] = self.position[0] + 1 if self.t else 0
        return super().observe() + np.float32(self.position[0])


class Exclusive(Sign):
    port = threading.Lock()

    def __init__(self):
        super().__init__()
        if not self.port.acquire(blocking=False):
            raise OSError("Address already in use")

    def close(self):
        self.port.release()


class Masked(Sign):
    """Only the right action is legal, until the mask is empty at step `stuck`."""

    def __init__(self, stuck=None):
        super().__init__()
        self.stuck = stuck

    def action_masks(self):
        return np.array([self.state[0] <= 0, self.state[0] > 0]) & (self.t != self.stuck)


class Misnamed(Sign):
    def step(self, action):
        return *super().step(action)[:4], {"legal_actions": [0, 1]}


class OldApi(Sign):
    def step(self, action):
        observation, reward, _, truncated, _ = super().step(action)
        return observation, reward, truncated, {"TimeLimit.truncated": truncated}


@pytest.mark.parametrize(
    ("env", "code", "words"),
    [
        (Unseeded, "seed_ignored", "same seed"),
        (OwnSeed, "seed_ignored", "Different seeds"),
        (Narrow, "observation_outside_space", "from -3 to 3"),
        (Sharing, "shared_state", "another was being stepped"),
        (Exclusive, "shared_state", "Address already in use"),
        (lambda: Masked(stuck=4), "env_error", "allows no action"),
        (lambda: Sign(observation_scale=np.nan), "env_error", "holds nan"),
        (lambda: Sign(reward=lambda right, t: 1 / (t - 7)), "env_error", "ZeroDivisionError"),
        (lambda: Sign(reward=lambda right, t: np.inf), "env_error", "the reward is inf"),
    ],
)
def test_a_fault_is_an_error(check, env, code, words):
    report = check(env)
    assert [error.code for error in report.errors] == [code]
    assert words in report.errors[0].message
    assert not report.ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "code"),
    [
        (Global, "global_randomness"),
        (Reseeded, "deterministic"),
        (Reusing, "reused_buffer"),
        (Terminating, "time_limit_as_termination"),
        (Misnamed, "mask_unused"),
        (OldApi, "gymnasium_checker"),
        (lambda: Sign(length=None), "episodes_never_end"),
        (lambda: Sign(reward=lambda *_: 0), "no_reward"),
        (lambda: Sign(reward=lambda *_: -1), "constant_reward"),
    ],
)
def test_what_may_be_intended_is_a_warning(check, env, code):
    report = check(env)
    assert code in [warning.code for warning in report.warnings]
    assert report.ok


def vector(mode):
    return sounder.Vectorized(lambda n: gym.vector.SyncVectorEnv([Sign] * n, autoreset_mode=mode))


@pytest.mark.slow
@pytest.mark.parametrize("env", [Sign, Sign(), "planted:Sign", *map(vector, gym.vector.AutoresetMode)])
def test_every_form_of_a_sound_environment_passes_with_the_known_random_return(check, env):
    report = check(env)
    assert report.findings == []
    assert set(report.lengths) == {10}
    assert report.random_return == pytest.approx(5, abs=0.4)
    assert report.workers >= 1


def test_a_step_that_only_resets_is_not_counted(check):
    report = check(sounder.Vectorized(lambda n: gym.make_vec("CartPole-v1", n, "vector_entry_point")))
    assert report.findings == []
    assert report.returns == report.lengths


def test_random_play_obeys_masks(check):
    report = check(Masked)
    assert (report.masks, report.random_return, report.ok) == ("method", 10, True)


@pytest.mark.slow
def test_what_cannot_reach_or_run_in_a_worker_is_an_error():
    lock, here = threading.Lock(), os.getpid()
    for env, words in [
        (lambda: lock and Sign(), "cannot pickle"),
        (lambda: {here: Sign()}[os.getpid()], "KeyError"),
    ]:
        report = sounder.check(env, seconds=0.05)
        assert ([error.code for error in report.errors], report.workers) == (["not_sendable"], 1)
        assert words in report.errors[0].message


@pytest.mark.slow
def test_the_command_exits_with_1_on_an_error_and_2_on_a_wrong_name(capsys):
    assert main(["check", "CartPole-v1", "--seconds", "0.1"]) == 0
    assert "No problems found." in capsys.readouterr().out
    arguments = ["planted:Sign", "--env-kwargs", "observation_scale=1e999", "--json"]
    assert main(["check", *arguments]) == 1
    assert json.loads(capsys.readouterr().out)["errors"][0]["code"] == "env_error"
    assert main(["check", "CartPol-v1"]) == 2
