"""A short run of APPO on Pong with its learner on the CPU, and one with it on a GPU."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.speed.sides import command_seconds


def _measure(device: str, seconds: float) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        command = f"train appo PongNoFrameskip-v4 --config atari-appo --seed 0 --seconds {seconds} --device {device}"
        command_seconds(*command.split(), "--out", str(out))
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    last = rows[-1]
    return {
        "rate": last["steps"] / last["seconds"],
        "seconds_per_rollout": last["learner_seconds_per_rollout"],
        "explained_variance": last["explained_variance"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("devices", nargs="*", default=["cpu", "cuda"])
    parser.add_argument("--seconds", type=float, default=30, help="of each run")
    options = parser.parse_args()
    results = {device: _measure(device, options.seconds) for device in options.devices}
    header = ["learner", "steps a second", "the learner's time for a rollout", "explained variance"]
    rows = (
        [
            name,
            f"{x['rate']:,.0f}",
            f"{1e3 * x['seconds_per_rollout']:.1f} ms",
            f"{x['explained_variance']:.2f}",
        ]
        for name, x in results.items()
    )
    print(harness.table(header, rows))


if __name__ == "__main__":
    main()
