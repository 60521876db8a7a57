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


def _overall(scores: list[float]) -> str:
    """Return the mean, with a 95% interval from resampling the tasks."""
    means = np.random.default_rng(0).choice(scores, (_RESAMPLES, len(scores))).mean(1)
    return "{:.2f} ({:.2f}–{:.2f})".format(np.mean(scores), *np.percentile(means, [2.5, 97.5]))


def table() -> str:
    """Return each half's score, and the tasks on which "auto" is well behind the better single algorithm."""
    rows, sides = [], {side: name for side, name in _NAMES.items() if harness.load(f"auto-{side}")}
    for half, tasks in HALVES.items():
        if not (ids := [task.id for task in tasks if runs("auto", task.id) and runs("ppo", task.id)]):
            continue
        whole = [side for side in sides if all(runs(side, task) for task in ids)]
        cells = [_overall([_score(side, task) for task in ids]) if side in whole else None for side in sides]
        rows.append([f"mean of {len(ids)} {half} tasks", *cells])
        for task in ids:
            if _score("auto", task) < _CLOSE * max(_score("ppo", task), _score("replay", task)):
                rows.append(
                    [task, *(f"{_score(side, task):.2f}" if side in whole else None for side in sides)]
                )
    return harness.table(["task", *sides.values()], rows)
