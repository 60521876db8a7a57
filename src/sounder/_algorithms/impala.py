"""IMPALA (Espeholt et al. 2018): actors run ahead of the learner, and V-trace corrects for their lag."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sounder._algorithms.a2c import single_step_defaults
from sounder._algorithms.actor_critic import ActorCritic, loss_weights
from sounder.learning import (
    Heads,
    Linear,
    Loss,
    Spaces,
    Task,
    integer,
    positive,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner

_LOG_RATIO_LIMIT = 30


@dataclass(frozen=True, kw_only=True, repr=False)
class IMPALA(ActorCritic):
    """Importance-weighted actor-learner architecture."""

    scheme = "actor_learner"
    keeps_limits = True

    rho_max: float = setting(positive, "cap on the importance weight of each step's own error", 1.0)
    c_max: float = setting(positive, "cap on the importance weights along the trace", 1.0)
    envs_per_update: int = setting(
        integer(), "environments' rollouts in each batch (default: as many as envs)"
    )
    buffers: int = setting(integer(), "rollouts that an actor may be ahead of the learner", 2)

    def defaults(self, task: Task) -> dict[str, Any]:
        own = single_step_defaults(self, task, share=0.5)  # Large steps leave actors that lag too far behind.
        return super().defaults(task) | {"rollout": 20, "lr": Linear(1e-3)} | own

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(activation="relu" if spaces.continuous else "tanh")

    def update(self, learner: Learner, batch: Batch) -> None:
        targets, advantages, _ = self._correct(learner, batch)
        batch.set_targets(advantages, targets, self.normalize_advantages)
        learner.step(batch, Loss("likelihood", **loss_weights(self, learner)))

    def _correct(self, learner: Learner, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return V-trace's targets and weighted advantages under the current weights, and the weights in them."""
        from sounder.returns import vtrace  # Settings must load without the kernels.

        log_probs, values = learner.predict(batch)
        log_ratios = (log_probs - batch.log_probs).clip(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT)

        def traced(
            rewards: np.ndarray, before: np.ndarray, after: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            steps = rewards, before, after, batch.terminated, batch.truncated, log_ratios
            return vtrace(
                *steps,
                gamma=learner.gamma,
                gae_lambda=self.gae_lambda,
                rho_max=self.rho_max,
                c_max=self.c_max,
            )

        targets, advantages = traced(batch.scaled_rewards, values[:-1], batch.next_values(values))
        advantages = learner.less_costs(batch, advantages, traced)
        return targets, advantages, np.minimum(np.exp(log_ratios), self.rho_max)
