"""Train default PPO on the suite's tasks, each run on one core: python -m benchmarks.suite SIDE... [--half HALF].

The defaults were tuned on one half of the 24 tasks. The other, called unseen, was used only in choosing how the horizon
grows, on other seeds of MountainCarContinuous, LunarLanderContinuous, BipedalWalker, Reacher and Pusher.

A run's return is the mean over its last tenth of training. It is normalised so that random play scores 0 and the good
return in suite/tasks.py scores 1. A half's score is the interquartile mean of its runs, with a 95% interval from
resampling the seeds. POPGym's tasks give every side an LSTM. Stable-Baselines3 has its own defaults and flat
observations. It takes no text, so it gets MiniGrid's observations without the mission. RecurrentPPO has one seed, which
weighs as much as three.

The side `broken` has a learning rate of 0 or 1, or no discount and a huge entropy bonus. A run that diverges and stops
with an error counts as having a finding.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import harness
from benchmarks.speed.sides import VARIABLES
from benchmarks.suite import scores
from benchmarks.suite.tasks import HALVES, TASKS
from sounder._workers.machine import usable_cores

_FAULTS = ({"lr": 0}, {"lr": 1.0}, {"gamma": 0.0, "entropy": 10.0})
"""The side `broken` gives each task one of these, in turn."""
_SEEDS = {"random": 1, "broken": 1, "present": 3, "sb3": 3}


def _seeds(side: str, task: str) -> range:
    """A run of RecurrentPPO with its defaults takes about half an hour, so it gets one."""
    return range(1 if side == "sb3" and TASKS[task].memory else _SEEDS[side])


def _run(side: str, task: str, seed: int) -> dict[str, Any]:
    arguments: dict[str, Any] = {"task": task, "seed": seed}
    if side == "broken":
        arguments["broken"] = _FAULTS[list(TASKS).index(task) % len(_FAULTS)]
    function = side if side in ("random", "sb3") else "sounder"
    return harness.call(
        f"benchmarks.suite.sides:{function}",
        arguments,
        python=harness.peer_python("suite"),
        env=VARIABLES | {"PYTHONPATH": str(harness.ROOT / "src"), "OMP_NUM_THREADS": "1"},
        timeout=3600,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.suite", description=__doc__)
    parser.add_argument("sides", nargs="+", choices=_SEEDS, metavar="SIDE", help=", ".join(_SEEDS))
    parser.add_argument("--half", choices=HALVES, help="only this one")
    parser.add_argument("--keep", action="store_true", help="skip the tasks that already have a result")
    options = parser.parse_args()
    harness.peer_python("suite")
    tasks = [task.id for task in HALVES[options.half]] if options.half else list(TASKS)
    with ThreadPoolExecutor(usable_cores()) as pool:
        started = {
            (side, task): [pool.submit(_run, side, task, seed) for seed in _seeds(side, task)]
            for side in dict.fromkeys(["random", *options.sides])
            for task in tasks
            if not (scores.runs(side, task) and (options.keep or side not in options.sides))
        }
        for (side, task), futures in started.items():
            harness.save(
                f"suite-{side}", task, {"runs": [each.result() for each in futures]}, peers=["suite"]
            )
    print(scores.table(), scores.findings(), sep="\n\n")


if __name__ == "__main__":
    main()
