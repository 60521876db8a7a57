"""Train the examples on the bundled tasks, and score them: python -m benchmarks.examples."""

import json
import subprocess
import sys

from benchmarks import harness

_SCRIPTS = {"tsp": "examples/tsp.py", "blackbox": "examples/learn_to_optimise.py"}


def table() -> str:
    tour, optimiser = (harness.load(name)["seed 0"] for name in _SCRIPTS)
    rows = [
        (tour, "mean tour", tour["learned"], f"nearest neighbour: {tour['nearest_neighbour']:.3f}"),
        (
            optimiser,
            "mean best value",
            optimiser["learned"]["mean"],
            f"random search: {optimiser['random_search']['mean']:.3f}",
        ),
    ]
    return harness.table(
        ["command", "on 1,000 unseen instances; lower is better", "against", "training"],
        (
            [f"`{r['command']}`", f"{name}: {value:.3f}", other, f"{r['training_seconds']:.0f} s"]
            for r, name, value, other in rows
        ),
    )


def main() -> None:
    for name, script in _SCRIPTS.items():
        command = f"{script} --seed 0 --json"
        output = subprocess.check_output([sys.executable, *command.split()], cwd=harness.ROOT, text=True)
        harness.save(name, "seed 0", {"command": f"python {command}", **json.loads(output)})
    print(table())


if __name__ == "__main__":
    main()
