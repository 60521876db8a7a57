"""What IQL and TD3+BC share: two critics of the kind that SAC and TD3 can go on with."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from sounder.learning import ActionCritics, Linear, Offline, Spaces, Task

if TYPE_CHECKING:
    from sounder.learning import Tensor

VALUE_GAIN = 0.25
"""Values that are centred, and scaled for the default discount, are small."""


@dataclass(frozen=True, kw_only=True, repr=False)
class OfflineCritics(Offline):
    """Long targets carry values far in few updates. But they value what the log did next, which random play spoils."""

    steps_in_a_target: ClassVar[int] = 5

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "optimizer": "muon",
            "lr": Linear(2e-3),
            "n_step": 2 if task.erratic_log else self.steps_in_a_target,
            "tau": 0.05,
            "center_rewards": True,
        }

    def critics(self, spaces: Spaces) -> ActionCritics:
        action_gain = math.sqrt(max(1, spaces.features / max(1, spaces.continuous)))
        return ActionCritics(2, True, action_gain, VALUE_GAIN)


def least(values: Iterable[Tensor]) -> Tensor:
    """Return the lesser of the two critics' values."""
    first, second = values
    return first.minimum(second)
