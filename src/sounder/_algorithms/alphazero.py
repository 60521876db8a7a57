"""Gumbel AlphaZero (Danihelka et al. 2022): a search plays, and the network learns to foresee what it finds."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from sounder.errors import ConfigError
from sounder.learning import Heads, Linear, OffPolicy, Spaces, Task, TreeSearch, integer, number, setting

if TYPE_CHECKING:
    from sounder.learning import Batch, Learner, Steps


@dataclass(frozen=True, kw_only=True, repr=False)
class AlphaZero(OffPolicy):
    """Gumbel AlphaZero. Workers search and play, and your process learns from their recent moves.

    See docs/planning.md#alphazero.
    """

    scheme = "synchronous"

    simulations: int = setting(integer(2), "simulations for each move", 32)
    random_opening: float = setting(
        number(0, 1), "up to this share of a game is played at random first, and not learnt from"
    )
    gae_lambda: float = setting(
        number(0, 1), "weight of later outcomes in a value's target, against the search's"
    )
    window: float = setting(number(1, 1e9), "of n moves so far, the buffer keeps this many times n ** 0.6")
    weight_decay: float = setting(number(0, 1e6), "each step takes lr times this share off the weights")
    value_weight: float = setting(number(0, 1e6), "weight of the value loss")

    def defaults(self, task: Task) -> dict[str, Any]:
        if self.n_step not in (None, 1) or self.tau is not None or self.center_rewards:
            raise ConfigError(
                "AlphaZero's values follow the search, so n_step, tau and center_rewards cannot apply."
            )
        return super().defaults(task) | {
            "envs": 128 if task.game and task.compiled else 16,
            "rollout": 8 if task.game else 32,
            "gamma": 0.99,
            "limit_horizon": False,
            "random_opening": 0.5 if task.game else 0.0,
            "gae_lambda": 0.8 if task.game else 0.95,
            "value_weight": 0.1,
            "normalize_rewards": True,
            "optimizer": "muon",
            "lr": Linear(8e-3),
            "weight_decay": 0.03,
            "normalize_observations": not (task.own_model or (task.game and task.pixels)),
            "minibatch": 256,
            "updates_per_step": 8 / 256,
            "replay_size": 500_000,
            "window": 30.0 if task.game else 10.0,
            "warmup": 0,
            "random_warmup": False,
            "n_step": 1,
            "tau": None,
        }

    def search(self) -> TreeSearch:
        return TreeSearch(self.simulations, random_opening=self.random_opening)

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(width=128, activation="relu")

    def fields(self, spaces: Spaces) -> dict[str, int]:
        return {"search_policy": spaces.options, "search_return": 1}

    def target_network(self) -> None:
        return None

    def replay_window(self, stored: int) -> int:
        """Return a window that grows ever more slowly, as KataGo's does, since old searches were worse."""
        return math.ceil(self.window * stored**0.6)

    def update(self, learner: Learner, batch: Batch) -> None:
        weights = np.exp(batch.outputs[:-1] - batch.outputs[:-1].max(-1, keepdims=True))
        batch["search_policy"] = (weights / weights.sum(-1, keepdims=True)).reshape(
            batch["search_policy"].shape
        )
        learner.estimate(batch, self.gae_lambda, normalize=False)
        batch["search_return"] = batch.returns / learner.reward_scale
        searched = batch.valid[:-1] & np.isfinite(weights[..., 0])
        learner.replay(self.loss, learner.remember(batch.only(searched)), scale=learner.reward_scale)

    def loss(self, steps: Steps, scale: Any = 1.0) -> Any:
        assert steps.policy.choices
        policy_loss = -(steps["search_policy"] * steps.policy.choices.log_probs).sum(-1)
        value_loss = (steps.values - scale * steps["search_return"]).square()
        steps.log("policy_loss", policy_loss)
        steps.log("value_loss", value_loss)
        steps.log("entropy", steps.entropy)
        return policy_loss + self.value_weight * value_loss
