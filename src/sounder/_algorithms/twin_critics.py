"""What SAC and TD3 share: a policy that climbs the lesser of two critics."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder import learning
from sounder.learning import (
    QLearning,
    Task,
    flag,
    integer,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, GroupOptions, Learner, Steps, Tensor

_FIRST_ANCHOR, _ANCHOR_HALVINGS = 0.5, 12


@dataclass(frozen=True, kw_only=True, repr=False)
class TwinCritics(QLearning):
    """A policy climbs the lesser of two critics."""

    longest_first_horizon = 50  # Each step of a horizon is one more target that is built on the last.

    normalize_critics: bool = setting(flag, "give the critics layer norm, as DroQ does", True)
    policy_delay: int = setting(integer(), "gradient steps of the critics for each of the policy", 2)
    critic_warmup: int = setting(
        integer(0),
        "gradient steps before the policy learns too (2,000 if init brings a policy without such critics)",
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "n_step": 1,
            "tau": 0.02,
            "critic_warmup": 0,
            "grow_horizon": self.gamma is None,
        }

    def optimizers(self) -> dict[str, GroupOptions]:
        return {"policy": learning.GroupOptions(period=self.policy_delay)}

    def update(self, learner: Learner, batch: Batch) -> None:
        """New critics know little of what a trained policy avoids, so that is frozen at first and let go by degrees."""
        due, taken = learner.remember(batch), learner.state.get("gradient_steps", 0)
        if taken >= (1 + _ANCHOR_HALVINGS) * self.critic_warmup:
            learner.replay(self.loss, due)
        elif taken < self.critic_warmup:
            learner.replay(self._with_frozen_policy, due)
        else:
            learner.replay(self._anchored, due, weight=_FIRST_ANCHOR / 2 ** (taken // self.critic_warmup - 1))

    def _with_frozen_policy(self, steps: Steps) -> dict[str, Tensor]:
        losses = self.loss(steps)
        return losses | {"policy": 0 * losses["policy"]}

    def _anchored(self, steps: Steps, weight: Tensor) -> dict[str, Tensor]:
        """Return the losses with the policy held to the replayed actions, as in TD3+BC (Fujimoto and Gu 2021)."""
        losses, policy = self.loss(steps), steps.policy
        departure = -policy.choices.log_prob(steps.actions) if policy.choices else 0.0
        if steps.spaces.continuous:
            departure += (
                (policy.mode - steps.actions[:, steps.spaces.choices :].clamp(-1, 1)).square().sum(-1)
            )
        return losses | {"policy": losses["policy"] + weight * departure}


def least(values: Iterable[Tensor]) -> Tensor:
    return functools.reduce(learning.Tensor.minimum, values)


def critic_loss(steps: Steps, values: list[Tensor], target: Tensor) -> Tensor:
    """Return the critics' squared errors, summed, and log them."""
    first, *others = ((value - target).square() for value in values)
    loss = sum(others, first)
    steps.log("value_loss", loss / len(values))
    steps.log("q_mean", values[0])
    return loss
