"""See that a run ten times as long ends with the same memory: python -m benchmarks.memory."""

import sys
import tempfile

import psutil

import sounder
from benchmarks import harness
from benchmarks.chaos import SCHEMES

_USUAL_STEPS, _TOLERANCE = 100_000, 0.1


def measure(algo: str, steps: int) -> float:
    """Resident megabytes of the main process and its two workers, at the last update."""
    sizes = []

    def weigh(update: sounder.Update) -> None:
        if update.steps >= steps:
            main = psutil.Process()
            sizes.append(sum(part.memory_info().rss for part in (main, *main.children())) / 1e6)

    with tempfile.TemporaryDirectory() as out:
        settings = {"workers": 2, "checkpoint_seconds": 1, "on_update": weigh, "progress": False}
        sounder.train("CartPole-v1", algo, steps=steps, out=out, **settings)
    return round(sizes[0], 1)


def table() -> str:
    rows = [
        [scheme, case["algo"], *(f"{size:.0f}" for size in case["megabytes"]), f"{case['growth']:+.1%}"]
        for scheme, case in harness.load("memory").items()
    ]
    lengths = [f"MB after {steps:,} steps" for steps in (_USUAL_STEPS, 10 * _USUAL_STEPS)]
    return harness.table(["scheme", "algorithm", *lengths, "growth"], rows)


def main() -> int:
    lengths, worst = [_USUAL_STEPS, 10 * _USUAL_STEPS], 0.0
    for scheme, algo in SCHEMES.items():
        usual, long = (harness.call("benchmarks.memory:measure", {"algo": algo, "steps": n}) for n in lengths)
        result = {"algo": algo, "steps": lengths, "megabytes": [usual, long], "growth": long / usual - 1}
        harness.save("memory", scheme, result)
        worst = max(worst, long / usual - 1)
    print(table())
    return int(worst > _TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
