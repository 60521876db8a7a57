"""TD3+BC (Fujimoto and Gu 2021), with the improvements of ReBRAC (Tarasov et al. 2023).

The policy climbs the critics, and pays for its distance from the log's action. ReBRAC gives the critics layer norm, and
charges for that distance in their targets too, with a weight of its own.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder import learning
from sounder._algorithms.offline_critics import OfflineCritics, least
from sounder._algorithms.td3 import TD3
from sounder._algorithms.twin_critics import critic_loss
from sounder.learning import Deterministic, Heads, Spaces, inherit, number, setting

if TYPE_CHECKING:
    from sounder.learning import Batch, GroupOptions, Learner, Steps, Tensor

_NOISE_LIMIT = 2.5
"""In deviations: the paper's 0.5 for its noise of 0.2."""
_LEAST_DISTANCE = 1e-6
_UNITS = "advantage_square", "distance"


@dataclass(frozen=True, kw_only=True, repr=False)
class TD3BC(OfflineCritics):
    """TD3+BC. Distances and values are measured by how far the policy's usually lie from those of the log's actions.

    So the weights suit any rewards, and the policy strays from the log about as far as the log's own actions scatter.

    It learns from a log, with no environment (docs/algorithms.md#from-a-log).
    """

    policy_cloning: float = setting(
        number(0, 1e6),
        "weight of the policy's squared distance from the log; under 0.5 it can break away",
        0.8,
    )
    critic_cloning: float = setting(number(0, 1e6), "weight of that distance in the critics' targets", 0.01)
    target_noise: float = inherit(TD3, "target_noise")
    policy_delay: int = inherit(TD3, "policy_delay")

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(Deterministic(), self.critics(spaces), width=128, activation="relu")

    def optimizers(self) -> dict[str, GroupOptions]:
        return {"policy": learning.GroupOptions(period=self.policy_delay)}

    def update(self, learner: Learner, batch: Batch) -> None:
        square, distance = (learner.state.get(name) or 1.0 for name in _UNITS)
        means = learner.replay(self.loss, self.rollout, advantage=math.sqrt(square), distance=distance)
        learner.state.update({name: means[name] for name in _UNITS})

    def loss(self, steps: Steps, advantage: Any = 1.0, distance: Any = 1.0) -> Any:
        def distance_of(action: Tensor) -> Tensor:
            return steps.demonstrated * (action - steps.actions).square().sum(1)

        action, values = steps.policy.mode, steps.critics()
        noise = self.target_noise * steps.noise.clamp(-_NOISE_LIMIT, _NOISE_LIMIT)
        smoothed = (steps.target(action) + noise).clamp(-1, 1)
        penalty = self.critic_cloning * advantage * distance_of(steps.target(action)) / distance
        later = least(steps.critics(smoothed, target=True)) - penalty
        own = least(steps.critics(action))
        policy_loss = self.policy_cloning * distance_of(action) / distance - own / advantage
        steps.log("advantage_square", (own - least(values)).square())
        steps.log("distance", distance_of(action) + _LEAST_DISTANCE)
        steps.log("policy_loss", policy_loss)
        return {"critic": critic_loss(steps, steps.bootstrap(later)), "policy": policy_loss}
