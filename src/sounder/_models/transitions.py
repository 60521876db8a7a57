"""What a loss on replayed steps is made of. `_data/minibatches.py` fills the tables that it reads."""

from functools import cached_property

from sounder._compiler.graph import Graph, substitute
from sounder._compiler.objective import TARGET
from sounder._compiler.operations.elementwise import detach, tanh
from sounder._compiler.operations.foreign import call_module, call_target_module
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.rows import load, recall
from sounder._compiler.operations.sources import NOTHING, argument, parameter
from sounder._compiler.values import Value
from sounder._models import critics, joint_actions
from sounder._models.architecture import Architecture
from sounder._models.distributions import Squashed
from sounder._models.losses import policy_of

_OF_A_SUCCESSOR = ("features", "pixels", "masks", "noise")
"""The tables that have a twin, `next_NAME`, for the observation that `n_step` steps led to."""


class Transitions:
    """Each member is of a step's own observation, under the present weights."""

    def __init__(self, architecture: Architecture, graph: Graph, n_step: int) -> None:
        self._architecture, self._graph, self._n_step = architecture, graph, n_step
        self.layout = architecture.interface.actions
        self.outputs, self.values = graph.outputs["outputs"], graph.outputs["values"]
        self.policy = policy_of(architecture, self.outputs)
        self.action_values = graph.outputs.get("action_values", self.outputs)
        self.valuation = self.policy.discrete and joint_actions.valuation(architecture, self.policy.discrete)
        """What reads the `action_values`, if there are discrete actions."""
        self.is_bounded = architecture.distribution != "gaussian"
        """Whether the policy cannot draw beyond an action's bounds."""
        self.actions = load("actions", self.layout.width)

    @cached_property
    def noise(self) -> Value:
        """A standard normal number for each continuous action."""
        return load("noise", self.layout.continuous)

    def critics(self, action: Value | None = None, lagged: bool = False) -> list[Value]:
        """As `critics.each_critic` gives them."""
        action_values = self.lagged(self.action_values) if lagged else self.action_values
        return critics.each_critic(self._architecture, action_values, action)

    def chosen(self, critics: list[Value]) -> list[Value]:
        """Each critic's value of the options that were taken."""
        return [self.valuation.q_value(self.actions, each) for each in critics] if self.valuation else critics

    def expected(self, critics: list[Value]) -> list[Value]:
        """Each critic's mean over the options, under the policy."""
        return list(map(self.valuation.expected_value, critics)) if self.valuation else critics

    def draw(self) -> tuple[Value | None, Value]:
        """The continuous part of an action, as a function of the `noise`; and an estimate of the policy's entropy."""
        choices, numbers = self.policy.discrete, self.policy.continuous
        if not isinstance(numbers, Squashed):
            return None, self.policy.entropy()
        action, log_density = numbers.draw(self.noise)
        return action, choices.entropy() - log_density if choices else -log_density

    def departure(self) -> Value:
        """Return how far the policy is from the action taken: in squares if continuous, and in nats if discrete."""
        choices = self.policy.discrete
        if choices and not self.layout.continuous:
            return -choices.log_prob(self.actions)
        means = columns(self.outputs, self.layout.logits, self.layout.continuous)
        gap = (tanh(means) if self.is_bounded else means) - critics.taken(self._architecture)
        return add_up(gap * gap) - choices.log_prob(self.actions) if choices else add_up(gap * gap)

    def lagged(self, value: Value) -> Value:
        """By the target network."""
        layout = self._graph.layout
        target = argument(TARGET, layout.size)

        def of_target(old: Value, inputs: tuple[Value, ...]) -> Value | None:
            if old.operation is parameter:
                return columns(target, layout.offsets[old.settings[0]], old.width)
            return call_target_module(target, *inputs, old.width) if old.operation is call_module else None

        return substitute(value, of_target)

    def returns(self, value: Value) -> Value:
        """The discounted rewards of up to `n_step` steps, and then this value of the observation they led to."""
        if self._graph.outputs["states"].width:
            ahead = [detach(value)]
            for _ in range(self._n_step):
                ahead.append(recall(NOTHING, 0, 1, -1))
                recall.feed(ahead[-1], ahead[-2])
            later = join(*ahead[1:])
        else:
            later = substitute(value, _of_successor)
        return detach(load("rewards") + add_up(load("discounts", later.width) * later))


def _of_successor(value: Value, _: tuple[Value, ...]) -> Value | None:
    if value.operation is argument and value.settings[0] in _OF_A_SUCCESSOR:
        return argument(f"next_{value.settings[0]}", *value.settings[1:])
    return None
