"""Cloning, and DAgger (Ross et al. 2011): the student plays, and learns what the teacher would have done there.

Its critic learns from that play, so that a policy-gradient algorithm can go on from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder import learning
from sounder.learning import (
    Linear,
    OffPolicy,
    Task,
    number,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Steps, Tensor

STEPS = 20_000
"""The length of a run that is given no limit."""
_SMOOTHING, _NEAR_THE_BOUND = 0.01, 0.999


@dataclass(frozen=True, kw_only=True, repr=False)
class Imitation(OffPolicy):
    """A teacher is usually sure of itself. Labels are blurred, so that the student can still explore."""

    noise: float = setting(number(0, 1e6), "least deviation of the student's continuous actions", 0.05)

    def defaults(self, task: Task) -> dict[str, Any]:
        own = {"lr": Linear(2e-3), "warmup": 0, "n_step": 8, "tau": 0.05}
        return super().defaults(task) | own

    def loss(self, steps: Steps) -> Any:
        policy_loss = steps.demonstrated * self._negative_log_likelihood(steps)
        value_loss = (
            (steps.values - steps.bootstrap(steps.target(steps.values))).where(steps.rewarded, 0).square()
        )
        steps.log("value_loss", value_loss)
        steps.log("policy_loss", policy_loss)
        steps.log("entropy", steps.entropy)
        return {"critic": value_loss, "policy": policy_loss}

    def _negative_log_likelihood(self, steps: Steps) -> Tensor:
        policy, choices = steps.policy, steps.spaces.choices
        labels = steps.actions.where(steps.demonstrated.unsqueeze(1), 0)

        def blurred_by(blur: Tensor) -> Tensor:
            numbers = _aim(labels[:, choices:], steps) + blur
            if policy.is_bounded:
                numbers = numbers.clamp(-_NEAR_THE_BOUND, _NEAR_THE_BOUND)
            return -policy.log_prob(learning.cat([labels[:, :choices], numbers], 1) if choices else numbers)

        if steps.spaces.continuous:  # Opposite blurs widen the deviation, and cancel in the mean's gradient.
            loss = 0.5 * (blurred_by(self.noise * steps.noise) + blurred_by(-self.noise * steps.noise))
        else:
            loss = -policy.log_prob(labels)
        return loss - _SMOOTHING * policy.choices.mean_log_prob() if policy.choices else loss


@dataclass(frozen=True, kw_only=True, repr=False)
class Cloning(Imitation):
    """Imitation of demonstrations with no environment. Its steps are gradient steps, `rollout` of them in an update."""

    scheme = "offline"

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {"envs": 1, "rollout": 100}


def _aim(labels: Tensor, steps: Steps) -> Tensor:
    """Return the labels, or the mean where that is beyond the bound that the teacher chose and would be clipped."""
    if steps.policy.is_bounded or not steps.spaces.bounded:
        return labels
    mean = steps.policy.mode.detach()
    return mean.where((labels.abs() > _NEAR_THE_BOUND) & (labels * mean > 1), labels)
