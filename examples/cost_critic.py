"""An on-policy algorithm with a third head: PPO under a limit, by a cost critic and a Lagrange multiplier.

It shows how to declare a head and a field: to keep a limit, `train(..., limits=)` needs none of this. The cart must
balance its pole, and may be left of the centre for only a tenth of its steps. From the command line:

    sounder train examples/cost_critic.py:LagrangianPPO CartPole-v1
"""

import argparse
from dataclasses import dataclass

import numpy as np

import sounder
from sounder.learning import Head, Heads
from sounder.returns import gae


@dataclass(frozen=True, kw_only=True)
class LagrangianPPO(sounder.Algorithm):
    """Maximise the return while the mean cost of a step stays under `limit` (Ray et al. 2019)."""

    limit: float = 0.1
    multiplier_lr: float = 0.1
    cost_gamma: float = 0.98

    def defaults(self, task):
        return super().defaults(task) | {"envs": 8, "rollout": 128, "lr": sounder.Linear(2e-3)}

    def heads(self, spaces):
        return Heads(extra=[Head("cost_value", on="own")])

    def fields(self, spaces):
        return {"cost_returns": 1}

    def costs(self, batch):
        """Return each step's cost, `[time, env]`."""
        return (batch.features[:-1, :, 0] < 0).astype(np.float32)

    def update(self, learner, batch):
        costs = self.costs(batch)
        cost = costs[batch.valid[:-1]].mean()
        multiplier = max(0.0, learner.state.get("multiplier", 0.0) + self.multiplier_lr * (cost - self.limit))
        learner.state["multiplier"] = multiplier
        learner.log("cost", cost)
        learner.log("multiplier", multiplier)

        values, next_values = learner.head(batch, "cost_value")
        scaled = (1 - self.cost_gamma) * costs  # So that a value is between 0 and 1.
        ends = batch.terminated, batch.truncated
        cost_advantages = gae(scaled, values, next_values, *ends, gamma=self.cost_gamma, gae_lambda=0.95)
        batch["cost_returns"] = cost_advantages + values

        learner.estimate(batch, gae_lambda=0.95, normalize=True)
        batch.advantages -= multiplier * cost_advantages / (cost_advantages.std() + 1e-8)
        learner.epoch(batch, self.loss, minibatch=128, repeats=6)

    def loss(self, steps):
        cost_loss = (steps["cost_value"] - steps["cost_returns"]).square()
        steps.log("cost_loss", cost_loss)
        return sounder.Loss("ratio", clip=0.2, entropy=0.01)(steps) + 0.5 * cost_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short run")
    quick = parser.parse_args().quick

    run = sounder.train("CartPole-v1", LagrangianPPO(), steps=10_000 if quick else 200_000)
    print(f"Left of the centre for {run.metrics[-1]['cost']:.0%} of the latest steps.")
    print(f"After {run.steps:,} steps: {sounder.evaluate(run.agent, 'CartPole-v1')}")


if __name__ == "__main__":
    main()
