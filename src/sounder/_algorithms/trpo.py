"""Trust region policy optimisation (Schulman et al. 2015)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sounder._algorithms import rare_rewards
from sounder._algorithms.actor_critic import ActorCritic
from sounder._algorithms.ppo import PPO
from sounder.learning import (
    Algorithm,
    Linear,
    Loss,
    Schedule,
    Task,
    inherit,
    integer,
    number,
    positive,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner, Steps, Tensor

_BACKTRACK = 0.8


def conjugate_gradient(product: Callable[[np.ndarray], np.ndarray], b: np.ndarray, steps: int) -> np.ndarray:
    """Solve `product(x) = b`, stopping once no error is left or a direction's curvature is not positive."""
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    error = residual @ residual
    for _ in range(steps):
        image = product(direction)
        curvature = direction @ image
        if not (curvature > 0 and error > 0):
            break
        x += error / curvature * direction
        residual -= error / curvature * image
        previous, error = error, residual @ residual
        direction = residual + error / previous * direction
    return x


@dataclass(frozen=True, kw_only=True, repr=False)
class TRPO(Algorithm):
    """Trust region policy optimisation. `lr`, `weight_decay`, `epochs` and `minibatch` are the critic's."""

    gae_lambda: float = inherit(ActorCritic, "gae_lambda")
    entropy: Schedule = inherit(ActorCritic, "entropy")
    target_kl: float = setting(positive, "the trust region: the largest mean KL of a step", 0.01)
    cg_steps: int = setting(integer(), "iterations of conjugate gradient", 10)
    damping: float = setting(number(0, 1e6), "added to the Fisher matrix's diagonal", 0.1)
    line_search_steps: int = setting(integer(), "shorter steps to try before giving up", 10)
    rare_rewards: bool = inherit(PPO, "rare_rewards")
    epochs: int = inherit(PPO, "epochs")
    minibatch: int = inherit(PPO, "minibatch")

    def defaults(self, task: Task) -> dict[str, Any]:
        batch = {"envs": 32, "rollout": 32} if task.memory or task.pixels else {"envs": 8, "rollout": 256}
        critic = {"epochs": 5, "minibatch": 128, "lr": Linear(1e-3)}
        return (
            super().defaults(task)
            | batch
            | critic
            | {"gae_lambda": 0.95, "grow_horizon": True, "rare_rewards": True, "entropy": 0.0}
        )

    def epochs_at_once(self) -> int:
        return self.epochs

    def update(self, learner: Learner, batch: Batch) -> None:
        learner.estimate(
            batch, *rare_rewards.estimation(learner, batch, self.gae_lambda, True, self.rare_rewards)
        )
        learner.log("line_search_failed", not self._step_policy(learner, batch))
        learner.epoch(batch, Loss(policy=None), self.minibatch, self.epochs)

    def surrogate(self, steps: Steps, entropy: Tensor) -> dict[str, Tensor]:
        ratios = steps.log_ratios.exp()
        steps.log("kl", steps.policy.kl_from(steps.old_policy))
        steps.log("entropy", steps.entropy)
        steps.log("ratio_error", (ratios - 1).abs())
        return {"policy": -(ratios * steps.advantages) - entropy * steps.entropy}

    def _step_policy(self, learner: Learner, batch: Batch) -> bool:
        """Take the longest natural-gradient step that lowers the loss within the trust region, if there is one."""
        start, entropy = learner.weights, float(learner.now(self.entropy))
        gradient, first = learner.gradient(batch, self.surrogate, entropy=entropy)
        learner.log("first_ratio_error", first["ratio_error"])
        learner.log("entropy", first["entropy"])
        fisher = learner.fisher(batch)

        def damped_fisher(vector: np.ndarray) -> np.ndarray:
            return fisher(vector) + self.damping * vector

        direction = conjugate_gradient(damped_fisher, -gradient, self.cg_steps)
        curvature = float(direction @ damped_fisher(direction))
        if not 0 < curvature < math.inf:
            return False
        step, kept = math.sqrt(2 * self.target_kl / curvature) * direction, start
        try:
            for attempt in range(self.line_search_steps):
                learner.weights = tried = start + _BACKTRACK**attempt * step
                means = learner.measure(batch, self.surrogate, entropy=entropy)
                if means["loss"] < first["loss"] and means["kl"] <= self.target_kl:
                    kept = tried
                    learner.log("kl", means["kl"])
                    learner.log("policy_loss", means["loss"])
                    break
        finally:
            learner.weights = kept
        return kept is not start
