"""Time one action of each export: python -m benchmarks.exports.

A time is the median of seven trials on one core, for one observation of HalfCheetah. Each side is called from Python,
and C through ctypes. The C is built with -O2, or for "native" with -O3 -march=native. ONNX Runtime has one thread, and
the quicker of `run` and an I/O binding.
"""

import ctypes
import functools
import runpy
import statistics
import subprocess
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import onnxruntime

import sounder
from benchmarks import harness

_TRIALS, _SECONDS = 7, 0.05
_FLAGS = {"C": ["-O2"], "C, native": ["-O3", "-march=native"]}
_MODELS = {
    "64 × 64": sounder.Model(hidden=(64, 64), activation="tanh"),
    "256 × 256, ReLU": sounder.Model(hidden=(256, 256), activation="relu"),
    "64, LSTM of 64": sounder.Model(hidden=(64,), activation="tanh", memory="lstm", memory_size=64),
}
_ENV = "HalfCheetah-v5"


def _c(agent: sounder.Agent, observation: np.ndarray, flags: list[str], folder: Path) -> Callable[[], Any]:
    library = folder / f"{len(flags)}.so"
    source = agent.export(folder / "policy.c")
    subprocess.run(["cc", "-std=c99", *flags, "-shared", "-fPIC", source, "-lm", "-o", library], check=True)
    arrays = observation.astype(np.float32), agent.initial_state(1), np.zeros(agent.action_space.shape, "f")
    return functools.partial(ctypes.CDLL(str(library)).policy_act, *map(np.ctypeslib.as_ctypes, arrays))


def _onnx(agent: sounder.Agent, observation: np.ndarray, folder: Path) -> dict[str, Callable[[], Any]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(agent.export(folder / "policy.onnx"), options)
    arrays = {"observation": observation[None], "state": agent.initial_state(1)}
    inputs, binding = {x.name: arrays[x.name] for x in session.get_inputs()}, session.io_binding()
    for name, array in inputs.items():
        binding.bind_cpu_input(name, array)
    for output, array in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        binding.bind_ortvalue_output(output.name, onnxruntime.OrtValue.ortvalue_from_numpy(array))
    return {
        "ONNX, run": functools.partial(session.run, None, inputs),
        "ONNX, bound": functools.partial(session.run_with_iobinding, binding),
    }


def measure(model: sounder.Model) -> dict[str, list[float]]:
    """Microseconds in each trial. The sides take turns."""
    agent = sounder.train(_ENV, "ppo", steps=2_000, model=model, workers=1, seed=0, progress=False).agent
    observation = gymnasium.make(_ENV).reset(seed=0)[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        sides = {side: _c(agent, observation, flags, folder) for side, flags in _FLAGS.items()}
        sides |= _onnx(agent, observation, folder)
        in_numpy = runpy.run_path(str(agent.export(folder / "policy.py")))["Policy"]()
    sides["NumPy"], sides["agent.act"] = (functools.partial(x.act, observation) for x in (in_numpy, agent))
    calls = {side: int(_SECONDS * 100 / timeit.timeit(act, number=100)) for side, act in sides.items()}
    trials = [
        {side: timeit.timeit(sides[side], number=n) / n * 1e6 for side, n in calls.items()}
        for _ in range(_TRIALS)
    ]
    return {side: [round(trial[side], 2) for trial in trials] for side in sides}


def table() -> str:
    rows = []
    for name, case in harness.load("exports").items():
        times = {side: statistics.median(trials) for side, trials in case["microseconds"].items()}
        onnx = min(times["ONNX, run"], times["ONNX, bound"])
        cells = *(times[side] for side in _FLAGS), onnx, times["NumPy"], times["agent.act"]
        rows.append([name, *(f"{cell:.1f}" for cell in cells)])
    return harness.table(["network", *_FLAGS, "ONNX Runtime", "NumPy", "`agent.act`"], rows)


def main() -> None:
    compiler = subprocess.check_output(["cc", "--version"], text=True).splitlines()[0]
    tools = {"compiler": compiler, "onnxruntime": onnxruntime.__version__}
    for name, model in _MODELS.items():
        harness.save("exports", name, {"microseconds": measure(model), **tools})
    print(table())


if __name__ == "__main__":
    main()
