"""Train on the suite's tasks for a minute each, on an idle machine: python -m benchmarks.auto SIDE... [--seeds N].

The side `auto` has both cores. The side `single` runs PPO and SAC or DQN side by side, on one core each. A score is the
greedy return over 10 to 100 episodes, normalised as in benchmarks.suite. A half is summed up twice: by the suite's
interquartile mean, with a 95% interval from resampling seeds, and by the mean, with one from resampling tasks. The side
`released` is the default PPO of version 0.1.0, on both cores. The saved results are from `auto single released --half
unseen` and `auto single --half tuned`, which take over three hours together. The sides take turns on each task.
"""

import argparse
import fnmatch
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.auto import scores
from benchmarks.speed.sides import VARIABLES
from benchmarks.suite.tasks import HALVES, TASKS

_RELEASE = "a0c8e11"
_SIDES = {"auto": ["auto"], "single": ["ppo", "replay"], "released": ["released"]}
"""The two single algorithms run side by side, on one core each. The others have both cores."""


def _run(side: str, task: str, seed: int, source: Path) -> dict[str, Any]:
    algo, workers = "ppo" if side == "released" else side, 1 if side in _SIDES["single"] else None
    return harness.call(
        "benchmarks.auto.sides:run",
        {"task": task, "algo": algo, "seed": seed, "workers": workers},
        python=harness.peer_python("suite"),
        env=VARIABLES | {"PYTHONPATH": str(source / "src"), "OMP_NUM_THREADS": "1"},
    )


def _measure(sides: list[str], task: str, seed: int, source: Path) -> None:
    if all(len(scores.runs(side, task)) > seed for side in sides):
        return
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda side: _run(side, task, seed, source), sides))
    for side, result in zip(sides, results, strict=True):
        harness.save(
            f"auto-{side}", task, {"runs": [*scores.runs(side, task)[:seed], result]}, peers=["suite"]
        )
        print(side, task, seed, result, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.auto", description=__doc__)
    parser.add_argument("sides", nargs="+", choices=_SIDES, metavar="SIDE", help=", ".join(_SIDES))
    parser.add_argument("--half", choices=HALVES, help="only this one")
    parser.add_argument("--tasks", default="*", metavar="PATTERN", help="only the tasks that match")
    parser.add_argument("--seeds", type=int, default=3, help="run the seeds below this that have no result")
    options = parser.parse_args()
    tasks = fnmatch.filter(
        [task.id for task in HALVES[options.half]] if options.half else TASKS, options.tasks
    )
    with tempfile.TemporaryDirectory() as released:
        if "released" in options.sides:
            archive = subprocess.check_output(["git", "archive", _RELEASE, "src"], cwd=harness.ROOT)
            subprocess.run(["tar", "-x"], input=archive, cwd=released, check=True)
        for seed in range(options.seeds):
            for task in tasks:
                for name in options.sides:
                    _measure(_SIDES[name], task, seed, Path(released) if name == "released" else harness.ROOT)


if __name__ == "__main__":
    main()
