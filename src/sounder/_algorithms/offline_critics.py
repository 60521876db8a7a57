"""What IQL and TD3+BC share: two critics of the kind that SAC and TD3 can go on with."""

import math
from dataclasses import dataclass
from typing import Any

from sounder.learning import ActionCritics, Linear, Offline, Spaces, Task


@dataclass(frozen=True, kw_only=True, repr=False)
class OfflineCritics(Offline):
    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {
            "optimizer": "muon",
            "lr": Linear(1e-3),
            "minibatch": 32 if task.pixels and not task.memory else 256,
            "n_step": 1,
            "tau": 0.02,
            "center_rewards": True,
        }

    def critics(self, spaces: Spaces) -> ActionCritics:
        action_gain = math.sqrt(max(1, spaces.features / max(1, spaces.continuous)))
        return ActionCritics(2, True, action_gain, 0.25)
