"""Soft actor-critic (Haarnoja et al. 2018), for continuous, discrete and mixed actions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sounder._algorithms.cost_critics import with_limits
from sounder._algorithms.twin_critics import MILD_PESSIMISM, TwinCritics, critic_loss
from sounder.learning import (
    Heads,
    Parameter,
    Spaces,
    Squashed,
    Task,
    flag,
    number,
    positive,
    setting,
)

if TYPE_CHECKING:
    from sounder.learning import Steps, Tensor

_NATS_FOR_A_NUMBER, _SHARE_OF_UNIFORM = -0.5, 0.3
"""The default target of the entropy: for each continuous action, and of a uniform choice among the legal ones."""
_NATS_TO_GAIN = 0.01
"""In a trust region, that target is at most so far above the anchor's entropy, for each part of an action."""


@dataclass(frozen=True, kw_only=True, repr=False)
class SAC(TwinCritics):
    """Soft actor-critic, which learns from a replay buffer. See docs/replay.md."""

    keeps_limits = True

    temperature: float = setting(positive, "first weight of the entropy")
    tune_temperature: bool = setting(
        flag, "move the temperature so as to hold the entropy at its target", True
    )
    target_entropy: float = setting(
        number(-1e6, 1e6), "the entropy to hold, in nats (default: by the actions)"
    )

    def defaults(self, task: Task) -> dict[str, Any]:
        return super().defaults(task) | {"temperature": 1e-4 if self.trust_region else 0.01}

    def heads(self, spaces: Spaces) -> Heads:
        tuned = Parameter("log_temperature", group="policy")
        return Heads(Squashed(), self.critics(spaces), (tuned,), width=128, activation="relu")

    def loss(self, steps: Steps) -> Any:
        temperature = (self.temperature * steps["log_temperature"].exp()).detach()
        action, entropy = steps.policy.draw(steps.noise)

        def soft_value(target: bool) -> Tensor:
            return self.cautious(map(steps.expected, steps.critics(action, target))) + temperature * entropy

        value_loss = critic_loss(steps, steps.bootstrap(soft_value(target=True)))
        policy_loss = -soft_value(target=False)
        excess = entropy - self._wanted_entropy(steps)
        if (
            self.trust_region
        ):  # To ask for more than a held policy can reach would raise the temperature without end.
            gain = _NATS_TO_GAIN * (steps.spaces.continuous + steps.spaces.choices)
            excess = excess.mean().maximum((entropy - steps.anchor(entropy)).mean() - gain)
        tuning = steps["log_temperature"] * excess.detach()
        steps.log("policy_loss", policy_loss)
        steps.log("entropy", entropy)
        steps.log("temperature", temperature)
        if steps.spaces.limits:
            value_loss, policy_loss = with_limits(steps, action, value_loss, policy_loss)
        return {"critic": value_loss, "policy": policy_loss + tuning * self.tune_temperature}

    def bold_loss(self, steps: Steps) -> Any:
        return replace(self, pessimism=min(self.pessimism, MILD_PESSIMISM)).loss(steps)

    def _wanted_entropy(self, steps: Steps) -> Any:
        if self.target_entropy is not None:
            return self.target_entropy
        wanted, choices = _NATS_FOR_A_NUMBER * steps.spaces.continuous, steps.policy.choices
        return wanted + _SHARE_OF_UNIFORM * choices.uniform_entropy() if choices else wanted
