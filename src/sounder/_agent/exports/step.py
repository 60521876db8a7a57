"""Deterministic `Agent.act` as one graph, from raw observations to actions and the next state."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._agent.exports.legend import legend
from sounder._agent.exports.lists import ListPorts, list_ports, present, readers
from sounder._agent.exports.plain import filled, number_of, plain
from sounder._agent.exports.ports import Port, input_port, is_far, leaf_port, port_name
from sounder._agent.lowering import lowered_network
from sounder._agent.policy import Policy
from sounder._compiler.graph import Graph, shared_argument
from sounder._compiler.operations.elementwise import clamp, equal, for_each_step, tanh, where
from sounder._compiler.operations.lists import indices
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.reductions import add_up, largest, spread
from sounder._compiler.operations.rows import recall
from sounder._compiler.operations.sources import argument, constant
from sounder._compiler.order import reachable
from sounder._compiler.sizes import size_of
from sounder._compiler.tensor import Tensor
from sounder._compiler.values import Value
from sounder._kernels.sampling import INSIDE
from sounder._models import dependence
from sounder._models.assembly import PICK
from sounder._specs import feedback, structure
from sounder._specs.actions import ActionLayout
from sounder._specs.encodings import Conversion, OneHot, scaled
from sounder._specs.interface import MASK_KEY
from sounder._specs.leaf import Leaf
from sounder.errors import ConfigError

_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class ActStep:
    """The ports of one step. One that the agent has no use for is None.

    `observations` are the leaves of fixed size. `mask_parts` are those of them that are the mask, if they can serve as
    they are; otherwise there are `mask_inputs`: one for the whole action or, with a `Pick`, one for each discrete leaf.
    `state_columns` says which columns of the agent's state are in this one.
    """

    observations: list[Port]
    lists: list[ListPorts]
    actions: list[Port]
    mask_inputs: tuple[Port, ...] = ()
    reward: Port | None = None
    state: Port | None = None
    next_state: Port | None = None
    mask_parts: tuple[Port, ...] = ()
    state_columns: tuple[int, ...] = ()
    legend: tuple[str, ...] = ()
    """What a table called the numbers of the ports."""

    @property
    def inputs(self) -> list[Port]:
        lists = (port for each in self.lists for port in (each.count, *each.arrays))
        return [*self.observations, *lists, *self.mask_inputs, *filter(None, (self.state, self.reward))]

    @property
    def masks(self) -> tuple[Port, ...]:
        """The inputs that together say which options are legal."""
        return self.mask_inputs or self.mask_parts

    @property
    def outputs(self) -> list[Port]:
        return [*self.actions, *filter(None, [self.next_state])]


def traced(policy: Policy) -> Policy:
    """The policy on a graph with the user's module traced into it, if that can be done, whatever it trained on."""
    network = policy.network
    if network.architecture.own and (not network.lowered or network.lowered.failure()):
        network = lowered_network(network.architecture)
    if network.lowered:
        network = dataclasses.replace(network, graph=network.lowered.graph)
    weights = network.graph.layout.flatten(policy.network.graph.layout.views(policy.weights))
    return dataclasses.replace(policy, network=network, weights=weights)


