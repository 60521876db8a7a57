"""REINFORCE (Williams 1992) with a learnt baseline."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.a2c import late_payoff_defaults
from sounder._algorithms.actor_critic import ActorCritic, loss_weights
from sounder.learning import (
    Algorithm,
    Heads,
    Linear,
    Loss,
    Schedule,
    Spaces,
    Task,
    inherit,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner


@dataclass(frozen=True, kw_only=True, repr=False)
class REINFORCE(Algorithm):
    """Monte Carlo policy gradient.

    Returns run to the end of the episode. The baseline stands in for the rest only at a time limit, and
    at the cap of `rollout` steps, where the batch ends.
    """

    shortest_rollout = math.inf

    entropy: Schedule = inherit(ActorCritic, "entropy")
    saturation_penalty: Schedule = inherit(ActorCritic, "saturation_penalty")
    value_weight: float = inherit(ActorCritic, "value_weight")
    normalize_advantages: bool = inherit(ActorCritic, "normalize_advantages")

    def defaults(self, task: Task) -> dict[str, Any]:
        own = {"envs": 4, "rollout": 500, "lr": Linear(1e-3 if task.pixels else 5e-3)}
        if task.continuous and not task.pixels:
            own |= {"rollout": 200, "lr": Linear(3e-3)}
        own |= late_payoff_defaults(self.gamma, self.entropy)
        return (
            super().defaults(task) | own | {"entropy": 0.0, "value_weight": 0.5, "normalize_advantages": True}
        )

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(activation="relu" if spaces.continuous else "tanh")

    def update(self, learner: Learner, batch: Batch) -> None:
        learner.estimate(batch, gae_lambda=1.0, normalize=self.normalize_advantages)
        learner.step(batch, Loss("likelihood", **loss_weights(self, learner)))
