"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sounder._algorithms.off_policy import Terms, TwinCritics, squared_errors
from sounder._config.schema import number, positive, setting
from sounder._models.architecture import Architecture, Heads
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._models.transitions import Transitions

_NOISE_LIMIT = 2.5
"""In deviations: the paper's 0.5 for its noise of 0.2."""


@dataclass(frozen=True, kw_only=True, repr=False)
class TD3(TwinCritics):
    """Twin delayed DDPG. Noise is on the scale where -1 to 1 spans an action's bounds."""

    noise: float = setting(positive, "deviation of the noise that explores", 0.2)
    target_noise: float = setting(
        number(0, 1e6), "deviation of the noise that smooths the target's action", 0.2
    )

    def _heads(self) -> Heads:
        return Heads(critics=2, normalize_critics=self.normalize_critics, deterministic=True, width=128)

    def _check(self, architecture: Architecture) -> None:
        if architecture.interface.actions.logits:
            raise ConfigError(
                "td3 needs continuous actions, and some of these are discrete. Use sac, dqn or ppo."
            )
        super()._check(architecture)

    def _fixed_parameters(self) -> dict[str, float]:
        return {"log_std": math.log(self.noise)}

    def _terms(self, steps: Transitions) -> Terms:
        from sounder._compiler.operations.elementwise import clamp
        from sounder._compiler.operations.movement import columns
        from sounder._models.critics import least  # Settings must load without the kernels.

        action = columns(steps.outputs, 0, steps.layout.continuous)
        smoothed = steps.lagged(action) + self.target_noise * clamp(steps.noise, -_NOISE_LIMIT, _NOISE_LIMIT)
        target = steps.returns(least(steps.critics(clamp(smoothed, -1, 1), lagged=True)))
        values = steps.critics()
        critic_loss, policy_loss = squared_errors(values, target), -steps.critics(action)[0]
        reports = {"value_loss": critic_loss / 2, "q_mean": values[0], "policy_loss": policy_loss}
        return Terms({"critic": critic_loss, "policy": policy_loss}, reports)
