"""Proximal policy optimisation (Schulman et al. 2017), with either of the paper's objectives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms import novelty, pacing
from sounder._algorithms.base import ActorCritic, Task
from sounder._config.schedules import Linear, Schedule, read_schedule
from sounder._config.schema import choice, flag, integer, number, positive, setting
from sounder._models.loss import Loss
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._algorithms.learner import Learner
    from sounder._data.batch import Batch
    from sounder._models.architecture import Architecture

_PENALTY_RANGE = (1e-4, 1e4)
_MANY_FEATURES = 64
"""With as many inputs a network can fit the noise of a batch, and does better on fresh data in small updates."""


@dataclass(frozen=True, kw_only=True, repr=False)
class PPO(ActorCritic):
    """Proximal policy optimisation. Workers collect; the caller's process learns."""

    _log_std = -0.8

    epochs: int = setting(integer(), "passes over each batch")
    minibatch: int = setting(integer(), "steps in each gradient, over all workers")
    objective: str = setting(
        choice("objective", "clip", "kl"), "clip, or kl for the adaptive penalty", "clip"
    )
    clip: Schedule = setting(read_schedule, "how far the ratio may move from 1: a number or a schedule")
    target_kl: float = setting(
        positive, "KL that the penalty aims at; an update stops early when well past it"
    )
    recompute_advantages: bool = setting(flag, "estimate advantages again before each epoch")
    rate_kl: float = setting(positive, "only as much of lr is used as keeps an update's KL near this")
    deviation_floor: Schedule = setting(
        read_schedule, "an entropy bonus sets in while the deviation of continuous actions is under this"
    )
    novelty: float = setting(
        number(0, 1e6), "weight of a bonus for rare observations, until ten rewards are seen"
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        shared = {
            "clip": 0.2,
            "grow_horizon": self.gamma is None,
            "saturation_penalty": Linear(0.01) if self.entropy is None else 0.0,
            "target_kl": 0.01 if self.objective == "kl" else None,
            "recompute_advantages": False,
        }
        own: dict[str, Any]
        if task.pixels:
            own = {
                "envs": 16,
                "rollout": 32,
                "minibatch": 128,
                "epochs": 3,
                "lr": Linear(1e-3),
                "gae_lambda": 0.9,
            }
        elif task.memory:
            own = {"envs": 32, "rollout": 32, "minibatch": 256, "epochs": 5, "lr": Linear(1e-3)}
        elif task.self_play and not task.continuous:
            own = {"envs": 32, "rollout": 32, "minibatch": 256, "epochs": 6, "lr": Linear(2e-3)}
        elif task.continuous:
            own = self._continuous_defaults(task)
        else:
            own = {"envs": 8, "rollout": 128, "minibatch": 128, "epochs": 8, "lr": Linear(1e-3)}
            if task.game:
                own |= {"minibatch": 256, "gae_lambda": 0.9}
        if self.entropy is None and not (task.pixels or task.game):
            own["novelty"] = 0.1
        return super().defaults(task) | shared | own

    def _continuous_defaults(self, task: Task) -> dict[str, Any]:
        """A setting that the user gave is followed as it stands."""
        own = {"envs": 8, "rollout": 256, "minibatch": 128, "epochs": 10, "lr": Linear(5e-4)}
        own |= {"recompute_advantages": True, "value_weight": 0.25}
        rate, kl = 1e-3, 0.02
        if task.features >= _MANY_FEATURES:
            rate, kl = 7e-4, 0.01
            own |= {"rollout": 32, "epochs": 2, "gae_lambda": 0.85, "recompute_advantages": False}
        if self.rate_kl or (self.lr is None and self.objective == "clip"):
            own |= {"lr": Linear(rate), "rate_kl": kl}
        if self.entropy is None:
            own["deviation_floor"] = Linear(0.45, 0.1)
        return own

    def _check(self, architecture: Architecture) -> None:
        if self.novelty and not architecture.interface.observations.features:
            raise ConfigError("novelty does not compare images, and the observation has nothing else.")

    def _epochs_at_once(self) -> int:
        return 1 if self.target_kl or self.recompute_advantages else self.epochs

    def update(self, learner: Learner, batch: Batch) -> None:
        penalised, floor = self.objective == "kl", learner.now(self.deviation_floor or 0.0)
        if self.rate_kl:
            learner._rate *= pacing.rate_share(learner)
        if self.novelty:
            novelty.add_bonus(learner, batch, self.novelty)
        loss = Loss(
            "ratio",
            clip=math.inf if penalised else learner.now(self.clip),
            kl=learner.state.setdefault("kl_penalty", 1.0) if penalised else 0.0,
            entropy=learner.now(self.entropy) + pacing.entropy_bonus(batch, floor),
            value=self.value_weight,
            saturation=learner.now(self.saturation_penalty),
        )
        at_once = self._epochs_at_once()
        for epoch in range(0, self.epochs, at_once):
            if epoch == 0 or self.recompute_advantages:
                values = learner.predict(batch).values if epoch else None
                learner.estimate(batch, self.gae_lambda, self.normalize_advantages, values)
            kl = learner.epoch(batch, loss, self.minibatch, at_once)
            if self.target_kl and kl > (4 if penalised else 1.5) * self.target_kl:
                break
        if self.rate_kl:
            pacing.follow_kl(learner, kl, self.rate_kl)
        if penalised:
            factor = 2 if kl > 1.5 * self.target_kl else 0.5 if kl < self.target_kl / 1.5 else 1
            learner.state["kl_penalty"] = min(max(factor * loss.kl, _PENALTY_RANGE[0]), _PENALTY_RANGE[1])
            learner.log("kl_penalty", loss.kl)
