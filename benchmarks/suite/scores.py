"""The suite's saved runs as one score for each side and half, and as tables."""

import statistics
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.suite.tasks import HALVES, TASKS

NAMES = {"present": "Sounder", "sb3": "Stable-Baselines3"}
_RESAMPLES = 2000
_LEARNT, _NOT_LEARNT = 0.2, 0.1
"""Normalised scores above which a finding is a false alarm, and below which the lack of one is a miss."""


def runs(side: str, task: str) -> list[dict[str, Any]]:
    return harness.load(f"suite-{side}").get(task, {}).get("runs", [])


def normalised(side: str, task: str) -> np.ndarray:
    """Of each seed."""
    return normalise(task, runs(side, task))


def normalise(task: str, results: list[dict[str, Any]]) -> np.ndarray:
    chance = statistics.fmean(run["return"] for run in runs("random", task))
    return (np.array([run["return"] for run in results]) - chance) / (TASKS[task].good - chance)


def interquartile_mean(scores: np.ndarray) -> np.ndarray:
    """Along the last axis."""
    quarter = scores.shape[-1] // 4
    return np.sort(scores)[..., quarter : scores.shape[-1] - quarter].mean(-1)


def estimate(by_task: list[np.ndarray]) -> tuple[float, float, float]:
    """With a 95% interval, from resampling each task's seeds (Agarwal et al. 2021). Tasks weigh the same."""
    most = max(map(len, by_task))
    by_task = [np.resize(seeds, most) for seeds in by_task]
    rng = np.random.default_rng(0)
    resampled = np.hstack([rng.choice(seeds, (_RESAMPLES, len(seeds))) for seeds in by_task])
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(interquartile_mean(np.hstack(by_task))), low, high


def table() -> str:
    """Return each half's score, and the mean score on each task that both sides have run."""
    rows = []
    for half, tasks in HALVES.items():
        row = [f"**{half} half**"]
        for side in NAMES:
            whole = all(runs(side, task.id) for task in tasks)
            scores = estimate([normalised(side, task.id) for task in tasks]) if whole else None
            row.append(scores and "**{:.2f}** ({:.2f}–{:.2f})".format(*scores))
        rows.append(row)
        for task in tasks:
            if all(runs(side, task.id) for side in NAMES):
                rows.append([task.id, *(f"{normalised(side, task.id).mean():z.2f}" for side in NAMES)])
    return harness.table(["task", *NAMES.values()], rows)


def findings() -> str:
    usual = [
        pair
        for task in TASKS
        if runs("present", task)
        for pair in zip(normalised("present", task), runs("present", task), strict=True)
    ]
    groups = {
        f"defaults, score above {_LEARNT}": [run for score, run in usual if score > _LEARNT],
        f"defaults, score {_NOT_LEARNT}–{_LEARNT}": [
            run for score, run in usual if _NOT_LEARNT <= score <= _LEARNT
        ],
        f"defaults, score below {_NOT_LEARNT}": [run for score, run in usual if score < _NOT_LEARNT],
        "broken on purpose": [run for task in TASKS for run in runs("broken", task)],
    }
    rows = [
        [name, f"{sum(bool(run['findings']) for run in each)} of {len(each)}"]
        for name, each in groups.items()
        if each
    ]
    return harness.table(["runs", "with a finding"], rows)
