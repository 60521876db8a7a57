"""See that healthy default runs raise no finding: python -m benchmarks.healthy.

Each run has one worker, so that one thread does all the work, and the share of it spent on health is known.
AlphaZero is left out, since a search over Gymnasium's environments takes too long.
"""

import argparse
import functools
import sys
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import sounder
from benchmarks import harness
from sounder._algorithms.registry import ALGORITHMS
from sounder._training.callbacks.findings import HealthMonitor
from sounder._training.diagnostics import Diagnostics
from sounder._training.metrics_log import MetricsLog

_STEPS = {"CartPole-v1": 100_000, "Pendulum-v1": 200_000}
_UNSUITED = {"nstep-q": "Pendulum-v1", "dqn": "Pendulum-v1", "td3": "CartPole-v1"}
_FEWER_STEPS = {"sac": 10, "td3": 10}
_SEEDS = (0, 1, 2)
_HEALTH_WORK = (
    (Diagnostics, "measure"),
    (MetricsLog, "_return_std"),
    (HealthMonitor, "_examine"),
    (HealthMonitor, "on_wait"),
)


def measure(env: str, algo: str, steps: int, seed: int) -> dict[str, Any]:
    """`cost` is the CPU time spent on health, as a share of the CPU time of the training loop's thread."""
    spent, marks = [], []

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*arguments: Any, **named: Any) -> Any:
            started = time.thread_time()
            result = method(*arguments, **named)
            spent.append(time.thread_time() - started)
            return result

        return wrapper

    def mark_start(update: sounder.Update) -> None:
        if not marks:
            marks.append(time.thread_time())

    for owner, name in _HEALTH_WORK:
        mock.patch.object(owner, name, timed(getattr(owner, name))).start()
    try:
        settings = {"steps": steps, "seed": seed, "workers": 1, "on_update": mark_start}
        run = sounder.train(env, algo, progress=False, **settings)
    finally:
        mock.patch.stopall()
    return {
        "seed": seed,
        "return": round(run.metrics[-1]["return_mean"], 1),
        "findings": [finding.code for finding in run.findings],
        "cost": round(sum(spent) / (time.thread_time() - marks[0]), 4),
    }


def table() -> str:
    rows = [
        [
            case["algo"],
            case["env"],
            f"{case['steps']:,}",
            ", ".join(f"{trial['return']:.0f}" for trial in case["trials"]),
            ", ".join(code for trial in case["trials"] for code in trial["findings"]) or "none",
            f"{max(trial['cost'] for trial in case['trials']):.1%}",
        ]
        for case in harness.load("healthy").values()
    ]
    return harness.table(["algorithm", "task", "steps", "returns", "findings", "share of time"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.healthy", description=__doc__)
    parser.add_argument(
        "algos", nargs="*", metavar="ALGO", default=[a for a in ALGORITHMS if a != "alphazero"]
    )
    alarms = 0
    for algo in parser.parse_args().algos:
        for env, usual in _STEPS.items():
            steps = usual // _FEWER_STEPS.get(algo, 1)
            if _UNSUITED.get(algo) != env:
                trials = [measure(env, algo, steps, seed) for seed in _SEEDS]
                harness.save(
                    "healthy", f"{algo} {env}", {"algo": algo, "env": env, "steps": steps, "trials": trials}
                )
                alarms += sum(len(trial["findings"]) for trial in trials)
    print(table())
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
