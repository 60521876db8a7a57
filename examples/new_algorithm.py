"""A new algorithm in one class: advantage-weighted regression (Peng et al. 2019), on fresh batches only.

It gets workers, memory, masks, checkpoints and the compiled path from Sounder. From the command line:

    sounder train examples/new_algorithm.py:AWR CartPole-v1 --target 475
"""

import argparse
from dataclasses import dataclass

import numpy as np

import sounder


@dataclass(frozen=True, kw_only=True)
class AWR(sounder.Algorithm):
    """Imitate the batch's own actions, each weighted by the exponential of its advantage."""

    temperature: float = 1.0
    max_weight: float = 20.0
    epochs: int = 4

    def defaults(self, task):
        return super().defaults(task) | {"envs": 16, "rollout": 64, "lr": sounder.Linear(2e-3)}

    def update(self, learner, batch):
        learner.estimate(batch, gae_lambda=0.95, normalize=True)
        weights = np.exp(np.minimum(batch.advantages / self.temperature, np.log(self.max_weight)))
        batch.advantages[:] = weights  # The "likelihood" loss is -advantage × log π.
        learner.log("mean_weight", weights.mean())
        learner.epoch(batch, sounder.Loss("likelihood"), minibatch=256, repeats=self.epochs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    quick = parser.parse_args().quick

    run = sounder.train("CartPole-v1", AWR(), steps=30_000 if quick else 500_000, target=475)
    print(f"After {run.steps:,} steps: {sounder.evaluate(run.agent, 'CartPole-v1')}")


if __name__ == "__main__":
    main()
