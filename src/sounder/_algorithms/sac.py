"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and mixed actions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from sounder._algorithms.base import Task
from sounder._algorithms.off_policy import Terms, TwinCritics, squared_errors
from sounder._config.schema import flag, number, positive, setting
from sounder._models.architecture import Heads

if TYPE_CHECKING:
    from sounder._models.transitions import Transitions

_NATS_FOR_A_NUMBER, _SHARE_OF_UNIFORM = -0.5, 0.3
"""The default target of the entropy: for each continuous action, and of a uniform choice among the legal ones."""


@dataclass(frozen=True, kw_only=True, repr=False)
class SAC(TwinCritics):
    """Soft actor-critic."""

    temperature: float = setting(positive, "first weight of the entropy")
    tune_temperature: bool = setting(
        flag, "move the temperature so as to hold the entropy at its target", True
    )
    target_entropy: float = setting(number(-1e6, 1e6), "in nats (default: by the actions)")

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {"temperature": 0.05}

    def _heads(self) -> Heads:
        return Heads(critics=2, normalize_critics=self.normalize_critics, width=128, revision=1)

    def _terms(self, steps: Transitions) -> Terms:
        from sounder._compiler.operations.elementwise import detach, exp
        from sounder._compiler.operations.sources import parameter
        from sounder._models.critics import TEMPERATURE, least  # Settings must load without the kernels.

        log_temperature, choices = parameter(TEMPERATURE, 1), steps.policy.discrete
        temperature = detach(self.temperature * exp(log_temperature))
        action, entropy = steps.draw()
        now, lagged = (
            least(steps.expected(steps.critics(action, lagged))) + temperature * entropy
            for lagged in (False, True)
        )
        values = steps.chosen(steps.critics())
        critic_loss, policy_loss = squared_errors(values, steps.returns(lagged)), -now
        wanted: Any = self.target_entropy
        if wanted is None:
            wanted = _NATS_FOR_A_NUMBER * steps.layout.continuous
            wanted += _SHARE_OF_UNIFORM * choices.uniform_entropy() if choices else 0
        tuning = log_temperature * detach(entropy - wanted) * self.tune_temperature
        reports = {"value_loss": critic_loss / 2, "q_mean": values[0], "policy_loss": policy_loss}
        reports |= {"entropy": entropy, "temperature": temperature}
        return Terms({"critic": critic_loss, "policy": policy_loss + tuning}, reports)
