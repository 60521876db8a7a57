"""Assembling a network's graph from its architecture: the policy, the critic, and the further heads.

The graph has these outputs.

| name | holds |
| --- | --- |
| outputs | the logits, means and log deviations that an action is chosen by |
| values | the value of the observation |
| states | the next memory |
| encoded | what an encoder gave |
| action_values | where the outputs are not these: of each critic, combination of options, or atom |
| histograms/N | that of categorical critic N |
| picks/K | the scores of discrete part K, a `Pick`, before they are padded to the list's capacity |
| heads/NAME | a further head or parameter |
| own/NAME | if there are lists, what the user's module gave, around which `resizing.py` assembles the rest again |

Its groups are "all", "policy", "critic", which is all the rest, and one for each further head or parameter.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from sounder._compiler.graph import Graph, parameters_of
from sounder._compiler.layout import Layout
from sounder._compiler.operations.elementwise import clamp, maximum, tanh, where
from sounder._compiler.operations.lists import padded
from sounder._compiler.operations.movement import columns, join, transpose
from sounder._compiler.operations.reductions import add_up, spread
from sounder._compiler.operations.sources import NOTHING, constant
from sounder._compiler.sizes import size_of
from sounder._compiler.values import Value
from sounder._models import critics, histograms, item_layers, joint_actions
from sounder._models.architecture import ITEMS, Architecture
from sounder._models.built_in import Builder, has_own_critic, state_size
from sounder._models.chain_rule import ValuesInTurn
from sounder._models.conversions import converted
from sounder._models.dependence import Dependence
from sounder._models.distributions import Categoricals
from sounder._models.heads import ActionValues, Deterministic, Head, Parameter, Squashed, StateCritic
from sounder._models.initialisers import Constant, Initialiser
from sounder._models.inputs import Inputs, masks
from sounder._models.model import Model
from sounder._workers.machine import require_memory

if TYPE_CHECKING:
    from sounder._models.modules.own import OwnModule

HEAD = "heads/"
"""The prefix of a further head among a graph's outputs."""
HISTOGRAM = "histograms/"
"""The prefix of a categorical critic's histogram."""
PICK = "picks/"
"""The prefix of a `Pick`'s scores."""
OWN = "own/"
"""The prefix of the results of the user's module."""
AddOwn = Callable[[Inputs, Layout], dict[str, Value]]
"""It adds the user's module to a graph, and returns its results by the names that `OwnModule` gives them."""
_COPIES_OF_WEIGHTS = 8  # Weights, gradient, moments, and their copies for workers and checkpoints.
_QUIET = 0.01
"""The gain of a policy's last layer, which makes the first policy nearly uniform."""
_LOG_STD_RANGE = -10, 2


def assemble(
    architecture: Architecture, own: "OwnModule | None", add_own: AddOwn | None
) -> tuple[Graph, dict[str, Initialiser]]:
    """Return the graph, and how its built-in parameters start. `add_own` adds the user's module."""
    assembly = _Assembly(architecture, own.state_size if own else 0, bool(own and own.gives_log_std))
    outputs, builder = assembly.add_all(add_own), assembly.builder
    return Graph(outputs, builder.layout, assembly.groups(own)), builder.initialisers


def assemble_around(
    architecture: Architecture, state_size: int, gives_log_std: bool, add_own: AddOwn
) -> dict[str, Value]:
    """Return the outputs of the graph, where only so much is known of the user's module."""
    return _Assembly(architecture, state_size, gives_log_std).add_all(add_own)


