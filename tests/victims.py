"""An environment that fails on cue, and ways to watch a run from outside."""

import contextlib
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces
from toy_workers import importing_tests

import sounder
from sounder._runs.folder import RunFolder

SCHEMES = ("a2c", "dppo", "impala", "a3c")
"""An algorithm of each scheme."""
SMALL = sounder.Model(hidden=(8,))


def first_time(marker):
    """True once, over all processes."""
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def explode():
    raise RuntimeError("the simulator broke")


def die():
    psutil.Process().kill()


def hang():
    time.sleep(1000)


class Victim(gym.Env):
    """Reward 1 at each of an episode's 10 steps.

    `faults` maps an index to what that environment calls at its 25th step; only once in the run, if there is
    a `folder`. There it also leaves `made-`, `stepped-` and `closed-INDEX-SEED` files.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, folder=None, faults=None):
        self.index, self.own_seed, role = sounder.env_context()
        self.folder = Path(folder) if folder and role == "train" else None
        self.fault = (faults or {}).get(self.index) if role == "train" else None
        self.steps = 0
        self.mark("made")

    def mark(self, event):
        if self.folder:
            (self.folder / f"{event}-{self.index}-{self.own_seed}").touch()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.standard_normal(2, np.float32), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        if self.steps == 1:
            self.mark("stepped")
        if (
            self.steps == 25
            and self.fault
            and not (self.folder and not first_time(self.folder / f"fault-{self.index}"))
        ):
            self.fault()
        return self.np_random.standard_normal(2, np.float32), 1.0, False, self.t == 10, {}

    def close(self):
        self.mark("closed")


def marks(folder, event, index="*"):
    return {path.name.partition("-")[2] for path in folder.glob(f"{event}-{index}-*")}


def train(env=Victim, algo="a2c", **settings):
    return sounder.train(env, algo, **{"workers": 1, "envs": 4, "model": SMALL} | settings)


def eventually(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def assert_whole(path, run=None):
    """The rows follow on from each other, and end where the latest checkpoint does."""
    folder = RunFolder(path)
    rows = folder.metrics()
    assert rows[-1]["steps"] == folder.checkpoint_steps()[-1]
    for before, after in pairwise([{"steps": 0, "seconds": 0}, *rows]):
        # A row's speed is over the steps that it covers, so a missing row would show.
        covered = after["steps_per_second"] * (after["seconds"] - before["seconds"])
        assert after["steps"] > before["steps"]
        assert abs(covered / (after["steps"] - before["steps"]) - 1) < 1e-4
    assert run is None or run.metrics == rows


def _as_in_a_small_container():
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for number in (signal.SIGINT, signal.SIGHUP):  # A shell may have told the tests to ignore them.
        signal.signal(number, signal.SIG_DFL)


class Command(subprocess.Popen):
    """`sounder WORDS` in a process group of its own."""

    def __init__(self, *words):
        super().__init__(
            [sys.executable, "-m", "sounder", *map(str, words)],
            env=importing_tests(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=_as_in_a_small_container,
        )

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)


def alive(processes):
    living = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            living += [process] * (process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return living


def workers():
    """Those of this process."""
    return [
        child for child in alive(psutil.Process().children()) if "local.worker" in " ".join(child.cmdline())
    ]
