"""`sounder tune` from a start that cannot learn: python -m benchmarks.tune"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks import harness

COMMAND = "tune ppo CartPole-v1 --lr 1e-6 --gamma 0.5 --steps 50k --trials 30"


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure() -> None:
    load, cpu, started = os.getloadavg()[0], _cpu_seconds(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "sounder", *COMMAND.split(), "--out", folder, "--json"]
        result = json.loads(subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout)
    spent = {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": _cpu_seconds() - cpu,
        "load_before": load,
    }
    kept = {name: result[name] for name in ("best", "fresh", "trials")}
    harness.save("tune", "rescue", {"command": f"sounder {COMMAND}", **spent, **kept})


def table() -> str:
    case = harness.load("tune")["rescue"]
    trials, fresh = case["trials"], case["fresh"]

    def row(title: str, trial: dict[str, Any], again: dict[str, Any] | None) -> list[Any]:
        return [
            title,
            f"{trial['score']:.0f}",
            again and ", ".join(f"{score:.0f}" for score in again["scores"]),
        ]

    start, defaults = (next(t for t in trials if t["kind"] == kind) for kind in ("start", "defaults"))
    rows = [
        row("the bad start", start, fresh["start"]),
        row("Sounder's defaults, which are always tried", defaults, None),
        row(f"the best, trial {case['best']['trial']}", case["best"], fresh["best"]),
    ]
    pruned = sum(trial["state"] == "pruned" for trial in trials)
    notes = (
        f"`{case['command']}` took {case['seconds']:.0f} s, and {case['cpu_seconds']:.0f} s of CPU time, "
        f"the runs on fresh seeds included. It pruned {pruned} of {len(trials)} trials. "
        "A score is the mean return of the last 100 training episodes; the most is 500."
    )
    return f"{harness.table(['settings', 'score of its trial', 'on fresh seeds'], rows)}\n\n{notes}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="store_true", help="measure nothing")
    if not parser.parse_args().table:
        measure()
    print(table())
