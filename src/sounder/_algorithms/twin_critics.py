"""What SAC and TD3 share: a policy that climbs two critics, and errs on the side of the lesser."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder import learning
from sounder.learning import (
    ActionCritics,
    Linear,
    QLearning,
    Spaces,
    Task,
    flag,
    integer,
    number,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, GroupOptions, Learner, Steps, Tensor

_FIRST_ANCHOR, _ANCHOR_HALVINGS = 0.5, 12
_VALUE_GAIN = 0.25
"""Values that are centred, and scaled for the default discount, are small. A critic resolves them in small steps."""


@dataclass(frozen=True, kw_only=True, repr=False)
class TwinCritics(QLearning):
    """A policy climbs two critics."""

    longest_first_horizon = 50  # Each step of a horizon is one more target that is built on the last.

    normalize_critics: bool = setting(
        flag, "give the critics layer norm, and weigh the action as much as the observation", True
    )
    pessimism: float = setting(number(0, 1), "0 trusts the mean of the critics, and 1 the lesser")
    policy_delay: int = setting(integer(), "gradient steps of the critics for each of the policy", 2)
    critic_warmup: int = setting(
        integer(0),
        "gradient steps before the policy learns too (2,000 if init brings a policy without such critics)",
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "optimizer": "muon",
            "lr": Linear(1e-3, 1e-4),
            "pessimism": 1.0,
            "n_step": 1 if self.hindsight else 2,
            "tau": 0.02,
            "critic_warmup": 0,
            "grow_horizon": self.gamma is None,
            "center_rewards": self.gamma is None,
        }

    def critics(self, spaces: Spaces) -> ActionCritics:
        """Return the critics. Beside many features, an action that counts as much as one of them goes unnoticed."""
        if not self.normalize_critics:
            return ActionCritics(2)
        action_gain = math.sqrt(max(1, spaces.features / max(1, spaces.continuous)))
        small_values = self.gamma is None and False not in (self.normalize_rewards, self.center_rewards)
        return ActionCritics(2, True, action_gain, _VALUE_GAIN if small_values else 1)

    def cautious(self, values: Iterable[Tensor]) -> Tensor:
        """Return a value that lies between the mean of the critics' and the least of them."""
        first, *others = values = list(values)
        least = functools.reduce(learning.Tensor.minimum, values)
        if self.pessimism == 1:
            return least
        return self.pessimism * least + (1 - self.pessimism) / len(values) * sum(others, first)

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


def critic_loss(steps: Steps, values: list[Tensor], target: Tensor) -> Tensor:
    """Return the critics' squared errors, summed, and log them."""
    first, *others = ((value - target).square() for value in values)
    loss = sum(others, first)
    steps.log("value_loss", loss / len(values))
    steps.log("q_mean", values[0])
    return loss