def step_of(policy: Policy, whole_state: bool) -> ActStep:
    """Return the step of a `traced` policy. Only the `whole_state` has the memory that just a critic reads."""
    architecture, graph = policy.architecture, policy.network.graph
    interface, layout = architecture.interface, architecture.interface.actions
    seen = {leaf: leaf_port("observation", leaf, str(n)) for n, leaf in enumerate(architecture.visible)}
    lists = list_ports(policy)
    mask_parts, mask_inputs = _mask_parts(policy, seen), _leaf_masks(layout, lists) if layout.picks else []
    if interface.masks and not (mask_parts or mask_inputs):
        mask_inputs = [input_port("mask", bool, (layout.logits,))]
    legal = join(*(_flags(mask) for mask in mask_inputs or mask_parts if mask.elements))

    spans = [(0, policy.network.state)] if whole_state else _spans_that_act(graph)
    kept = [column for offset, width in spans for column in range(offset, offset + width)]
    size = 1 + len(kept) + architecture.feedback
    state = input_port("state", _FLOAT, (size,)) if size > 1 else None
    reward = input_port("reward", _FLOAT, ()) if architecture.feedback else None
    row = state.value if state else filled(1)
    starts, earlier = equal(columns(row, 0, 1), 0), columns(row, 1 + len(kept), architecture.feedback)
    if reward:
        earned = clamp(reward.value, -1, 1) if policy.atari.get("clip_rewards") else reward.value
        count = columns(earlier, earlier.width + feedback.STEP_COUNT, 1)
        earlier = join(columns(earlier, 0, architecture.head), where(starts, 0, earned), count)

    def table(in_pixels: bool) -> Value:
        """Return a row, with zeros in the room for lists, which `readers` take from their own inputs."""
        leaves = (leaf for leaf in interface.observations.leaves if leaf.in_pixels == in_pixels)
        parts = {
            leaf.start: _stored(leaf, seen.get(leaf)) for leaf in leaves if leaf.columns.stop > leaf.start
        }
        for each in () if in_pixels else interface.observations.lists:
            parts[each.count] = filled(each.columns.stop - each.count)
        return join(*(parts[start] for start in sorted(parts)))

    tables = {
        argument("features", architecture.features): join(table(False), earlier),
        argument("pixels", interface.observations.pixels, True): table(True),
        argument("starts", 1, True): starts,
        argument("states", policy.network.state): _memory(row, spans, policy.network.state),
    }
    if not layout.picks:
        tables[argument("masks", legal.width, True)] = legal
    best = _best(policy, legal)
    actions = [
        _action(layout, path, leaf, span, best)
        for (path, _), (leaf, span) in zip(structure.leaves(layout.space), layout.leaves, strict=True)
    ]
    after = [filled(1, 1), *(columns(graph.outputs["states"], *span) for span in spans)]
    if reward:
        after += [*(part.value for part in feedback.of_actions(layout, best)), filled(1), count + 1]
    outputs = [*actions, Port("next_state", _FLOAT, (size,), join(*after))] if state else actions

    sizes = dict.fromkeys(range(len(interface.observations.lists)), 1) | {n: x.size for n, x in lists.items()}
    values = plain([port.value for port in outputs], _constants(policy) | tables, readers(lists), sizes)
    outputs = [dataclasses.replace(port, value=x) for port, x in zip(outputs, values, strict=True)]
    told = range(1 + policy.network.state, 1 + policy.network.state + architecture.feedback)
    return ActStep(
        list(seen.values()),
        list(lists.values()),
        outputs[: len(actions)],
        tuple(mask_inputs),
        reward,
        state,
        outputs[-1] if state else None,
        mask_parts,
        (0, *(1 + column for column in kept), *told),
        legend(interface),
    )


def _constants(policy: Policy) -> dict[Value, Value]:
    """The weights, the scaling, and shared values as they are now."""
    graph, scaling, lowered = policy.network.graph, policy.scaling, policy.network.lowered
    rows = scaling.block.arrays | {"limit": scaling.limit}
    arrays = {argument(name, len(row)): row for name, row in rows.items()}
    for name, offset in graph.layout.offsets.items():
        arrays[graph.parameter(name)] = policy.weights[offset:][: graph.layout.count(name)]
    for name, value in (lowered.shared if lowered else {}).items():
        array = value.get()
        arrays[shared_argument(name, array.size)] = array
    return {source: constant(array) for source, array in arrays.items()}


def _leaf_masks(layout: ActionLayout, lists: Mapping[int, ListPorts]) -> list[Port]:
    """Return a mask for each discrete leaf of an action that has a `Pick`."""
    masks = []
    for (path, _), (leaf, span) in zip(structure.leaves(layout.space), layout.leaves, strict=True):
        name, key = port_name("mask", path), f"mask {span.start}"
        if isinstance(leaf, spaces.Box):
            continue
        if (number := layout.picks.get(span.start)) is None:
            masks.append(input_port(name, bool, (int(layout.sizes[span].sum()),), key))
        else:
            masks.append(input_port(name, bool, (), key, lists[number].size, count=lists[number].count))
    return masks


def _flags(mask: Port) -> Value:
    """Return 1 for each option that a mask allows, and 0 for the rest and for absent items."""
    flags = 1 - equal(mask.value, 0)
    return where(present(mask.count, mask.size), flags, 0) if mask.count else flags


