"""A policy's distribution of actions, as a loss sees it. Unless it says otherwise, a method gives `[batch]`."""

from typing import Any

from sounder._compiler.operations.movement import columns
from sounder._compiler.tensor import Tensor
from sounder._compiler.values import Value
from sounder._models.architecture import Architecture
from sounder._models.chain_rule import Chain
from sounder._models.distributions import Categoricals, Squashed, policy_of
from sounder.errors import ConfigError

_WEIGHT_OF_A_BOUND = 20


class Choices:
    """The discrete parts of an action."""

    def __init__(self, categoricals: Categoricals) -> None:
        self._parts = categoricals

    @property
    def log_probs(self) -> Tensor:
        """`[batch, options]`: the log probability of every option of every part. An illegal one's is very low."""
        return Tensor(self._parts.log_probs)

    def log_prob(self, actions: Tensor) -> Tensor:
        return Tensor(self._parts.log_prob(actions.value), ())

    def mean_log_prob(self) -> Tensor:
        """Return the mean log probability of the legal options."""
        return Tensor(self._parts.mean_log_prob(), ())

    def uniform_entropy(self) -> Tensor:
        """Return the largest entropy that the mask allows."""
        return Tensor(self._parts.uniform_entropy(), ())


class ActionDistribution:
    """Discrete and continuous parts. Continuous actions are on the scale where -1 to 1 spans the bounds.

    Where parts depend on each other, each is as it is after the step's own earlier choices. Entropy and KL are then
    unbiased estimates, as are their gradients, if those choices were drawn by this policy or by the outputs `drawn_by`.
    """

    def __init__(self, architecture: Architecture, outputs: Value, drawn_by: Value | None = None) -> None:
        self._layout, self._outputs = architecture.interface.actions, outputs
        self._whole = policy_of(architecture, outputs)
        self._joint: Any = self._whole
        if architecture.interface.dependent_parts:
            self._joint = Chain(architecture, outputs, drawn_by or outputs)
        self.choices = Choices(self._whole.discrete) if self._whole.discrete else None
        """The discrete parts, if there are any."""
        self.is_bounded = architecture.distribution != "gaussian"
        """Whether it cannot draw beyond an action's bounds."""

    @property
    def mode(self) -> Tensor:
        """`[batch, continuous]`: the continuous part of the best action, before the environment clips it."""
        means = Tensor(columns(self._outputs, self._layout.logits, self._layout.continuous))
        return means.tanh() if self.is_bounded else means

    def log_prob(self, actions: Tensor) -> Tensor:
        return Tensor(self._whole.log_prob(actions.value), ())

    def entropy(self) -> Tensor:
        return Tensor(self._joint.entropy(), ())

    def kl_from(self, old: "ActionDistribution") -> Tensor:
        """Return KL(old ‖ self), which is exact for independent parts."""
        return Tensor(self._joint.kl_from(old._joint), ())

    def draw(self, noise: Tensor) -> tuple[Tensor | None, Tensor]:
        """Return a differentiable continuous action, if there is such a part, and an estimate of the entropy."""
        choices, numbers = self._whole.discrete, self._whole.continuous
        if numbers is None:
            return None, self.entropy()
        if not isinstance(numbers, Squashed):
            raise ConfigError(
                "Only a squashed policy can draw in a loss. Declare Heads(policy=Squashed(), ...)."
            )
        action, log_density = numbers.draw(noise.value)
        return Tensor(action), Tensor(choices.entropy() - log_density if choices else -log_density, ())

    def saturation(self) -> Any:
        """Return a penalty whose gradient, unlike the entropy's, does not vanish as a policy becomes sure of itself.

        For choices it is the log barrier: minus the mean log probability of the legal ones. For a Gaussian it is the
        squared distance of its mean beyond a bound, where every draw is clipped to the same action.
        """
        penalty = -self.choices.mean_log_prob() if self.choices else 0.0
        if self._whole.continuous and not self.is_bounded:
            centre, half_range, *bounds = self._layout.bounds.astype(float)
            low, high = (((x - centre) / half_range.clip(1e-30)).clip(-1e30, 1e30) for x in bounds)
            mean = self.mode
            return penalty + _WEIGHT_OF_A_BOUND * (mean - mean.maximum(low).minimum(high)).square().sum(-1)
        return penalty
