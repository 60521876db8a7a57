"""Trials beyond the speed benchmark's, each in a fresh process. They use only Sounder's public interface."""

import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import psutil

import sounder
from benchmarks.speed.trials import train

_POLL_SECONDS = 0.01


def origin() -> str:
    return sounder.__file__


def busy_command(command: str, seconds: float, seed: int) -> dict[str, Any]:
    """The rate of `sounder COMMAND` and the cores that it keeps busy, from its first row of metrics to a later one."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        process = psutil.Popen(
            [sys.executable, "-m", "sounder", *command.split(), f"--seed={seed}", f"--out={folder}"]
        )

        def next_row() -> tuple[float, float, int]:
            """The time, the CPU time and the steps, as the row is written."""
            known = len(_lines(metrics))
            while len(lines := _lines(metrics)) == known:
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, command)
                time.sleep(_POLL_SECONDS)
            family = [process, *process.children(recursive=True)]
            spent = sum(times.user + times.system for times in (each.cpu_times() for each in family))
            return time.perf_counter(), spent, json.loads(lines[-1])["steps"]

        try:
            first = next_row()
            time.sleep(seconds)
            elapsed, spent, steps = (after - before for before, after in zip(first, next_row(), strict=True))
        finally:
            if process.poll() is None:
                process.terminate()
                process.wait()
    return {"rate": steps / elapsed, "cores": spent / elapsed, "seconds": elapsed}


def _lines(file: Path) -> list[str]:
    return file.read_text().split("\n")[:-1] if file.exists() else []


def _products(env: str, hidden: list[int]) -> list[tuple[int, int, bool]]:
    """Each layer of actor and critic: its inputs, its outputs, and whether its inputs need a gradient."""
    with gym.make(env) as made:
        (observations,), (actions,) = made.observation_space.shape, made.action_space.shape
    return [
        (inputs, outputs, depth > 0)
        for head in (actions, 1)
        for depth, (inputs, outputs) in enumerate(itertools.pairwise([observations, *hidden, head]))
    ]


def _flops_per_sample(layers: list[tuple[int, int, bool]]) -> int:
    return sum(2 * inputs * outputs * (2 + to_inputs) for inputs, outputs, to_inputs in layers)


def learning_flops(
    env: str, settings: dict[str, Any], model: dict[str, Any], **options: Any
) -> dict[str, Any]:
    """The FLOP rate of the gradient steps' matrix products, over the whole of the learning phase."""
    result = train(env, settings=settings, model=model, **options)
    per_step = settings["epochs"] * _flops_per_sample(_products(env, model["hidden"]))
    return result | {"flops": per_step * result["rate"] / result["time_learn"]}


def torch_flops(
    env: str, hidden: list[int], minibatch: int, threads: int, seconds: float, seed: int
) -> dict[str, Any]:
    """The FLOP rate of `torch.mm` on the same products, into arrays that are made once."""
    import torch

    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    layers, operands = _products(env, hidden), []
    for inputs, outputs, to_inputs in layers:
        values, weights = torch.randn(minibatch, inputs), torch.randn(outputs, inputs)
        gradients = torch.randn(minibatch, outputs)
        operands += [(values, weights.T), (gradients.T, values), *[(gradients, weights)] * to_inputs]
    products = [(left, right, torch.mm(left, right)) for left, right in operands]
    steps, begun = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - begun) < seconds:
        for left, right, out in products:
            torch.mm(left, right, out=out)
        steps += 1
    return {"flops": steps * minibatch * _flops_per_sample(layers) / elapsed}