class _Assembly:
    def __init__(self, architecture: Architecture, own_state: int, gives_log_std: bool) -> None:
        self._architecture, self._gives_log_std, self._heads = architecture, gives_log_std, architecture.heads
        self._actions, model = architecture.interface.actions, architecture.model
        state = state_size(model) if model else own_state
        self._critic_model = critics.model_of(architecture, bool(state))
        if self._heads.critics or (self._heads.critic and has_own_critic(architecture)):
            state += state_size(self._critic_model)
        _require_room(state * ((model and model.memory_size) or 0))
        self.builder = Builder(model or Model(), Inputs(architecture.interface, architecture.features, state))
        self.results: dict[str, Value] = {}
        self._inputs: list[Value] = []
        """What the policy's trunk reads."""
        self._features: dict[str, list[Value]] = {}
        """The last features of the policy and of the critic, where built in, and the inputs of action critics."""
        self._items: dict[int, item_layers.ItemFeatures] = {}
        """What the encoder made of the items of each list, by its number."""
        self._own_groups: dict[str, tuple[str, ...]] = {}

    def add_all(self, add_own: AddOwn | None) -> dict[str, Value]:
        self.add_policy(add_own)
        self.add_critic()
        for head in self._heads.extra:
            if isinstance(head, Head):
                self.add_head(head)
        _require_room(self.builder.layout.size)
        return self.results | {"states": self.builder.inputs.next_states()}

    def add_policy(self, add_own: AddOwn | None) -> None:
        architecture, builder, policy = self._architecture, self.builder, self._heads.policy
        continuous, log_std = self._actions.continuous, NOTHING
        if continuous and (isinstance(policy, Deterministic) or not self._gives_log_std):
            # It comes first, so that the critic's parameters are the last.
            log_std = builder.parameter("log_std", (continuous,), Constant((builder.model.log_std,)))
        own = add_own(builder.inputs, builder.layout) if add_own else {}
        if architecture.interface.observations.lists:
            self.results |= {OWN + name: value for name, value in own.items()}
        if architecture.model:
            features = self._features["policy"] = self._policy_trunk(own)
            outputs = self._policy_head(features)
        else:
            features, outputs, self.results["values"] = [], self._own_outputs(own["outputs"]), own["values"]
        if isinstance(policy, ActionValues):
            outputs = self._action_values(policy, outputs, features)
        if architecture.interface.dependent_parts:
            outputs = self._dependent(outputs, features)
        outputs = converted(
            architecture,
            outputs,
            lambda name, means: builder.linear(name, features or [means], means.width, 0),
        )
        if isinstance(policy, Deterministic):
            outputs = join(tanh(columns(outputs, 0, continuous)), log_std)
        elif isinstance(policy, Squashed) and continuous:
            if features:
                log_std = builder.linear("deviation", features, continuous, _QUIET, start=log_std)
            log_std = columns(join(outputs, log_std), architecture.head, continuous)
            outputs = join(columns(outputs, 0, architecture.head), clamp(log_std, *_LOG_STD_RANGE))
        else:
            outputs = join(outputs, log_std)
        self.results["outputs"] = outputs
        for each in self._heads.extra:
            if isinstance(each, Parameter):
                self.results[HEAD + each.name] = builder.parameter(each.name, (each.width,))
                self._own_groups[each.name] = (each.name,)

    def _of_present(self, number: int, of_items: Value) -> item_layers.ItemFeatures:
        """Return what the user's module gave for each place of a list, with zeros for whatever it made of padding."""
        items = self.builder.inputs.items(self._architecture.interface.observations.lists[number])
        present = spread(items.present, of_items.width // items.size)
        return item_layers.ItemFeatures(where(present, of_items, 0), items.count)

    def _own_outputs(self, given: Value) -> Value:
        """Return the action parameters of the user's network, with each `Pick`'s padded to its list's capacity."""
        widths = [self._heads.atoms * size for size in self._actions.sizes_given(size_of)]
        parts, taken = [], 0
        for place, number in self._actions.picks.items():
            before = sum(widths[:place])
            scores = self._of_present(number, columns(given, before, widths[place]))
            self.results[f"{PICK}{place}"] = scores.values
            parts += [columns(given, taken, before - taken), padded(scores.values, scores.count)]
            taken = before + widths[place]
        return join(*parts, columns(given, taken, given.width - taken))

    def _policy_trunk(self, own: dict[str, Value]) -> list[Value]:
        architecture, builder = self._architecture, self.builder
        lists, told = architecture.visible_lists, builder.inputs.read(architecture.told)
        if own:
            encoded, self._inputs = [own["features"]], [own["features"], told]
            self._items = {n: self._of_present(n, own[f"{ITEMS}{n}"]) for n in self._actions.picks.values()}
        elif builder.model.encoder is None and not (lists or architecture.hides_some):
            encoded, self._inputs = [], [builder.inputs.read(slice(0, architecture.features))]
        else:
            encoded, self._items = item_layers.encode(builder, "encoder", architecture.visible, lists, [told])
            self._inputs = [*encoded, told]
        self.results["encoded"] = join(*encoded)
        return builder.trunk("actor", self._inputs, builder.model.hidden or ())

    def _policy_head(self, features: list[Value]) -> Value:
        """Return each option's atoms in turn, and then the means. The options of a `Pick` are scored one by one."""
        actions, atoms, builder = self._actions, self._heads.atoms, self.builder
        widths = [
            0 if place in actions.picks else atoms * size for place, size in enumerate(actions.sizes.tolist())
        ]
        width = sum(widths) + atoms * actions.continuous
        fixed = builder.linear("policy", features, width, _QUIET) if width else NOTHING
        parts, taken = [], 0
        for place, number in actions.picks.items():
            items, before = self._items[number], sum(widths[:place])
            if place:  # It is scored once the earlier parts are known.
                scores = constant([0] * int(actions.sizes[place]))
            else:
                own = item_layers.scores(builder, "actor.pick0", items, features, atoms, _QUIET)
                self.results[f"{PICK}0"], scores = own, padded(own, items.count)
            parts += [columns(fixed, taken, before - taken), scores]
            taken = before
        return join(*parts, columns(fixed, taken, width - taken))

    def _dependent(self, outputs: Value, features: list[Value]) -> Value:
        dependence = Dependence(self.builder, self._architecture, features, self._items)
        outputs = dependence.add(outputs)
        for place, scores in dependence.scores.items():
            own = self.results.get(name := f"{PICK}{place}")
            self.results[name] = own + scores if own else scores
        return outputs

    def _action_values(self, head: ActionValues, outputs: Value, features: list[Value]) -> Value:
        """Return a value for each option. `outputs` has each option's atoms in turn."""
        architecture, options = self._architecture, self._actions.logits
        legal, values = masks(architecture.interface), transpose(outputs, options, head.atoms)
        if head.dueling and features:
            if not legal.width:
                values = values - _for_each_option(add_up(values, options) / options, options)
            elif head.legal_mean and not architecture.interface.dependent_parts:
                legal = join(*[legal] * head.atoms)
                mean = add_up(where(legal, values, 0), options) / maximum(add_up(legal, options), 1)
                values = values - _for_each_option(mean, options)
            values = values + _for_each_option(self.builder.linear("value", features, head.atoms), options)
        if head.atoms > 1:
            self.results["action_values"] = values
            return add_up(transpose(values, head.atoms, options), head.atoms) / head.atoms
        if architecture.combinations:
            together = self.builder.linear("actor.joint", features, architecture.combinations, gain=0)
            self.results["action_values"] = joint_actions.combine(self._actions, values, together)
            return joint_actions.best_completions(self._actions, self.results["action_values"], legal)
        return values

    def add_critic(self) -> None:
        architecture, results = self._architecture, self.results
        builder = self.builder.with_model(self._critic_model)
        if self._heads.q_values and architecture.interface.dependent_parts:
            results["values"] = ValuesInTurn(architecture.interface, results["outputs"]).best_value()
        elif self._heads.q_values:
            choices = Categoricals(self._actions, results["outputs"], masks(architecture.interface))
            results["values"] = choices.best_value()
        elif self._heads.critics:
            parts = critics.action_critic_inputs(architecture, builder, results.get("encoded", NOTHING))
            self._features["action"] = parts
            values = results["action_values"] = self._action_critics(builder, parts)
            results["values"] = critics.value_of_best_action(architecture, results["outputs"], values)
        elif has_own_critic(architecture):
            self._features["critic"] = critics.add_state_critic(architecture, builder, self._inputs)
        elif architecture.model:
            self._features["critic"] = self._features["policy"]
        if self._heads.critic == StateCritic() and "critic" in self._features:
            results["values"] = builder.linear("value", self._features["critic"], 1)

    def _action_critics(self, builder: Builder, parts: list[Value]) -> Value:
        name, count = "critic.q", self._heads.critics
        if not self._architecture.categorical:
            return critics.add_action_critics(self._architecture, builder, parts, name, count)
        each = critics.add_histograms(builder, parts, name, count)
        self.results |= {f"{HISTOGRAM}{n}": histogram for n, histogram in enumerate(each)}
        return join(*map(histograms.mean, each))

    def add_head(self, head: Head) -> None:
        builder, name = self.builder.with_model(self._critic_model, memory=None), f"heads.{head.name}"
        first = len(builder.layout.shapes)
        if (features := self._features.get(head.on)) is None:
            if head.on == "critic" and (parts := self._features.get("action", [])):
                parts = parts[:-1] if self._actions.continuous else parts
            else:
                encoded = self.results.get("encoded", NOTHING)
                parts = critics.seen_by_critic(self._architecture, builder, encoded, name)
            features = builder.trunk(name, parts, builder.model.hidden or ())
        self.results[HEAD + head.name] = (
            critics.add_action_critics(self._architecture, builder, features, name, head.width)
            if head.on == "action"
            else builder.linear(f"{name}.output", features, head.width)
        )
        self._own_groups[head.name] = tuple(builder.layout.shapes)[first:]

    def groups(self, own: "OwnModule | None") -> dict[str, tuple[str, ...]]:
        heads, frozen = self._heads, set(own.frozen) if own else set()
        if isinstance(heads.policy, Deterministic):
            frozen.add("log_std")
        in_policy = parameters_of(self.results["outputs"]) | (own.policy_parameters if own else set())
        if heads.critics and "encoded" in self.results:
            # A policy's gradient teaches an encoder little, and unsettles the critics that share it.
            in_policy -= parameters_of(self.results["encoded"]) | set(own.parameters if own else ())
        in_policy |= {x.name for x in heads.extra if isinstance(x, Parameter) and x.group == "policy"}
        learning = [name for name in self.builder.layout.shapes if name not in frozen]
        return {
            "all": tuple(learning),
            "policy": tuple(name for name in learning if name in in_policy),
            "critic": tuple(name for name in learning if name not in in_policy),
        } | self._own_groups


def _for_each_option(by_atom: Value, options: int) -> Value:
    return by_atom if by_atom.width == 1 else spread(by_atom, options)


def _require_room(weights: int) -> None:
    require_memory(4 * _COPIES_OF_WEIGHTS * weights, "Training this model", "Make it smaller.")
