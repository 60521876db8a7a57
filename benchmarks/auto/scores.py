"""The saved runs of a minute each, as a table."""

from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.suite import scores as suite
from benchmarks.suite.tasks import HALVES

_NAMES = {
    "auto": '`"auto"`',
    "ppo": "PPO, one core",
    "replay": "SAC or DQN, one core",
    "released": "0.1.0's PPO",
}
_RESAMPLES, _CLOSE = 2000, 0.9


def runs(side: str, task: str) -> list[dict[str, Any]]:
    return harness.load(f"auto-{side}").get(task, {}).get("runs", [])


def _score(side: str, task: str) -> float:
    return float(suite.normalise(task, runs(side, task)).mean())


def _over_seeds(side: str, tasks: list[str]) -> tuple[float, ...]:
    """Return the suite's kind of score, whose interval says how far other seeds could move it."""
    return suite.estimate([suite.normalise(task, runs(side, task)) for task in tasks])


def _over_tasks(side: str, tasks: list[str]) -> tuple[float, ...]:
    """Return the mean, with a 95% interval that says how far other tasks could move it."""
    scores = [_score(side, task) for task in tasks]
    means = np.random.default_rng(0).choice(scores, (_RESAMPLES, len(scores))).mean(1)
    return float(np.mean(scores)), *np.percentile(means, [2.5, 97.5])


def table() -> str:
    """Return each half's scores, and the tasks on which "auto" is well behind the better single algorithm."""
    rows, sides = [], {side: name for side, name in _NAMES.items() if harness.load(f"auto-{side}")}
    for half, tasks in HALVES.items():
        if not (ids := [task.id for task in tasks if runs("auto", task.id) and runs("ppo", task.id)]):
            continue
        whole = [side for side in sides if all(runs(side, task) for task in ids)]
        for name, overall in {"score": _over_seeds, "mean": _over_tasks}.items():
            cells = {side: "{:.2f} ({:.2f}–{:.2f})".format(*overall(side, ids)) for side in whole}
            rows.append([f"{name} of {len(ids)} {half} tasks", *map(cells.get, sides)])
        for task in ids:
            if _score("auto", task) < _CLOSE * max(_score("ppo", task), _score("replay", task)):
                cells = {side: f"{_score(side, task):z.2f}" for side in whole}
                rows.append([task, *map(cells.get, sides)])
    return harness.table(["task", *sides.values()], rows)
