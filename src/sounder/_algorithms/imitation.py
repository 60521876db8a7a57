"""Cloning, and DAgger (Ross et al. 2011): the student plays, and learns what the teacher would have done there.

Its critic learns from that play, so that a policy-gradient algorithm can go on from it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.base import Task
from sounder._algorithms.off_policy import OffPolicy, Terms
from sounder._algorithms.state import AlgorithmState
from sounder._config.schedules import Linear
from sounder._config.schema import number, setting
from sounder._models.architecture import is_bounded

if TYPE_CHECKING:
    import numpy as np

    from sounder._compiler.values import Value
    from sounder._models.transitions import Transitions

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

    def _new_state(self, weights: np.ndarray) -> AlgorithmState:
        from sounder._algorithms.lessons import Lessons  # Settings must load without the kernels.

        return Lessons(self, weights)

    def _terms(self, steps: Transitions) -> Terms:
        """A label or a return is NaN where it is unknown."""
        from sounder._compiler.operations.elementwise import clamp, equal, where
        from sounder._compiler.operations.movement import columns, join

        choices, first = len(steps.layout.sizes), columns(steps.actions, 0, 1)
        labels = where(labelled := equal(first, first), steps.actions, 0)

        def surprise_at(blur: Value) -> Value:
            blurred = _aim(columns(labels, choices, blur.width), steps) + blur
            inside = clamp(blurred, -_NEAR_THE_BOUND, _NEAR_THE_BOUND) if steps.is_bounded else blurred
            return -steps.policy.log_prob(join(columns(labels, 0, choices), inside))

        if steps.layout.continuous:  # Opposite blurs widen the deviation, and cancel in the mean's gradient.
            surprise = 0.5 * (surprise_at(self.noise * steps.noise) + surprise_at(-self.noise * steps.noise))
        else:
            surprise = -steps.policy.log_prob(labels)
        if steps.policy.discrete:
            surprise = surprise - _SMOOTHING * steps.policy.discrete.mean_log_prob()
        returns = steps.returns(steps.lagged(steps.values))
        error = where(equal(returns, returns), steps.values - returns, 0)
        losses = {"critic": error * error, "policy": labelled * surprise}
        reports = {"value_loss": losses["critic"], "policy_loss": losses["policy"]}
        return Terms(losses, reports | {"entropy": steps.policy.entropy()})


def _aim(labels: Value, steps: Transitions) -> Value:
    """Where actions are clipped, a mean beyond the bound that the teacher chose is no error."""
    from sounder._compiler.operations.elementwise import absolute, detach, where

    if steps.is_bounded or not is_bounded(steps.layout) or not steps.policy.continuous:
        return labels
    mean = detach(steps.policy.continuous.moments()[0])
    return where((absolute(labels) > _NEAR_THE_BOUND) * (labels * mean > 1), mean, labels)
