"""What the speed benchmark's trials do not cover. Each function is one trial, in a fresh process."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import time
from typing import Any

import gymnasium
import numpy as np

import sounder
from sounder._data.batch import Batch, batch_fields
from sounder._envs.base import AgentGroup, Envs, Placement
from sounder._envs.opening import open_envs
from sounder._envs.source import resolve
from sounder._kernels import cache
from sounder._workers.block import Block

_STEPS = 100


def inventory_as_python() -> gymnasium.Env:
    """A wrapper keeps it from being compiled. `compiled=False` would slow the network too."""
    return gymnasium.Wrapper(sounder.tasks.Inventory())


def _open(env: str, count: int) -> Envs:
    return open_envs(dataclasses.replace(resolve(env), compiled=True), Placement(range(count), seed=0))


def step_only(env: str, envs: int, seconds: float) -> dict[str, Any]:
    """Steps a second under actions drawn beforehand, with resets, and with each step written to a batch."""
    with contextlib.closing(_open(env, envs)) as opened:
        batch = Batch(opened.interface, Block(batch_fields(opened.interface, 0, 0, _STEPS, envs)))
        batch.actions[:] = np.random.default_rng(0).integers(
            opened.interface.actions.sizes, size=batch.actions.shape
        )
        groups = [AgentGroup(opened, [0], opened.interface)]
        groups[0].rollout = batch
        opened.begin(groups)
        steps, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            batch.continue_from(batch)
            for t in range(_STEPS):
                if opened.step(groups, t):
                    opened.reset(groups, t)
            steps += _STEPS * envs
    return {"rate": steps / elapsed}


def opening(env: str, cold: bool) -> dict[str, Any]:
    """Seconds to open the first environment of a process that has loaded the kernels which every run needs."""
    sounder.train("CartPole-v1", steps=1, workers=1, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        if cold:
            ignored = shutil.ignore_patterns("environment-*")
            shutil.copytree(cache._root(), folder, ignore=ignored, dirs_exist_ok=True)
            os.environ["SOUNDER_CACHE"] = folder
        started = time.perf_counter()
        _open(env, 1).close()
        return {"process_seconds": time.perf_counter() - started}
