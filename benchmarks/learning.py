"""Does it learn? `python -m benchmarks.learning PATTERN...` runs the cases whose names match, seed by seed.

Each case is a `sounder train` command. Results go to benchmarks/results/learning-SUITE.json as they come.
"""

import argparse
import fnmatch
import json
import shlex
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sounder
from benchmarks import harness
from sounder._runs.folder import RunFolder

_CURVE_POINTS = 50


@dataclass(frozen=True)
class Case:
    """`score` is "return" (the final window of training episodes) or "evaluation" (100 greedy episodes).

    The `goal` is for the `summary` of the seeds' scores: "mean", "median", "worst" or "second worst".
    """

    suite: str
    algo: str
    env: str
    flags: str
    goal: float | None
    seeds: tuple[int, ...]
    summary: str = "median"
    score: str = "return"
    variant: str = ""

    @property
    def name(self) -> str:
        return f"{self.suite}/{self.algo}/{self.env}{self.variant}"

    @property
    def command(self) -> str:
        return f"sounder train {self.algo} {self.env} {self.flags}"


def _workers(algo: str) -> int:
    """A central learner's result does not depend on the number of workers, so it gets the cheapest."""
    return 1 if algo in ("ppo", "a2c", "trpo", "reinforce") else 2


def _classic() -> list[Case]:
    five, cases = tuple(range(5)), []
    for algo, workers, steps in (("a3c", "--workers 2", "600k"), ("ppo", "--workers 1", "200k")):
        cases += [
            Case("classic", algo, "CartPole-v1", f"--steps 1M --target 475 {workers}", 475, five, "worst"),
            Case(
                "classic", algo, "Pendulum-v1", f"--steps {steps} {workers}", -200, five, score="evaluation"
            ),
            Case("classic", algo, "Acrobot-v1", f"--steps 100k {workers}", -100, five, score="evaluation"),
        ]
    cases.append(
        Case(
            "classic",
            "nstep-q",
            "CartPole-v1",
            "--steps 600k --workers 2",
            475,
            five,
            "second worst",
            "evaluation",
        )
    )
    tasks = {"CartPole-v1": 475, "Pendulum-v1": -200}
    for algo in ("a2c", "dppo", "trpo", "reinforce", "impala", "appo"):
        for env, goal in list(tasks.items())[: 1 if algo == "reinforce" else 2]:
            flags = f"--steps 2M --target {goal} --workers {_workers(algo)}"
            cases.append(Case("classic", algo, env, flags, goal, five))
            if algo in ("impala", "appo"):
                cases.append(Case("ray", algo, env, f"{flags} --backend ray", goal, five))
    return cases


def _memory() -> list[Case]:
    three, recall = (0, 1, 2), "benchmarks/learning_envs.py:Recall"
    hidden = "benchmarks/learning_envs.py:blind_cartpole"
    cases = [Case("memory", "ppo", hidden, "--memory lstm --steps 1M --target 450 --workers 1", 450, three)]
    for algo in ("a3c", "nstep-q", "a2c", "ppo", "dppo", "trpo", "reinforce", "impala", "appo"):
        stop = "--steps 1M" if algo == "nstep-q" else "--steps 1M --target 0.97 --target-window 500"
        cases.append(
            Case("memory", algo, recall, f"--memory lstm {stop} --workers 1", 0.95, (0,), score="evaluation")
        )
        cases.append(
            Case(
                "memory",
                algo,
                recall,
                "--steps 100k --workers 1",
                None,
                (0,),
                "median",
                "evaluation",
                " (none)",
            )
        )
    return cases


