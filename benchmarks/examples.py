"""Train the example that learns to optimise, and score it: python -m benchmarks.examples."""

import json
import subprocess
import sys

from benchmarks import harness

_COMMAND = "examples/learn_to_optimise.py --seed 0 --json"


def table() -> str:
    result = harness.load("blackbox")["seed 0"]
    row = [
        f"`{result['command']}`",
        f"mean best value: {result['learned']['mean']:.3f}",
        f"random search: {result['random_search']['mean']:.3f}",
        f"{result['training_seconds']:.0f} s",
    ]
    return harness.table(
        ["command", "on 1,000 unseen instances; lower is better", "against", "training"], [row]
    )


def main() -> None:
    output = subprocess.check_output([sys.executable, *_COMMAND.split()], cwd=harness.ROOT, text=True)
    harness.save("blackbox", "seed 0", {"command": f"python {_COMMAND}", **json.loads(output)})
    print(table())


if __name__ == "__main__":
    main()
