"""Deep Q-learning (Mnih et al. 2015), with double Q-learning, dueling heads, n-step returns and layer norm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.nstep_q import NStepQ, falling_epsilon
from sounder._algorithms.trust_region import TrustRegion
from sounder.learning import (
    VALUE_OF_A_NAT,
    ActionValues,
    Heads,
    Linear,
    Progress,
    Spaces,
    Task,
    flag,
    inherit,
    number,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Steps

_IN_A_TRUST_REGION = {"lr": Linear(2.5e-4), "tau": 0.05}
"""The values are the policy. At the usual rate their first steps would leave the region, and the anchor would follow.
A quicker target network has them settle while the anchor still remembers the first policy."""


@dataclass(frozen=True, kw_only=True, repr=False)
class DQN(TrustRegion):
    """Deep Q-learning, for discrete actions. It has no critic, so it takes no `central_critic`. See docs/replay.md."""

    kl_temperature = VALUE_OF_A_NAT

    double: bool = setting(flag, "the present weights choose the action that the target network values", True)
    dueling: bool = setting(flag, "an action's value is that of the state plus an advantage (default: True)")
    first_epsilon: float = setting(
        number(0, 1), "share of random actions at first (default: 1; with init, 0.1)"
    )
    final_epsilon: float = setting(number(0, 1), "the share of random actions in the end", 0.02)
    exploration_steps: int = inherit(NStepQ, "exploration_steps")

    def defaults(self, task: Task) -> dict[str, Any]:
        usual = super().defaults(task) | {
            "dueling": True,
            "rollout": 16,
            "updates_per_step": 0.25,
            "optimizer": "muon",
            "lr": Linear(1e-3),
            "sparsity": 0.02,
            "first_epsilon": 1.0,
            "exploration_steps": 20_000,
            "anchor_steps": 6000,
        }
        return usual | _IN_A_TRUST_REGION if self.trust_region else usual

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(ActionValues(self.dueling is not False), width=128, activation="relu", layer_norm=True)

    def exploration(self, worker: int, progress: Progress) -> float:
        return falling_epsilon(self.first_epsilon, self.final_epsilon, self.exploration_steps, progress)

    def loss(self, steps: Steps) -> Any:
        best = steps.greedy(steps.target(steps.action_values)) if self.double else steps.target(steps.values)
        value = steps.chosen(steps.action_values)
        loss = (value - steps.bootstrap(best)).square()
        steps.log("value_loss", loss)
        steps.log("q_mean", value)
        return loss
