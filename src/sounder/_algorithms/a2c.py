"""Advantage actor-critic: one policy-gradient step on each batch (Mnih et al. 2016, made synchronous)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.actor_critic import ActorCritic, loss_weights
from sounder.learning import (
    Heads,
    Linear,
    Loss,
    Schedule,
    Spaces,
    Task,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner

_ROLLOUT = 64


def late_payoff_defaults(gamma: float | None, entropy: Schedule | None) -> dict[str, Any]:
    """Return what an algorithm that takes few steps on each batch needs in order to learn a late payoff.

    Its critic lags, while an early cost shows at once. So the critic is spared the offset of the values, and the
    policy is kept from ruling an action out before the critic knows its worth. A `gamma` or an `entropy` that the user
    gave is followed as it stands.
    """
    return {"center_rewards": gamma is None, "saturation_penalty": Linear(0.02) if entropy is None else 0.0}


def single_step_defaults(algorithm: ActorCritic, task: Task, share: float = 1.0) -> dict[str, Any]:
    """Return the defaults that A2C and IMPALA share: long rollouts, along which a reward reaches far back at once.

    The first gradients of a memory are too faint for RMSprop's epsilon. Without one, a built-in network takes
    a `share` of the highest rate that suits it.
    """
    own = late_payoff_defaults(algorithm.gamma, algorithm.entropy)
    if task.pixels:
        return own
    rate = 3e-3 if task.memory or task.own_model else share * (8e-3 if task.continuous else 5e-3)
    rate *= math.sqrt(min(1, (algorithm.rollout or _ROLLOUT) / _ROLLOUT))  # A smaller batch is noisier.
    optimizer = "adam" if task.memory else "rmsprop"
    return own | {"rollout": _ROLLOUT, "gae_lambda": 0.96, "optimizer": optimizer, "lr": Linear(rate)}


@dataclass(frozen=True, kw_only=True, repr=False)
class A2C(ActorCritic):
    """Advantage actor-critic."""

    keeps_limits = True

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {"rollout": 20, "lr": Linear(1e-3)} | single_step_defaults(self, task)

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(activation="relu" if spaces.continuous else "tanh")

    def update(self, learner: Learner, batch: Batch) -> None:
        learner.estimate(batch, self.gae_lambda, self.normalize_advantages)
        learner.step(batch, Loss("likelihood", **loss_weights(self, learner)))
