"""The family of losses that an algorithm can ask for. `losses.py` has their graphs."""

import math
from dataclasses import dataclass
from typing import Literal

from sounder.errors import _unknown

POLICY_TERMS = (None, "likelihood", "ratio", "q")


@dataclass(frozen=True)
class Loss:
    """The mean over steps of `policy term + kl × KL(old ‖ new) − entropy × H + value × (V − return)²`.

    The policy term is `−advantage × log π` for "likelihood", and PPO's `−advantage × π / π_old`, clipped at
    `1 ± clip`, for "ratio". None trains the critic alone. "q" has only the value term, with `Q(action)` for `V`.
    `saturation` weighs a penalty that keeps a policy from giving up an action for good: see `Losses.saturation`.
    """

    policy: Literal["likelihood", "ratio", "q"] | None = "likelihood"
    clip: float = math.inf
    kl: float = 0.0
    entropy: float = 0.0
    value: float = 0.5
    saturation: float = 0.0

    def __post_init__(self) -> None:
        if self.policy not in POLICY_TERMS:
            raise _unknown("policy term", self.policy, map(str, POLICY_TERMS))
