"""Behaviour cloning: the policy makes the log's actions as likely as it can.

A critic learns the values of those actions, so that a policy-gradient algorithm can go on from the clone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder import learning
from sounder.learning import Linear, Offline, Task, number, setting

if TYPE_CHECKING:
    from sounder.learning import Steps, Tensor

DEFAULTS = {"lr": Linear(2e-3), "n_step": 8, "tau": 0.05}
_SMOOTHING, _NEAR_THE_BOUND = 0.01, 0.999


@dataclass(frozen=True, kw_only=True, repr=False)
class BC(Offline):
    """Behaviour cloning. A demonstrator is usually sure of itself, so labels are blurred to let a clone explore.

    It learns from a log, with no environment (docs/algorithms.md#from-a-log).
    """

    needs_rewards = False

    noise: float = setting(number(0, 1e6), "least deviation of a clone's continuous actions", 0.05)

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | DEFAULTS

    def loss(self, steps: Steps) -> Any:
        return cloning_loss(steps, self.noise)


def cloning_loss(steps: Steps, noise: float) -> dict[str, Tensor]:
    """Return the policy's loss where an action was demonstrated, and the critic's where rewards are known."""
    policy_loss = steps.demonstrated * _negative_log_likelihood(steps, noise)
    value_loss = (
        (steps.values - steps.bootstrap(steps.target(steps.values))).where(steps.rewarded, 0).square()
    )
    steps.log("value_loss", value_loss)
    steps.log("policy_loss", policy_loss)
    steps.log("entropy", steps.entropy)
    return {"critic": value_loss, "policy": policy_loss}


def _negative_log_likelihood(steps: Steps, noise: float) -> Tensor:
    policy, choices = steps.policy, steps.spaces.choices
    labels = steps.actions.where(steps.demonstrated.unsqueeze(1), 0)

    def blurred_by(blur: Tensor) -> Tensor:
        numbers = _aim(labels[:, choices:], steps) + blur
        if policy.is_bounded:
            numbers = numbers.clamp(-_NEAR_THE_BOUND, _NEAR_THE_BOUND)
        return -policy.log_prob(learning.cat([labels[:, :choices], numbers], 1) if choices else numbers)

    if steps.spaces.continuous:  # Opposite blurs widen the deviation, and cancel in the mean's gradient.
        loss = 0.5 * (blurred_by(noise * steps.noise) + blurred_by(-noise * steps.noise))
    else:
        loss = -policy.log_prob(labels)
    return loss - _SMOOTHING * policy.choices.mean_log_prob() if policy.choices else loss


def _aim(labels: Tensor, steps: Steps) -> Tensor:
    """Return the labels, or the mean where that is beyond the bound that the teacher chose and would be clipped."""
    if steps.policy.is_bounded or not steps.spaces.bounded:
        return labels
    mean = steps.policy.mode.detach()
    return mean.where((labels.abs() > _NEAR_THE_BOUND) & (labels * mean > 1), labels)
