"""How exploitable is default self-play at Leduc poker? `python -m benchmarks.games.poker` trains on three seeds.

Exploitability is the chips that a best response wins in a game, as a mean over the two seats. games/exploitability.py
computes it exactly, and agrees with OpenSpiel. Uniform play has 2.37.
"""

import argparse
import time

import sounder
from benchmarks import harness
from benchmarks.games.exploitability import exploitability, strategy_of

_SEEDS, _STEPS = (0, 1, 2), 16_000_000


def _train(seed: int) -> dict[str, object]:
    started = time.process_time()
    run = sounder.train(
        "sounder/LeducPoker-v0", "ppo", self_play=True, steps=_STEPS, seed=seed, workers=1, progress=False
    )
    return {
        "steps": run.steps,
        "seconds": round(time.process_time() - started, 1),
        "findings": [each.code for each in run.findings],
        "exploitability": round(exploitability(strategy_of(run.agents)), 4),
    }


def table() -> str:
    rows = [
        [seed, f"{each['exploitability']:.3f}", f"{each['steps'] / 1e6:.0f}M", f"{each['seconds']:.0f} s"]
        for seed, each in sorted(harness.load("poker").items())
    ]
    return harness.table(["seed", "exploitability", "steps", "CPU time"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.games.poker", description=__doc__)
    parser.add_argument("--seed", type=int, choices=_SEEDS, help="only this one")
    seed = parser.parse_args().seed
    for each in _SEEDS if seed is None else [seed]:
        harness.save("poker", str(each), _train(each))
    print(table())


if __name__ == "__main__":
    main()
