"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.twin_critics import TwinCritics, critic_loss
from sounder.learning import (
    Deterministic,
    Heads,
    Spaces,
    number,
    positive,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Steps

_NOISE_LIMIT = 2.5
"""In deviations: the paper's 0.5 for its noise of 0.2."""


@dataclass(frozen=True, kw_only=True, repr=False)
class TD3(TwinCritics):
    """Twin delayed DDPG. Noise is on the scale where -1 to 1 spans an action's bounds.

    It learns from a replay buffer, and needs continuous actions. See docs/replay.md.
    """

    noise: float = setting(positive, "deviation of the noise that explores", 0.2)
    target_noise: float = setting(
        number(0, 1e6), "deviation of the noise that smooths the target's action", 0.2
    )

    def heads(self, spaces: Spaces) -> Heads:
        return Heads(Deterministic(self.noise), self.critics(spaces), width=128, activation="relu")

    def loss(self, steps: Steps) -> Any:
        action = steps.policy.mode
        smoothed = steps.target(action) + self.target_noise * steps.noise.clamp(-_NOISE_LIMIT, _NOISE_LIMIT)
        target = steps.bootstrap(self.cautious(steps.critics(smoothed.clamp(-1, 1), target=True)))
        value_loss, policy_loss = critic_loss(steps, target), -steps.critics(action)[0]
        steps.log("policy_loss", policy_loss)
        return {"critic": value_loss, "policy": policy_loss}