def _mujoco() -> list[Case]:
    envs = ("InvertedPendulum-v5", "InvertedDoublePendulum-v5", "HalfCheetah-v5", "Hopper-v5", "Walker2d-v5")
    goals = {
        "ppo": (980, 8500, 4500, 2400, 3000),
        "dppo": (980, 8500, 4000, 2200, 2700),
        "trpo": (950, None, 3000, 2000, None),
    }
    cases = []
    for algo, row in goals.items():
        for env, goal in zip(envs, row, strict=True):
            flags = f"--steps 1M --workers {_workers(algo)}" + f" --target {goal}" * ("Pendulum" in env)
            seeds = (3, 4, 5) if algo == "dppo" else (0, 1, 2)
            cases += [Case("mujoco", algo, env, flags, goal, seeds, "mean")] * (goal is not None)
    # One seed in Hopper's local optimum decides a mean of three.
    flags, more = "--steps 1M --workers 1", tuple(range(3, 10))
    return [*cases, Case("mujoco", "ppo", "Hopper-v5", flags, None, more, "mean", variant=" (more seeds)")]


def _atari() -> list[Case]:
    pong, stop = "PongNoFrameskip-v4", "--workers 2 --target 18 --target-window 20"
    return [
        Case("atari", "a3c", pong, f"--config atari-a3c {stop}", 18, (2,)),
        Case(
            "atari",
            "a3c",
            pong,
            "--config atari-a3c --workers 2 --seconds 15",
            None,
            (0,),
            variant=" (speed)",
        ),
        Case("atari", "appo", pong, f"--config atari-appo {stop}", 18, (9, 10, 11)),
        Case(
            "atari",
            "appo",
            "BreakoutNoFrameskip-v4",
            "--config atari-appo --seconds 300 --workers 2 --target-window 20",
            None,
            (1,),
        ),
    ]


CASES = {case.name: case for case in (*_classic(), *_memory(), *_mujoco(), *_atari())}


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
        if case.score == "evaluation":
            score = sounder.evaluate(sounder.load(folder.path), case.env, episodes=100, seed=10_000).mean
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


def results(case: Case) -> dict[str, dict[str, Any]]:
    """Each seed's result, if the case has been run."""
    return harness.load(f"learning-{case.suite}").get(case.name, {}).get("seeds", {})


def curve(result: dict[str, Any]) -> tuple[list[int], list[float]]:
    points = [point.split(":") for point in result["curve"].split()]
    return [int(steps) for steps, _ in points], [float(score) for _, score in points]


def table(suite: str) -> str:
    summaries: dict[str, Any] = {
        "mean": statistics.fmean,
        "median": statistics.median,
        "worst": min,
        "second worst": lambda scores: sorted(scores)[:2][-1],
    }
    rows, timed = [], suite == "atari"
    for case in CASES.values():
        if case.suite == suite and (seeds := list(results(case).values())):
            scores = [seed["score"] for seed in seeds]
            digits = 2 if max(map(abs, scores)) <= 1 else 1 if max(map(abs, scores)) < 100 else 0
            overall = summaries[case.summary](scores)
            verdict = (
                None
                if case.goal is None
                else f"{case.goal:,g}" + ("" if overall >= case.goal else " **missed**")
            )
            kind = ", ".join(
                [case.summary] * (len(seeds) > 1) + ["evaluation"] * (case.score == "evaluation")
            )
            minutes = statistics.median(seed["process_seconds"] for seed in seeds) / 60
            rate = statistics.median(seed["steps"] / seed["seconds"] for seed in seeds) if timed else 0
            rows.append(
                [
                    f"`{case.algo} {case.env.removeprefix('benchmarks/')} {case.flags}`",
                    " / ".join(f"{score:,.{digits}f}" for score in scores),
                    f"{overall:,.{digits}f}" + f" ({kind})" * bool(kind),
                    verdict,
                    f"{statistics.median(seed['steps'] for seed in seeds) / 1000:,.0f}k",
                    *([f"{minutes:.1f} min", f"{rate:,.0f}"] if timed else []),
                ]
            )
    header = ["`sounder train ...`", "each seed", "score", "goal", "median steps"]
    return harness.table(header + ["whole process", "steps a second"] * timed, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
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


if __name__ == "__main__":
    main()
