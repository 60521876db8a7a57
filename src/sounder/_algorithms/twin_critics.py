"""What SAC and TD3 share: a policy that climbs two critics, and errs on the side of the lesser."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder import learning
from sounder._algorithms.trust_region import TrustRegion
from sounder.learning import (
    ActionCritics,
    Linear,
    Spaces,
    Task,
    flag,
    integer,
    number,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Batch, GroupOptions, Learner, Steps, Tensor

MILD_PESSIMISM = 0.5
_PESSIMISM_FOR_AN_ACTION = 1 / 6
"""The more numbers a policy chooses, the more errors of the critics it finds, and the more caution it needs."""
_HELD_RATE = 0.25
"""The share of the learning rate that a policy in a trust region gets. At all of it, one step would leave that."""
_HAS_TERMINATED = "has_terminated"
_VALUE_GAIN = 0.25
"""Values that are centred, and scaled for the default discount, are small. A critic resolves them in small steps."""


@dataclass(frozen=True, kw_only=True, repr=False)
class TwinCritics(TrustRegion):
    """A policy climbs two critics."""

    longest_first_horizon = 50  # Each step of a horizon is one more target that is built on the last.

    normalize_critics: bool = setting(
        flag, "give the critics layer norm, and weigh the action as much as the observation (default: True)"
    )
    pessimism: float = setting(
        number(0, 1), "0 trusts the mean of the critics, and 1 the lesser (default: 0.5 to 1, by the actions)"
    )
    bold_start: bool = setting(
        flag,
        "until an episode terminates, n_step is 1 and SAC's pessimism at most 0.5 (default: on unless either is given)",
    )
    policy_delay: int = setting(integer(), "gradient steps of the critics for each of the policy", 2)
    critic_warmup: int = setting(
        integer(0),
        "gradient steps before the policy learns too (default: 0; 2,000 if init's critics are new or imported)",
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "normalize_critics": True,
            "optimizer": "muon",
            "lr": Linear(1e-3, 1e-4),
            "pessimism": min(1.0, max(MILD_PESSIMISM, task.continuous_actions * _PESSIMISM_FOR_AN_ACTION)),
            "n_step": 1 if self.hindsight else 2,
            "bold_start": True,
            "tau": 0.02,
            "sparsity": 0.02,
            "critic_warmup": 0,
            "grow_horizon": True,
            "center_rewards": self.gamma is None,
        }

    def critics(self, spaces: Spaces) -> ActionCritics:
        """Return the critics. Beside many features, an action that counts as much as one of them goes unnoticed."""
        if self.normalize_critics is False:
            return ActionCritics(2)
        action_gain = math.sqrt(max(1, spaces.features / max(1, spaces.continuous)))
        small_values = self.gamma is None and False not in (self.normalize_rewards, self.center_rewards)
        categorical = small_values and not spaces.images  # Beside images, rewards are not normalised.
        return ActionCritics(2, True, action_gain, _VALUE_GAIN if small_values else 1, categorical)

    def cautious(self, values: Iterable[Tensor]) -> Tensor:
        """Return a value that lies between the mean of the critics' and the least of them."""
        first, *others = values = list(values)
        least = functools.reduce(learning.Tensor.minimum, values)
        if self.pessimism == 1:
            return least
        return self.pessimism * least + (1 - self.pessimism) / len(values) * sum(others, first)

    def optimizers(self) -> dict[str, GroupOptions]:
        return {"policy": learning.GroupOptions(_HELD_RATE if self.trust_region else 1.0, self.policy_delay)}

    def update(self, learner: Learner, batch: Batch) -> None:
        """Caution and longer targets keep a policy from a fatal step. Where there is none, they only slow it.

        New critics know little of what a trained policy avoids, so that is frozen at first.
        """
        due, state = learner.remember(batch), learner.state
        if batch.terminated.any():
            state[_HAS_TERMINATED] = 1.0
        if is_bold := self.bold_start and _HAS_TERMINATED not in state:
            learner.n_step = 1
        if state.get("gradient_steps", 0) < self.critic_warmup:
            learner.replay(self._with_frozen_policy, due)
        else:
            self.learn(learner, self.bold_loss if is_bold else self.loss, due)

    def bold_loss(self, steps: Steps) -> Any:
        """Return the loss for as long as `bold_start` lasts."""
        return self.loss(steps)

    def _with_frozen_policy(self, steps: Steps) -> dict[str, Tensor]:
        losses = self.loss(steps)
        return losses | {"policy": 0 * losses["policy"]}


def critic_loss(steps: Steps, target: Tensor) -> Tensor:
    """Return the sum of the critics' losses, and log the mean of their squared errors."""
    values = list(map(steps.chosen, steps.critics()))
    steps.log("value_loss", sum((value - target).square() for value in values) / len(values))
    steps.log("q_mean", values[0])
    first, *others = steps.critic_errors(target)
    return sum(others, first)
