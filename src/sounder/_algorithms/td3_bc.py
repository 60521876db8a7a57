"""TD3+BC (Fujimoto and Gu 2021), with the improvements of ReBRAC (Tarasov et al. 2023).

The policy climbs the critics, and pays for its distance from the log's action. ReBRAC gives the critics layer norm, and
charges for that distance in their targets too, with a weight of its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder import learning
from sounder._algorithms.offline_critics import OfflineCritics
from sounder._algorithms.td3 import TD3
from sounder._algorithms.twin_critics import critic_loss
from sounder.learning import Deterministic, Heads, Spaces, inherit, number, setting

if TYPE_CHECKING:
    from sounder.learning import Batch, GroupOptions, Learner, Steps, Tensor

_NOISE_LIMIT = 2.5
"""In deviations: the paper's 0.5 for its noise of 0.2."""


@dataclass(frozen=True, kw_only=True, repr=False)
class TD3BC(OfflineCritics):
    """TD3+BC. A distance is charged in deviations of the log's values, so its weights suit any rewards."""

    policy_cloning: float = setting(
        number(0, 1e6), "weight of the policy's squared distance from the log", 0.1
    )
    critic_cloning: float = setting(number(0, 1e6), "weight of that distance in the critics' targets", 0.001)
    target_noise: float = inherit(TD3, "target_noise")
    policy_delay: int = inherit(TD3, "policy_delay")

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(Deterministic(), self.critics(spaces), width=128, activation="relu")

    def optimizers(self) -> dict[str, GroupOptions]:
        return {"policy": learning.GroupOptions(period=self.policy_delay)}

    def update(self, learner: Learner, batch: Batch) -> None:
        spread = math.sqrt(learner.state.get("q_variance") or 1.0)
        learner.state["q_variance"] = learner.replay(self.loss, self.rollout, spread=spread)["q_variance"]

    def loss(self, steps: Steps, spread: Any = 1.0) -> Any:
        def distance(action: Tensor) -> Tensor:
            return steps.demonstrated * (action - steps.actions).square().sum(1)

        def least(action: Tensor, target: bool) -> Tensor:
            first, second = steps.critics(action, target)
            return first.minimum(second)

        action, values = steps.policy.mode, steps.critics()
        noise = self.target_noise * steps.noise.clamp(-_NOISE_LIMIT, _NOISE_LIMIT)
        smoothed = (steps.target(action) + noise).clamp(-1, 1)
        later = least(smoothed, target=True) - self.critic_cloning * spread * distance(smoothed)
        policy_loss = self.policy_cloning * distance(action) - least(action, target=False) / spread
        steps.log("q_variance", (values[0] - values[0].mean()).square())
        steps.log("policy_loss", policy_loss)
        return {"critic": critic_loss(steps, values, steps.bootstrap(later)), "policy": policy_loss}
