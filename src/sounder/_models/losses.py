"""The graph of a `Loss`. It reads the network's outputs, and knows nothing else of it."""

from functools import cached_property

from sounder._compiler.objective import Objective
from sounder._compiler.operations.elementwise import absolute, clamp, exp, maximum, minimum, where
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import argument, constant
from sounder._compiler.values import Value
from sounder._data.metrics import STATISTICS
from sounder._models.architecture import Architecture
from sounder._models.distributions import Distribution
from sounder._models.inputs import masks
from sounder._models.joint_actions import Combinations

COEFFICIENTS = ("clip", "kl", "entropy", "value", "saturation")
"""The numbers of a `Loss`. They are arguments, so that a schedule needs no new graph."""
_MAX_LOG_RATIO, _WEIGHT_OF_A_BOUND = 20, 20


def policy_of(architecture: Architecture, outputs: Value) -> Distribution:
    interface = architecture.interface
    return Distribution(interface.actions, architecture.distribution, outputs, masks(interface))


def recorded(name: str, width: int = 1) -> Value:
    """A table of the batch. What it holds for a step that is not valid, such as a NaN, has no effect."""
    return where(load("valid", of_bytes=True), load(name, width), 0)


class Losses:
    """Of a network's `outputs` and `values`, against what a batch recorded.

    `combinations` has the action values of a network that values combinations of discrete parts.
    """

    def __init__(
        self, architecture: Architecture, outputs: Value, values: Value, combinations: Value | None = None
    ) -> None:
        self._combinations = combinations
        self._architecture, self.outputs, self.values = architecture, outputs, values
        self.policy = policy_of(architecture, outputs)
        self.actions = load("actions", architecture.interface.actions.width)
        self.advantages, self.returns = recorded("advantages"), recorded("returns")

    @cached_property
    def log_probs(self) -> Value:
        return self.policy.log_prob(self.actions)

    @cached_property
    def entropy(self) -> Value:
        return self.policy.entropy()

    @cached_property
    def divergence(self) -> Value:
        """KL(old ‖ new), exactly."""
        return self.policy.kl_from(policy_of(self._architecture, load("outputs", self.outputs.width)))

    @cached_property
    def saturation(self) -> Value | float:
        """A penalty whose gradient, unlike the entropy's, does not vanish as a policy becomes sure of itself.

        For choices it is the log barrier: minus the mean log probability of the legal ones. For a Gaussian it is the
        squared distance of its mean beyond a bound, where every draw is clipped to the same action.
        """
        penalty: Value | float = -self.policy.discrete.mean_log_prob() if self.policy.discrete else 0.0
        if self.policy.continuous and self._architecture.distribution == "gaussian":
            centre, half_range, *bounds = self._architecture.interface.actions.bounds.astype(float)
            low, high = (constant(((x - centre) / half_range.clip(1e-30)).clip(-1e30, 1e30)) for x in bounds)
            mean = self.policy.continuous.moments()[0]
            beyond = mean - minimum(maximum(mean, low), high)
            penalty = penalty + _WEIGHT_OF_A_BOUND * add_up(beyond * beyond)
        return penalty

    def objective(self, policy: str | None, penalised: bool, with_bonus: bool, restrained: bool) -> Objective:
        """For a `Loss` with this policy term, and with or without a `kl`, an `entropy` and a `saturation`."""
        error = (self._action_value() if policy == "q" else self.values) - self.returns
        reports = {"value_loss": error * error}
        terms = [argument("value", 1) * reports["value_loss"]]
        if policy in ("likelihood", "ratio"):
            term, own = self._policy_term(policy, penalised, with_bonus)
            if restrained:
                term = term + argument("saturation", 1) * self.saturation
            terms, reports = [term, *terms], reports | own
        return _objective(terms, "all" if policy else "critic", reports)

    def surrogate(self, group: str | None) -> Objective:
        """The policy's term alone, reported with the exact KL: what a trust region works with."""
        term, reports = self._policy_term("ratio", penalised=False, with_bonus=True)
        return _objective([term], group, reports | {"kl": self.divergence})

    def _action_value(self) -> Value:
        if not (choices := self.policy.discrete):
            return self.values
        if self._combinations:
            layout = self._architecture.interface.actions
            return Combinations(layout, choices).q_value(self.actions, self._combinations)
        return choices.q_value(self.actions)

    def _policy_term(self, kind: str, penalised: bool, with_bonus: bool) -> tuple[Value, dict[str, Value]]:
        clip, log_probs, entropy = argument("clip", 1), self.log_probs, self.entropy
        log_ratios = clamp(log_probs - recorded("log_probs"), -float("inf"), _MAX_LOG_RATIO)
        ratios = exp(log_ratios)
        if kind == "likelihood":
            term = -(self.advantages * log_probs)
        else:
            term = -minimum(ratios * self.advantages, clamp(ratios, 1 - clip, 1 + clip) * self.advantages)
        reports = {"policy_loss": term, "entropy": entropy, "ratio_error": absolute(ratios - 1)}
        reports["clip_fraction"] = reports["ratio_error"] > clip
        reports["kl"] = self.divergence if penalised else ratios - 1 - log_ratios
        term = term - argument("entropy", 1) * entropy if with_bonus else term
        return term + argument("kl", 1) * self.divergence if penalised else term, reports


def _objective(terms: list[Value], group: str | None, reports: dict[str, Value]) -> Objective:
    return Objective(tuple(terms), group, tuple(reports.get(name) for name in STATISTICS[2:]))
