"""Asynchronous PPO: IMPALA's actors and V-trace, with PPO's clipped objective against the actors' policy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.actor_critic import loss_weights
from sounder._algorithms.impala import IMPALA
from sounder._algorithms.ppo import PPO
from sounder.learning import (
    Linear,
    Loss,
    Schedule,
    Task,
    inherit,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner


@dataclass(frozen=True, kw_only=True, repr=False)
class APPO(IMPALA):
    """Asynchronous proximal policy optimisation."""

    epochs: int = inherit(PPO, "epochs")
    minibatch: int = inherit(PPO, "minibatch")
    clip: Schedule = inherit(PPO, "clip")

    def defaults(self, task: Task) -> dict[str, Any]:
        own = {"epochs": 2, "minibatch": 128, "clip": 0.2, "optimizer": "adam", "lr": Linear(1e-3)}
        own |= {"rollout": 32, "gae_lambda": 0.9} if task.pixels else {}
        return super().defaults(task) | own | {"grow_horizon": True}

    def epochs_at_once(self) -> int:
        return self.epochs

    def update(self, learner: Learner, batch: Batch) -> None:
        targets, advantages, weights = self._correct(learner, batch)
        # The objective's own ratio weighs each step, so V-trace's weight must not do so again.
        batch.set_targets(advantages / weights, targets, self.normalize_advantages)
        loss = Loss("ratio", clip=learner.now(self.clip), **loss_weights(self, learner))
        learner.epoch(batch, loss, self.minibatch, self.epochs)
