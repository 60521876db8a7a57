"""Sounder's side of the speed benchmark. Each function is one trial, in a fresh process."""

import functools
import itertools
import os
import pkgutil
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym

import sounder
from benchmarks.speed import envs as speed_envs
from benchmarks.speed import nodes as speed_nodes

PHASES = ("time_env", "time_act", "time_learn", "time_wait")


def _numpy_cartpole(count: int) -> gym.vector.VectorEnv:
    return gym.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point")


def _sleeping(seconds: float, slow_index: int | None) -> gym.Env:
    return speed_envs.Sleeping(10 * seconds if sounder.env_context().index == slow_index else seconds)


def _environment(env: str, sleep: float, slow_index: int | None) -> Any:
    if sleep:
        return functools.partial(_sleeping, sleep, slow_index)
    if env == speed_envs.NUMPY_VECTOR:
        return sounder.Vectorized(_numpy_cartpole)
    return functools.partial(speed_envs.make, env) if env == speed_envs.HIDDEN_VELOCITIES else env


def _model(model: dict[str, Any] | str | None) -> Any:
    """From the fields of a `Model`, or the name of a network as `module:class`."""
    if isinstance(model, dict):
        return sounder.Model(**model | {"hidden": tuple(model["hidden"])})
    return model and pkgutil.resolve_name(model)


def train(
    env: str,
    algo: str,
    settings: dict[str, Any],
    model: dict[str, Any] | str,
    extra_loss: str | None = None,
    compiled: bool = True,
    sleep: float = 0,
    slow_index: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """The rate and time split after the first row of metrics, and the best mean return on the way."""
    run = sounder.train(
        _environment(env, sleep, slow_index),
        getattr(sounder, algo)(**settings),
        model=_model(model),
        extra_loss=extra_loss and pkgutil.resolve_name(extra_loss),
        compiled=compiled,
        progress=False,
        **options,
    )
    rows = run.metrics if len(run.metrics) > 1 else [{"steps": 0, "seconds": 0}, *run.metrics]
    seconds = rows[-1]["seconds"] - rows[0]["seconds"]
    returns = [row["return_mean"] for row in run.metrics if row["return_mean"] is not None]
    result = {
        "rate": (rows[-1]["steps"] - rows[0]["steps"]) / seconds,
        "steps": run.steps,
        "seconds": run.seconds,
        "return": max(returns, default=None),
        "final_return": returns[-1] if returns else None,
    }
    if "target" in options:
        result["reached"] = run.stop_reason == "target"
    for key in PHASES:
        spans = [
            (b["seconds"] - a["seconds"], b[key])
            for a, b in itertools.pairwise(rows)
            if b.get(key) is not None
        ]
        if spans:
            result[key] = sum(span * value for span, value in spans) / sum(span for span, _ in spans)
    return result


def lowering(model: str, built_in: dict[str, Any], **options: Any) -> dict[str, Any]:
    """How much longer a run of one update takes with a network of the user's than with the built-in one."""

    def seconds(each: dict[str, Any] | str) -> float:
        start = time.perf_counter()
        train(model=each, steps=1, **options)
        return time.perf_counter() - start

    _model(model)  # Imports PyTorch.
    seconds(built_in)  # Imports the rest, and loads the kernels.
    usual, own = seconds(built_in), seconds(model)
    return {"seconds": own - usual, "built_in_run": usual, "own_run": own}


def learner_cost(rollout: int, envs: int, workers: int, **options: Any) -> dict[str, Any]:
    """CPU time of IMPALA's whole learning process, calls and bookkeeping included, for one actor's rollout."""
    marks: list[tuple[int, float]] = []
    sounder.train(
        "CartPole-v1",
        sounder.IMPALA(rollout=rollout),
        envs=envs,
        workers=workers,
        on_update=lambda update: marks.append((update.steps, time.process_time())),
        progress=False,
        **options,
    )
    (first, started), (last, ended) = marks[len(marks) // 4], marks[-1]
    return {"seconds_per_rollout": (ended - started) / ((last - first) / (rollout * envs / workers))}


def on_nodes(nodes: int, **options: Any) -> dict[str, Any]:
    """Train on a cluster, and also measure the learner's CPU time and its node's traffic for one actor's rollout."""
    workers, marks = options["workers"], []

    def mark(update: sounder.Update) -> None:
        marks.append((update.steps, time.process_time(), speed_nodes.bytes_exchanged()))

    with speed_nodes.cluster(nodes, workers // nodes):
        result = train(backend="ray", on_update=mark, **options)
    steps, seconds, traffic = (b - a for a, b in zip(marks[len(marks) // 4], marks[-1], strict=True))
    rollouts = steps / (options["settings"]["rollout"] * options["envs"] / workers)
    remote = rollouts * (nodes - 1) / nodes
    return result | {"seconds_per_rollout": seconds / rollouts, "bytes_per_rollout": traffic / remote}


class _ReportsMemory(gym.Wrapper):
    """Writes down the peak memory of the process that closes it."""

    def __init__(self, folder: str) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._folder = folder

    def close(self) -> None:
        # Not getrusage, whose peak a process inherits from its parent.
        kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        Path(self._folder, str(os.getpid())).write_text(kilobytes)
        super().close()


def worker_memory(algo: str, model: str | None = None, **options: Any) -> dict[str, Any]:
    """The largest peak resident size among the worker processes, shared libraries included."""
    with tempfile.TemporaryDirectory() as folder:
        sounder.train(
            functools.partial(_ReportsMemory, folder),
            algo,
            model=_model(model),
            compiled=True,
            progress=False,
            **options,
        )
        peaks = [int(file.read_text()) for file in Path(folder).iterdir() if file.name != str(os.getpid())]
    return {"megabytes": max(peaks) * 1024 / 1e6}
