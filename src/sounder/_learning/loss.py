"""The stock loss function, which serves the policy-gradient family."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from sounder._learning.declarations import COST_RETURNS
from sounder._models.heads import COST_VALUES
from sounder.errors import _unknown

if TYPE_CHECKING:
    from sounder._learning.steps import Steps

_POLICY_TERMS = (None, "likelihood", "ratio", "q")
_OPTIONAL = ("kl", "entropy", "saturation")


@dataclass(frozen=True)
class Loss:
    """The mean over steps of `policy term + kl × KL(old ‖ new) − entropy × H + value × (V − return)²`.

    The policy term is `−advantage × log π` for "likelihood", and PPO's `−advantage × π / π_old`, clipped at
    `1 ± clip`, for "ratio". None trains the critic alone. "q" has only the value term, with `Q(action)` for `V`.
    `saturation` weighs a penalty that keeps a policy from giving up an action for good. Under limits, the value
    term also has the errors of the costs' critics.

    It is a function of `Steps`, so a loss of your own can call it and add to the result.
    """

    policy: Literal["likelihood", "ratio", "q"] | None = "likelihood"
    clip: Any = math.inf
    kl: Any = 0.0
    entropy: Any = 0.0
    value: Any = 0.5
    saturation: Any = 0.0

    def __post_init__(self) -> None:
        if self.policy not in _POLICY_TERMS:
            raise _unknown("policy term", self.policy, map(str, _POLICY_TERMS))

    def __call__(self, steps: "Steps") -> Any:
        predicted = steps.chosen(steps.action_values) if self.policy == "q" else steps.values
        error = (predicted - steps.returns).square()
        steps.log("value_loss", error)
        if steps.spaces.limits:
            errors = (steps[COST_VALUES] - steps[COST_RETURNS]).square()
            steps.log("cost_loss", errors := errors.sum(-1) if errors.ndim > 1 else errors)
            error = error + errors
        if self.policy is None:
            return {"critic": self.value * error}
        return self.value * error if self.policy == "q" else self._policy_term(steps) + self.value * error

    def _policy_term(self, steps: "Steps") -> Any:
        ratios, advantages = steps.log_ratios.exp(), steps.advantages
        if self.policy == "likelihood":
            term = -(advantages * steps.log_probs)
        else:
            term = -(ratios * advantages).minimum(ratios.clamp(1 - self.clip, 1 + self.clip) * advantages)
        kl = steps.policy.kl_from(steps.old_policy) if _counts(self.kl) else ratios - 1 - steps.log_ratios
        steps.log("policy_loss", term)
        steps.log("entropy", steps.entropy)
        steps.log("kl", kl)
        steps.log("clip_fraction", (ratios - 1).abs() > self.clip)
        steps.log("ratio_error", (ratios - 1).abs())
        if _counts(self.entropy):
            term = term - self.entropy * steps.entropy
        if _counts(self.kl):
            term = term + self.kl * kl
        if _counts(self.saturation):
            term = term + self.saturation * steps.policy.saturation()
        return term


def _counts(weight: Any) -> bool:
    return not (isinstance(weight, Real) and weight == 0)


def stock_loss(steps: "Steps", **settings: Any) -> Any:
    return Loss(**settings)(steps)


def keywords(loss: Loss) -> dict[str, Any]:
    """Return the keywords with which `stock_loss` is this loss. They are floats, but for terms that are left out."""
    return {
        name: x if name == "policy" else 0 if name in _OPTIONAL and not x else float(x)
        for name, x in vars(loss).items()
    }
