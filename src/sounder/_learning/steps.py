"""A minibatch of steps, which is what a loss is a function of."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from sounder._compiler.graph import Graph, substitute
from sounder._compiler.objective import TARGET
from sounder._compiler.operations.elementwise import detach, where
from sounder._compiler.operations.foreign import call_module, call_target_module
from sounder._compiler.operations.movement import columns
from sounder._compiler.operations.rows import load, recall
from sounder._compiler.operations.sources import NOTHING, argument, parameter
from sounder._compiler.tensor import BATCH, Tensor, as_tensor
from sounder._compiler.values import Value
from sounder._data.batch import FIELD
from sounder._data.minibatches import OF_A_SUCCESSOR
from sounder._learning.declarations import ANCHOR, STORED_COSTS, Spaces
from sounder._learning.policy import ActionDistribution
from sounder._models import critics, histograms, joint_actions
from sounder._models.architecture import Architecture
from sounder._models.assembly import HEAD, HISTOGRAM
from sounder._models.chain_rule import ValuesInTurn
from sounder._models.distributions import IMPOSSIBLE, policy_of
from sounder._models.heads import COST_VALUES
from sounder._models.inputs import Inputs, masks
from sounder.errors import ConfigError, _unknown

_MAX_LOG_RATIO = 20


class Steps:
    """What was recorded of some steps, and what the present weights make of their observations.

    Its tensors have the methods of PyTorch's, and the shape `[batch]` unless a docstring gives another.
    `steps["name"]` is a field, a head or a parameter that the algorithm declared.
    """

    def __init__(
        self, architecture: Architecture, graph: Graph, fields: Mapping[str, int] = {}, n_step: int = 1
    ) -> None:
        self._architecture, self._graph, self._fields, self._n_step = architecture, graph, fields, n_step
        self._layout, outputs = architecture.interface.actions, graph.outputs["outputs"]
        self._reports: dict[str, Value] = {}
        self.spaces = Spaces.of(architecture.interface)

        self.actions = Tensor(load("actions", self._layout.width))
        """`[batch, choices + continuous]`: choices counted from 0, then continuous draws before any clipping."""
        self.action_parameters = Tensor(outputs)
        """`[batch, n]`: logits or action values, then means, then log deviations."""
        self.values = Tensor(graph.outputs["values"], ())
        """The critic's value of the observation or, where actions are valued, that of the best action."""
        self.policy = ActionDistribution(
            architecture, outputs, None if n_step else load("outputs", outputs.width)
        )

        # Only a rollout has these.
        self.advantages, self.returns = _recorded("advantages"), _recorded("returns")
        self.old_log_probs = _recorded("log_probs")
        self.old_policy = ActionDistribution(architecture, load("outputs", outputs.width))

        # Only replayed steps have these.
        self.noise = Tensor(load("noise", self._layout.continuous))
        """`[batch, continuous]`: standard normal numbers, drawn afresh for each gradient step."""
        self.demonstrated = Tensor(load("demonstrated", of_bytes=True), ())
        """1 where the action is a teacher's or a log's."""
        self.rewarded = Tensor(load("rewarded", of_bytes=True), ())
        """0 where the rewards that `bootstrap` needs are unknown, as they may be in demonstrations."""

    def __getitem__(self, name: str) -> Tensor:
        if name in self._fields:
            return _recorded(FIELD + name, self._fields[name])
        if (value := self._graph.outputs.get(HEAD + name)) is None:
            declared = [*self._fields, *(each.name for each in self._architecture.heads.extra)]
            raise _unknown("field or head", name, declared)
        return _squeezed(value)

    def log(self, name: str, tensor: Any) -> None:
        """Add the mean of a tensor, which has one number for each step or one in all, to the run's metrics."""
        self._reports[str(name)] = one_column(tensor, f"What a loss logs as {name!r}")

    @cached_property
    def observations(self) -> Tensor:
        """`[batch, features]`: the normalised observations, images aside."""
        interface = self._architecture.interface
        if interface.observations.lists:
            raise ConfigError(
                "steps.observations has a fixed width, and these observations hold lists or graphs. Read them "
                "through a declared Head."
            )
        inputs = Inputs(interface, self._architecture.features, 0)
        return Tensor(inputs.read(slice(0, interface.observations.features)))

    @cached_property
    def log_probs(self) -> Tensor:
        """The log probability of each step's action, under the present weights."""
        return self.policy.log_prob(self.actions)

    @cached_property
    def log_ratios(self) -> Tensor:
        """`log_probs - old_log_probs`, capped so that the ratio stays finite."""
        return (self.log_probs - self.old_log_probs).clamp(max=_MAX_LOG_RATIO)

    @cached_property
    def entropy(self) -> Tensor:
        """The entropy of the present policy at each step."""
        return self.policy.entropy()

    @cached_property
    def legal(self) -> Tensor:
        """`[batch, n]`: 1 for each column of the action values that the mask allows, or for all if it allows none."""
        architecture = self._architecture
        if not architecture.interface.masks:
            ones = as_tensor([1] * (architecture.combinations or self._layout.logits))
            return ones.unsqueeze(0).expand(BATCH, -1)
        legal = Tensor(masks(architecture.interface))
        if architecture.combinations:
            legal = legal[:, joint_actions.option_columns(self._layout)].amin(1)
        return legal | ~legal.amax(1, keepdim=True)

    @cached_property
    def action_values(self) -> Tensor:
        """`[batch, n]` or `[batch, atoms, n]`, of the head `ActionValues`. `chosen` and `greedy` pick from them.

        An illegal action's is very low, so that a maximum or a softmax passes it over.
        """
        atoms = self._architecture.heads.atoms
        values = Tensor(self._action_values, (atoms, self._layout.logits) if atoms > 1 else None)
        if not (self._architecture.interface.masks and self._architecture.heads.q_values):
            return values
        return values.where(self.legal.unsqueeze(1) if atoms > 1 else self.legal, IMPOSSIBLE)

    def critics(self, action: Tensor | None = None, target: bool = False) -> list[Tensor]:
        """Return what each of the `ActionCritics` makes of the action taken, or of another continuous part.

        With discrete parts each is `[batch, n]`, for `chosen` or `expected`. `target` asks the target network.
        """
        if not self._architecture.heads.critics:
            raise ConfigError(
                "This network has no critics of actions. Declare Heads(critic=ActionCritics(), ...)."
            )
        return self._each_critic(self._action_values, action, target)

    def critic_errors(self, target: Tensor) -> list[Tensor]:
        """Return each critic's loss at the action taken: its squared error, or a categorical one's cross-entropy."""
        if not self._architecture.categorical:
            return [(self.chosen(values) - target).square() for values in self.critics()]
        outputs, count = self._graph.outputs, self._architecture.heads.critics
        return [histograms.error(outputs[f"{HISTOGRAM}{n}"], target.detach()) for n in range(count)]

    def cost_critics(self, action: Tensor | None = None, target: bool = False) -> list[Tensor]:
        """Return the same as `critics` does, for the critic of each limit's cost."""
        return self._each_critic(self._graph.outputs[HEAD + COST_VALUES], action, target)

    @cached_property
    def cost_weights(self) -> list[Tensor]:
        """For replayed steps, what the value of each limit's cost weighs against that of the reward."""
        weights = load("cost_weights", self.spaces.limits)
        return [Tensor(columns(weights, k, 1), ()) for k in range(self.spaces.limits)]

    @cached_property
    def costed(self) -> Tensor:
        """For replayed steps, 0 where the costs are unknown, as they are in a log."""
        return self[STORED_COSTS][:, -1]

    def _each_critic(self, values: Value, action: Tensor | None, target: bool) -> list[Tensor]:
        values = self._of_target(values) if target else values
        each = critics.each_critic(self._architecture, values, None if action is None else action.value)
        return [Tensor(value, None if self._layout.logits else ()) for value in each]

    def chosen(self, values: Tensor) -> Tensor:
        """Return, of values for the discrete actions, those of the action that was taken."""
        values = self._unmasked(values)
        if values.ndim == 3:
            sizes = self._layout.sizes
            options = self.actions[:, : len(sizes)] + (sizes.cumsum() - sizes)
            return values.gather(2, options.unsqueeze(1)).mean(2)
        return (
            Tensor(self._valuation.q_value(self.actions.value, values.value), ())
            if self._valuation
            else values
        )

    def greedy(self, values: Tensor) -> Tensor:
        """Return, of values for the discrete actions, those of the legal one that the present weights like best."""
        values = self._unmasked(values)
        if values.ndim == 3:
            return (values * Tensor(self._valuation.greedy).unsqueeze(1)).sum(2) / len(self._layout.sizes)
        return Tensor(self._valuation.greedy_value(values.value), ()) if self._valuation else values

    def expected(self, values: Tensor) -> Tensor:
        """Return the mean, under the policy, of values for the discrete actions."""
        return Tensor(self._valuation.expected_value(values.value), ()) if self._valuation else values

    def target(self, tensor: Tensor) -> Tensor:
        """Return the same tensor as the target network computes it."""
        return tensor.map(self._of_target)

    def anchor(self, tensor: Tensor) -> Tensor:
        """Return the same tensor as the anchor network computes it."""
        return tensor.map(lambda value: self._of_target(value, ANCHOR))

    def kl_from_anchor(self, temperature: float = 1.0) -> Tensor:
        """Return the policy's KL from that of the anchor network. Action values over `temperature` count as logits."""
        outputs = (1 / temperature) * self._graph.outputs["outputs"]
        now, anchor = (
            ActionDistribution(self._architecture, x) for x in (outputs, self._of_target(outputs, ANCHOR))
        )
        return now.kl_from(anchor)

    def bootstrap(self, values: Tensor, cost: int | None = None) -> Tensor:
        """Return the discounted rewards of up to `n_step` steps, plus `values` at the observation that they led to.

        An episode's end cuts it short. It has the shape of `values`, and passes no gradient. Within `values`,
        `actions` is what was done there, or zero if the episode went no further. With the number of a limit as `cost`,
        its costs stand for the rewards.
        """
        rewards = load("rewards") if cost is None else columns(load("costs", self.spaces.limits), cost, 1)
        return values.map(lambda value: self._bootstrapped(value, rewards))

    def _unmasked(self, values: Tensor) -> Tensor:
        """Undo the masking of `action_values`, which a pick among the legal actions does not need."""
        masked, value = self.action_values.value, values.value
        is_masked = value.operation is masked.operation is where and value.inputs[::2] == masked.inputs[::2]
        return values.map(lambda _: value.inputs[1]) if is_masked else values

    @property
    def _action_values(self) -> Value:
        return self._graph.outputs.get("action_values", self._graph.outputs["outputs"])

    @cached_property
    def _valuation(self) -> Any:
        if self._architecture.interface.dependent_parts:
            return ValuesInTurn(self._architecture.interface, self._graph.outputs["outputs"])
        choices = policy_of(self._architecture, self._graph.outputs["outputs"]).discrete
        return choices and joint_actions.valuation(self._architecture, choices)

    @property
    def _implied_terms(self) -> tuple[Value, ...]:
        """What every loss includes. Of parts that are valued in turn, it teaches only the last by itself."""
        in_turn = self._architecture.q_values and self._architecture.interface.dependent_parts
        return (self._valuation.inconsistency(),) if in_turn else ()

    def _of_target(self, value: Value, copy: str = TARGET) -> Value:
        layout = self._graph.layout
        target = argument(copy, layout.size)

        def replacement(old: Value, inputs: tuple[Value, ...]) -> Value | None:
            if old.operation is parameter:
                return columns(target, layout.offsets[old.settings[0]], old.width)
            return call_target_module(target, *inputs, old.width) if old.operation is call_module else None

        return substitute(value, replacement)

    def _bootstrapped(self, value: Value, rewards: Value) -> Value:
        if not self._graph.outputs["states"].width:
            return detach(rewards + load("discounts") * substitute(value, _of_successor))
        # A sequence holds the successors itself. Of the discounts, at most one is not zero.
        total, later, discounts = rewards, detach(value), load("discounts", self._n_step)
        for k in range(self._n_step):
            earlier, later = later, recall(NOTHING, 0, value.width, -1)
            recall.feed(later, earlier)
            total = total + columns(discounts, k, 1) * later
        return detach(total)


def one_column(tensor: Any, subject: str) -> Value:
    if (value := as_tensor(tensor).value).width != 1:
        raise ConfigError(f"{subject} must have one number for each step, or one in all, and is a {tensor}.")
    return value


def _squeezed(value: Value) -> Tensor:
    return Tensor(value, () if value.width == 1 else None)


def _recorded(name: str, width: int = 1) -> Tensor:
    """Return a table of the batch. What it holds for a step that is not valid, such as a NaN, has no effect."""
    return _squeezed(where(load("valid", of_bytes=True), load(name, width), 0))


def _of_successor(value: Value, _: tuple[Value, ...]) -> Value | None:
    if value.operation is argument and value.settings[0] in OF_A_SUCCESSOR:
        return argument(f"next_{value.settings[0]}", *value.settings[1:])
    return None