def _stored(leaf: Leaf, port: Port | None) -> Value:
    """Return the leaf's columns of a row. What the policy does not see is zero."""
    if port is None or not port.value.width:
        return filled(leaf.columns.stop - leaf.columns.start)
    if leaf.one_hot:
        sizes, first = leaf.options
        return OneHot(sizes, 0 if port.conversion else first)(Tensor(port.value)).value
    return Tensor(port.value)[:, leaf.in_stored_order(np.arange(port.value.width))].value


def _mask_parts(policy: Policy, seen: dict[Leaf, Port]) -> tuple[Port, ...]:
    interface = policy.architecture.interface
    parts = tuple(port for leaf, port in seen.items() if leaf.path[:1] == (MASK_KEY,))
    is_flat = (
        sum(part.value.width for part in parts) == interface.actions.logits and not interface.actions.picks
    )
    return parts if interface.masks == "observation" and is_flat else ()


def _spans_that_act(graph: Graph) -> list[tuple[int, int]]:
    """The offset and width of each part of the memory that an action may depend on."""
    return sorted(y.settings[:2] for y in reachable([graph.outputs["outputs"]]) if y.operation is recall)


def _memory(state: Value, spans: list[tuple[int, int]], width: int) -> Value:
    """The network's whole memory, from a state that has these `spans` of it after its first column."""
    parts, end, column = [], 0, 1
    for offset, size in spans:
        parts += [filled(offset - end), columns(state, column, size)]
        end, column = offset + size, column + size
    return join(*parts, filled(width - end))


def _best(policy: Policy, legal: Value) -> Tensor:
    """Return the best action, as a batch holds one."""
    interface, outputs = policy.architecture.interface, for_each_step(policy.network.graph.outputs["outputs"])
    layout, choices, offset = interface.actions, list[Value](), 0
    if interface.dependent_parts or layout.picks:
        parts = dependence.by_part(interface, outputs)
        for place, number in layout.picks.items():
            scores = policy.network.graph.outputs[f"{PICK}{place}"]
            parts[place] = add_up(
                scores, scores.width // size_of(number)
            )  # An action value may have several atoms.
        edges = [0, *itertools.accumulate(part.width for part in parts)]
        choices, rest = dependence.unrolled(
            layout, parts, lambda k, x: _first_largest(x, columns(legal, edges[k], x.width), x.width)
        )
        means = columns(rest, 0, layout.continuous)
    else:
        for size, run in itertools.groupby(layout.sizes.tolist()):
            logits = columns(outputs, offset, size * len(list(run)))
            allowed = columns(legal, offset, logits.width) if legal.width else None
            choices.append(_first_largest(logits, allowed, size))
            offset += logits.width
        means = columns(outputs, layout.logits, layout.continuous)
    if means.width and policy.architecture.distribution != "gaussian":
        means = clamp(tanh(means), -INSIDE, INSIDE)
    return Tensor(join(*choices, means))


def _first_largest(logits: Value, legal: Value | None, size: int) -> Value:
    """Return the best legal option in each group of `size`. A group that has none gives its first."""
    ranks = indices(size, (logits.width // size, 0), (size, -1))
    if legal:
        logits, ranks = where(legal, logits, float(np.finfo(np.float32).min)), legal * ranks
    rank = largest(where(logits < spread(largest(logits, size), size), 0, ranks), size)
    return where(rank, number_of(size) - rank, 0)


def _action(layout: ActionLayout, path: structure.Path, leaf: Any, span: slice, actions: Tensor) -> Port:
    if span.start == span.stop:
        raise ConfigError(f"{structure.label('action', path)} has no elements, so it cannot be exported.")
    if isinstance(leaf, spaces.Box):
        conversion = layout.conversions.get(span.start)
        is_exact = conversion and layout.exact_bounds is not None
        x = (actions[:, len(layout.sizes) :] if is_exact else layout.env_actions(actions))[:, span]
    else:
        x, conversion, sizes, first = actions[:, span], None, layout.sizes[span], layout.starts[span]
        if is_far(sizes, first):
            conversion = Conversion(scaled, first, (np.ones(len(first)), first, first + sizes - 1))
        elif first.any():
            x = x + first
    return Port(port_name("action", path), leaf.dtype, tuple(map(int, leaf.shape)), x.value, conversion)
