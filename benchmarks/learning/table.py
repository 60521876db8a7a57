"""The saved results of the learning benchmark, as curves and tables."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks import harness
from benchmarks.learning.cases import CASES, Case

_SUMMARIES: dict[str, Any] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "worst": min,
    "second worst": lambda scores: sorted(scores)[:2][-1],
}
# These are as their authors report them, on earlier versions of the tasks.
_ROBOTS = ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5")
_PUBLISHED_AT_1M = {"Tianshou's PPO": (5784, 2609, 3589, 3258, 787)}
_PUBLISHED_AT_100K = {"published SAC": (6156, 1103, 690, 747, 632), "CrossQ": (8112, 2764, 3914, 2299, 2603)}


def results(case: Case) -> dict[str, dict[str, Any]]:
    """Each seed's result, if the case has been run."""
    return harness.load(f"learning-{case.suite}").get(case.name, {}).get("seeds", {})


def curve(result: dict[str, Any]) -> tuple[list[int], list[float]]:
    points = [point.split(":") for point in result["curve"].split()]
    return [int(steps) for steps, _ in points], [float(score) for _, score in points]


def overall(case: Case) -> float:
    return _SUMMARIES[case.summary]([seed["score"] for seed in results(case).values()])


def _taken(suite: str) -> list[Case]:
    return [case for case in CASES.values() if case.suite == suite and results(case) and not case.variant]


def _task(case: Case) -> str:
    return re.sub(r".*[:/]|(NoFrameskip)?-v\d+$", "", case.env)


def _cell(case: Case) -> str:
    """Return the median steps to the case's target if every seed reached it, and otherwise the scores."""
    seeds, target = list(results(case).values()), case.flag("target")
    scores = [seed["score"] for seed in seeds]
    if target and min(scores) >= float(target):
        cell = f"{float(target):,g} in {statistics.median(seed['steps'] for seed in seeds) / 1000:,.0f}k"
    else:
        cell = harness.spread(scores, "{:.1f}" if max(map(abs, scores)) < 50 else "{:,.0f}")
    return cell if len(seeds) > 1 else f"{cell} (one seed)"


def _by_task(cases: Sequence[Case], published: Mapping[str, Sequence[int]]) -> str:
    algos = list(dict.fromkeys(case.algo for case in cases))
    cells = {(case.env, case.algo): _cell(case) for case in cases}
    for name, scores in published.items():
        cells |= {(env, name): f"{score:,}" for env, score in zip(_ROBOTS, scores, strict=True)}
    tasks = {case.env: _task(case) for case in cases}
    rows = ([task, *(cells.get((env, name)) for name in (*algos, *published))] for env, task in tasks.items())
    return harness.table(["task", *map(str.upper, algos), *published], rows)


def classic() -> str:
    rows: dict[str, dict[str, str]] = {}
    for case in _taken("classic"):
        budget = "" if case.flag("target") else f" after {case.flag('steps')}"
        rows.setdefault(f"`{case.algo}`", {})[_task(case)] = _cell(case) + budget
    tasks = list(dict.fromkeys(map(_task, _taken("classic"))))
    return harness.table(["algorithm", *tasks], ([algo, *map(row.get, tasks)] for algo, row in rows.items()))


def mujoco() -> str:
    return _by_task([case for case in _taken("mujoco") if "Pendulum" not in case.env], _PUBLISHED_AT_1M)


def sac() -> str:
    cases = [case for case in _taken("replay") if case.algo == "sac" and case.flag("steps") == "100k"]
    return _by_task(cases, _PUBLISHED_AT_100K)


def dqn() -> str:
    return _by_task([case for case in _taken("replay") if case.flag("steps") == "300k"], {})


def atari() -> str:
    rows = []
    for case in _taken("atari"):
        minutes = statistics.median(seed["process_seconds"] for seed in results(case).values()) / 60
        processor = harness.generation(harness.load("learning-atari")[case.name])
        rows.append([f"{case.algo.upper()}, {_task(case)}", _cell(case), f"{minutes:.1f}", processor])
    return harness.table(["case", "score", "median minutes", "CPU"], rows)
