"""Does it learn? `python -m benchmarks.learning PATTERN...` runs the cases whose names match, seed by seed.

Each case is a `sounder train` command. Results go to benchmarks/results/learning-SUITE.json as they come.

The suites are classic, ray, memory, sparse, mujoco, atari and replay, and learning/cases.py has their commands. The
suite sparse needs minigrid, and replay needs the packages in benchmarks/peers/suite.txt. A score is the mean return of
the last 100 training episodes (Atari: 20), unless its case asks for greedy episodes.

Recall asks for one of two cues after ten blank steps, so chance is 0.5. MixedRecall asks after four, with a mask and an
idle continuous action. blind_cartpole hides the velocities. FlipBits has 15 bits, and Reach is MuJoCo's Reacher with a
reward only within 2 cm of its goal.
"""

import argparse
import fnmatch
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import sounder
from benchmarks import harness
from benchmarks.learning.cases import CASES, Case
from benchmarks.learning.table import overall, results
from sounder._runs.folder import RunFolder

_CURVE_POINTS = 50


def _train(case: Case, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        isolate = [sys.executable, "-m", "benchmarks.loopback"] if "--backend ray" in case.flags else []
        command = [
            *isolate,
            sys.executable,
            "-m",
            *shlex.split(case.command),
            f"--seed={seed}",
            f"--out={folder.path}",
        ]
        started, stolen = time.perf_counter(), harness.stolen_seconds()
        harness.run(command, timeout=3600)
        whole, stolen = time.perf_counter() - started, harness.stolen_seconds() - stolen
        rows = [row for row in folder.metrics() if row["return_mean"] is not None]
        last, score = rows[-1], rows[-1]["return_mean"]
        if case.score != "return":
            played = sounder.evaluate(
                sounder.load(folder.path), case.env, episodes=case.episodes, seed=10_000
            )
            wins = [info.get("is_success", False) for info in played.infos]
            score = sum(wins) / len(wins) if case.score == "success" else played.mean
        marks = (last["steps"] * (n + 1) / _CURVE_POINTS for n in range(_CURVE_POINTS))
        points = {
            row["steps"]: row for row in (next(r for r in rows if r["steps"] >= mark) for mark in marks)
        }
        return {
            "score": round(score, 3),
            "steps": last["steps"],
            "seconds": round(last["seconds"], 1),
            "process_seconds": round(whole, 1),
            "stolen_seconds": round(stolen, 1),
            "workers": folder.config()["workers"],
            "findings": [finding.code for finding in folder.findings()],
            "curve": " ".join(f"{steps}:{row['return_mean']:.5g}" for steps, row in points.items()),
        }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument(
        "patterns", nargs="+", metavar="PATTERN", help="such as 'classic/*' or 'mujoco/ppo/*'"
    )
    parser.add_argument("--keep", action="store_true", help="skip the seeds that already have a result")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        for case in (CASES[name] for name in fnmatch.filter(CASES, pattern)):
            seeds = results(case) if arguments.keep else {}
            for seed in (seed for seed in case.seeds if str(seed) not in seeds):
                result = seeds[str(seed)] = _train(case, seed)
                harness.save(f"learning-{case.suite}", case.name, {"command": case.command, "seeds": seeds})
                print(
                    case.name, seed, json.dumps({k: v for k, v in result.items() if k != "curve"}), flush=True
                )
            if case.goal is not None and overall(case) < case.goal:
                print(f"{case.name} scores {overall(case):,g}, short of {case.goal:,g}.")


if __name__ == "__main__":
    main()
