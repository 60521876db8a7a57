"""An off-policy algorithm that Sounder lacks, in one class: quantile regression DQN (Dabney et al. 2018).

It gets replay, workers, memory, masks, checkpoints and the compiled engine from Sounder. From the command line:

    sounder train examples/qr_dqn.py:QRDQN CartPole-v1 --target 475
"""

import argparse
from dataclasses import dataclass

import numpy as np

import sounder
from sounder.learning import ActionValues, Heads, QLearning


@dataclass(frozen=True, kw_only=True)
class QRDQN(QLearning):
    """Learn the quantiles of each action's return, and act on their mean."""

    quantiles: int = 16
    kappa: float = 1.0
    """Errors up to this size are squared, as in Huber's loss."""
    exploration_steps: int = 10_000

    def defaults(self, task):
        return super().defaults(task) | {"rollout": 16, "updates_per_step": 0.25, "lr": sounder.Linear(2e-3)}

    def heads(self, spaces):
        return Heads(ActionValues(atoms=self.quantiles), activation="relu")

    def exploration(self, worker, progress):
        return max(0.02, 1 - progress.steps / self.exploration_steps)

    def loss(self, steps):
        quantiles = steps.chosen(steps.action_values)  # [batch, quantile]
        targets = steps.bootstrap(steps.greedy(steps.target(steps.action_values)))
        errors = targets.unsqueeze(1) - quantiles.unsqueeze(2)  # [batch, quantile, target]
        capped = errors.abs().clamp(max=self.kappa)
        huber = capped * (errors.abs() - 0.5 * capped) / self.kappa
        levels = (np.arange(self.quantiles)[:, None] + 0.5) / self.quantiles
        loss = ((levels - (errors < 0).float()).abs() * huber).mean(2).sum(1)
        steps.log("value_loss", loss)
        steps.log("q_mean", quantiles.mean(1))
        steps.log("return_spread", quantiles[:, -1] - quantiles[:, 0])
        return loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    quick = parser.parse_args().quick

    run = sounder.train("CartPole-v1", QRDQN(), steps=4_000 if quick else 60_000, target=475)
    print(f"After {run.steps:,} steps: {sounder.evaluate(run.agent, 'CartPole-v1')}")


if __name__ == "__main__":
    main()
