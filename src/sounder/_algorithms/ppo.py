"""Proximal policy optimisation (Schulman et al. 2017), with either of the paper's objectives."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms import deviation_floor, novelty, rare_rewards, rate_control
from sounder._algorithms.actor_critic import ActorCritic
from sounder._algorithms.ppo_defaults import ppo_defaults
from sounder.errors import ConfigError
from sounder.learning import (
    Heads,
    Loss,
    Schedule,
    Spaces,
    Task,
    choice,
    flag,
    integer,
    number,
    positive,
    read_schedule,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner

_PENALTY_RANGE = (1e-4, 1e4)


@dataclass(frozen=True, kw_only=True, repr=False)
class PPO(ActorCritic):
    """Proximal policy optimisation. Workers collect, and your process learns.

    By default `rate_kl`, `deviation_floor` and `novelty` follow the run
    (docs/algorithms.md#defaults-that-follow-the-run).
    """

    keeps_limits = True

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
    rare_rewards: bool = setting(flag, "suit the advantages to rewards that are far apart")
    rate_kl: float = setting(positive, "only as much of lr is used as keeps an update's KL near this")
    deviation_floor: Schedule = setting(
        read_schedule, "an entropy bonus sets in while the deviation of continuous actions is under this"
    )
    novelty: float = setting(
        number(0, 1e6), "weight of a bonus for rare observations, until ten rewards are seen"
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | ppo_defaults(self, task)

    def heads(self, spaces: Spaces) -> Heads:
        if self.novelty and not spaces.features:
            raise ConfigError("novelty does not compare images, and the observation has nothing else.")
        return Heads(log_std=-0.8)

    def epochs_at_once(self) -> int:
        return 1 if self.target_kl else self.epochs

    def update(self, learner: Learner, batch: Batch) -> None:
        novelty.add_bonus(learner, batch, self.novelty)
        rate_control.limit(learner, self.rate_kl)
        kl = self._optimise(learner, batch)
        rate_control.follow(learner, kl, self.rate_kl)

    def _optimise(self, learner: Learner, batch: Batch) -> float:
        """Make the paper's update, and return the KL of its last epochs."""
        penalised = self.objective == "kl"
        loss = Loss(
            "ratio",
            clip=math.inf if penalised else learner.now(self.clip),
            kl=learner.state.setdefault("kl_penalty", 1.0) if penalised else 0.0,
            entropy=learner.now(self.entropy) + deviation_floor.bonus(learner, batch, self.deviation_floor),
            value=self.value_weight,
            saturation=learner.now(self.saturation_penalty),
        )
        at_once = 1 if self.recompute_advantages else self.epochs_at_once()
        estimation = rare_rewards.estimation(
            learner, batch, self.gae_lambda, self.normalize_advantages, self.rare_rewards
        )
        for epoch in range(0, self.epochs, at_once):
            if epoch == 0 or self.recompute_advantages:
                values = learner.predict(batch).values if epoch else None
                learner.estimate(batch, *estimation, values)
            kl = learner.epoch(batch, loss, self.minibatch, at_once)
            if self.target_kl and kl > (4 if penalised else 1.5) * self.target_kl:
                break
        if penalised:
            factor = 2 if kl > 1.5 * self.target_kl else 0.5 if kl < self.target_kl / 1.5 else 1
            learner.state["kl_penalty"] = min(max(factor * loss.kl, _PENALTY_RANGE[0]), _PENALTY_RANGE[1])
            learner.log("kl_penalty", loss.kl)
        return kl
