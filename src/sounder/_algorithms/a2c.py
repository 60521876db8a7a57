"""Advantage actor-critic: one policy-gradient step on each batch (Mnih et al. 2016, made synchronous)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.base import ActorCritic, Task
from sounder._config.schedules import Linear
from sounder._networks.loss import Loss

if TYPE_CHECKING:
    from sounder._algorithms.learner import Learner
    from sounder._data.batch import Batch


def continuous_defaults(task: Task) -> dict[str, Any]:
    """With one step for each batch, the critic lags and the deviation collapses before the mean finds its way.

    A short horizon, a bonus and ReLU, which fits sharp values sooner than tanh, keep both in step. The first
    gradients of a memory are too faint for RMSprop's epsilon.
    """
    if task.pixels or not task.continuous:
        return {}
    optimizer = "adam" if task.memory else "rmsprop"
    return {"optimizer": optimizer, "lr": Linear(1.5e-3), "gamma": 0.97, "gae_lambda": 0.9, "entropy": 0.02}


@dataclass(frozen=True, kw_only=True, repr=False)
class A2C(ActorCritic):
    """Advantage actor-critic."""

    _continuous_activation = "relu"

    def defaults(self, task: Task) -> dict[str, Any]:
        own = {"rollout": 20 if task.memory else 8, "lr": Linear(1e-3)}
        return super().defaults(task) | own | continuous_defaults(task)

    def update(self, learner: Learner, batch: Batch) -> None:
        learner.estimate(batch, self.gae_lambda, self.normalize_advantages)
        learner.step(batch, Loss("likelihood", entropy=learner.now(self.entropy), value=self.value_weight))
