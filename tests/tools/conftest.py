import subprocess
import sys
import time

import pytest

from sounder._cli import main

ENVS = '''
import gymnasium as gym
import numpy as np


class Match(gym.Env):
    """Four steps; the reward is 1 for repeating the bit that is shown."""

    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show(), {}

    def show(self):
        self.bit = int(self.np_random.integers(2))
        return np.array([self.bit], np.float32)

    def step(self, action):
        reward, self.time = float(action == self.bit), self.time + 1
        return self.show(), reward, self.time == 4, False, {}


class Graded(Match):
    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        return observation, reward, terminated, truncated, {"wrong": 1 - reward}


class Broken(Match):
    def step(self, action):
        raise RuntimeError("the belt snapped")
'''


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `sounder` in an empty folder that has envs.py, and gives its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "envs.py").write_text(ENVS)

    def run(words, *more):
        capsys.readouterr()
        code = main([*words.split(), *map(str, more)])
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def interrupt(command):
    """Starts `sounder` as a process, signals it once `ready()`, and gives its exit code and stderr."""

    def run(words, ready, number):
        # A test runner in the background may have been told to ignore SIGINT, and children inherit that.
        boot = "import signal, sys; signal.signal(2, signal.default_int_handler); import sounder.__main__"
        with subprocess.Popen(
            [sys.executable, "-c", boot, *words.split()], stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                while not ready() and process.poll() is None:
                    time.sleep(0.02)
                process.send_signal(number)
                errors = process.communicate(timeout=120)[1]
            finally:
                process.kill()
        return process.returncode, errors

    return run
