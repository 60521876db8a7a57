"""Train an LSTM by A3C to minimise functions that it has never seen, and compare it with random search.

The agent sees only values. `feedback` shows it which point it last tried, and memory holds the rest.
"""

import argparse
import json

import numpy as np

import sounder
from sounder.tasks import BlackBox

WORKERS = 2


def regrets(propose, restart, functions):
    """For each function, how far the best value found within the budget is above the true minimum."""
    env, found = BlackBox(), []
    for seed in functions:
        restart()
        (observation, _), reward, done = env.reset(seed=seed), 0.0, False
        while not done:
            observation, reward, done, _, info = env.step(propose(observation, reward=reward))
        found.append(info["regret"])
    return {"mean": np.mean(found), "median": np.median(found)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="stop after a few seconds")
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    options = parser.parse_args()

    algo = sounder.A3C(
        optimizer="adam",
        lr=sounder.Linear(3e-3, 0),
        gamma=1.0,
        gae_lambda=0.8,
        rollout=20,
        entropy=0.0,
    )
    model = sounder.Model(hidden=(64,), memory="lstm", memory_size=64, memory_layers=2, feedback=True)
    steps = 2_000 if options.quick else 2_000_000
    run = sounder.train(
        "sounder/BlackBox-v0", algo, model=model, steps=steps, envs=64, workers=WORKERS, seed=options.seed
    )

    # Training seeds its environments below 2**31.
    functions = range(2**32, 2**32 + (10 if options.quick else 1_000))
    random = np.random.default_rng(options.seed)
    results = {
        "functions": len(functions),
        "learned": regrets(run.agent.act, run.agent.reset, functions),
        "random_search": regrets(lambda *_, reward: random.uniform(-1, 1, 2), lambda: None, functions),
        "steps": run.steps,
        "training_seconds": run.seconds,
        "workers": WORKERS,
    }
    report = (
        "Mean regret on {functions} unseen functions: {learned[mean]:.4f}; "
        "random search: {random_search[mean]:.4f}"
    )
    print(json.dumps(results) if options.json else report.format(**results))


if __name__ == "__main__":
    main()
