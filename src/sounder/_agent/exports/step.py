"""Deterministic `Agent.act` as one graph, from raw observations to actions and the next state."""

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._agent.exports.legend import legend
from sounder._agent.exports.plain import filled, plain
from sounder._agent.lowering import lowered_network
from sounder._agent.policy import Policy
from sounder._compiler.graph import Graph, shared_argument
from sounder._compiler.operations.elementwise import clamp, equal, for_each_step, tanh, where
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.reductions import largest, spread
from sounder._compiler.operations.rows import load, recall
from sounder._compiler.operations.sources import NOTHING, argument, constant
from sounder._compiler.order import reachable
from sounder._compiler.tensor import Tensor
from sounder._compiler.values import Value
from sounder._kernels.sampling import INSIDE
from sounder._models import dependence
from sounder._specs import feedback, structure
from sounder._specs.actions import ActionLayout
from sounder._specs.encodings import Conversion, OneHot, scaled, shifted
from sounder._specs.interface import MASK_KEY
from sounder._specs.leaf import Leaf
from sounder.errors import ConfigError

_FLOAT = np.dtype(np.float32)
_WHOLE_IN_FLOAT32 = 2**24


@dataclass(frozen=True, eq=False)
class Port:
    """An array that goes in or comes out, and the `value` that is its elements as a row of float32.

    An input `is_checked` as `Agent.act` checks it. A discrete one has `options`: the first and the last that each
    element may be.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    value: Value
    conversion: Conversion | None = None
    options: tuple[np.ndarray, np.ndarray] | None = None
    is_pixels: bool = False
    is_checked: bool = False


@dataclass(frozen=True, eq=False)
class ActStep:
    """The ports of one step. One that the agent has no use for is None.

    `mask_parts` are the `observations` that are the mask, if they can serve as they are. `state_columns` says which
    columns of the agent's state are in this one.
    """

    observations: list[Port]
    actions: list[Port]
    mask: Port | None = None
    reward: Port | None = None
    state: Port | None = None
    next_state: Port | None = None
    mask_parts: tuple[Port, ...] = ()
    state_columns: tuple[int, ...] = ()
    legend: tuple[str, ...] = ()
    """What a table called the numbers of the ports."""

    @property
    def inputs(self) -> list[Port]:
        return [*self.observations, *filter(None, (self.mask, self.state, self.reward))]

    @property
    def masks(self) -> tuple[Port, ...]:
        """The inputs that together say which options are legal."""
        return (self.mask,) if self.mask else self.mask_parts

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
    seen = {leaf: _observation(n, leaf) for n, leaf in enumerate(architecture.visible)}
    mask, mask_parts, legal = None, _mask_parts(policy, seen), NOTHING
    if interface.masks:
        mask = None if mask_parts else _input("mask", np.dtype(bool), (layout.logits,))
        legal = 1 - equal(mask.value if mask else join(*(part.value for part in mask_parts)), 0)

    spans = [(0, policy.network.state)] if whole_state else _spans_that_act(graph)
    kept = [column for offset, width in spans for column in range(offset, offset + width)]
    size = 1 + len(kept) + architecture.feedback
    state = _input("state", _FLOAT, (size,)) if size > 1 else None
    reward = _input("reward", _FLOAT, ()) if architecture.feedback else None
    row = state.value if state else filled(1)
    starts, earlier = equal(columns(row, 0, 1), 0), columns(row, 1 + len(kept), architecture.feedback)
    if reward:
        earned = clamp(reward.value, -1, 1) if policy.atari.get("clip_rewards") else reward.value
        count = columns(earlier, earlier.width + feedback.STEP_COUNT, 1)
        earlier = join(columns(earlier, 0, architecture.head), where(starts, 0, earned), count)

    def table(in_pixels: bool) -> Value:
        leaves = (leaf for leaf in interface.observations.leaves if leaf.in_pixels == in_pixels)
        return join(*(_stored(leaf, seen.get(leaf)) for leaf in leaves))

    tables = {
        argument("features", architecture.features): join(table(False), earlier),
        argument("pixels", interface.observations.pixels, True): table(True),
        argument("masks", legal.width, True): legal,
        argument("starts", 1, True): starts,
        argument("states", policy.network.state): _memory(row, spans, policy.network.state),
    }
    best = _best(policy, graph.outputs["outputs"], legal)
    actions = [
        _action(layout, path, leaf, span, best)
        for (path, _), (leaf, span) in zip(structure.leaves(layout.space), layout.leaves, strict=True)
    ]
    after = [filled(1, 1), *(columns(graph.outputs["states"], *span) for span in spans)]
    if reward:
        after += [*(part.value for part in feedback.of_actions(layout, best)), filled(1), count + 1]
    outputs = [*actions, Port("next_state", _FLOAT, (size,), join(*after))] if state else actions

    inputs = [port.value for port in (*seen.values(), mask, state, reward) if port]
    sources = _constants(policy) | tables | {x.inputs[0]: x for x in inputs if x.width}
    values = plain([port.value for port in outputs], sources)
    outputs = [dataclasses.replace(port, value=x) for port, x in zip(outputs, values, strict=True)]
    told = range(1 + policy.network.state, 1 + policy.network.state + architecture.feedback)
    return ActStep(
        list(seen.values()),
        outputs[: len(actions)],
        mask,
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


def _name(root: str, path: structure.Path) -> str:
    return ".".join([root, *map(str, path)])


def _input(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> Port:
    value = load(f"input {name}", math.prod(shape))
    return Port(name, dtype, tuple(map(int, shape)), value, is_checked=value.width > 0)


def _is_far(sizes: np.ndarray, first: np.ndarray) -> bool:
    """Whether float32 cannot tell these options apart."""
    return bool((np.abs(first) + sizes > _WHOLE_IN_FLOAT32).any())


def _observation(place: int, leaf: Leaf) -> Port:
    origin = leaf.options[1] if leaf.one_hot and _is_far(*leaf.options) else leaf.offset
    port = _input(str(place), leaf.space.dtype, leaf.space.shape)
    conversion = None if origin is None else Conversion(shifted, origin)
    options = (leaf.options[1], leaf.options[1] + leaf.options[0] - 1) if leaf.one_hot else None
    return dataclasses.replace(
        port,
        name=_name("observation", leaf.path),
        conversion=conversion,
        options=options,
        is_pixels=leaf.in_pixels,
    )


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
    is_flat = sum(part.value.width for part in parts) == interface.actions.logits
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


def _best(policy: Policy, outputs: Value, legal: Value) -> Tensor:
    """Return the best action, as a batch holds one."""
    layout, choices, offset = policy.architecture.interface.actions, list[Value](), 0
    outputs = for_each_step(outputs)
    if (interface := policy.architecture.interface).dependent_parts:
        masks = dependence.by_part(interface, legal)
        outputs, choices = dependence.unrolled(
            interface, outputs, lambda k, x: _first_largest(x, masks[k], x.width)
        )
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
    ranks = constant(np.tile(np.arange(size, 0, -1), logits.width // size))
    if legal:
        logits, ranks = where(legal, logits, float(np.finfo(np.float32).min)), legal * ranks
    rank = largest(where(logits < spread(largest(logits, size), size), 0, ranks), size)
    return where(rank, size - rank, 0)


def _action(layout: ActionLayout, path: structure.Path, leaf: Any, span: slice, actions: Tensor) -> Port:
    if span.start == span.stop:
        raise ConfigError(f"{structure.label('action', path)} has no elements, so it cannot be exported.")
    if isinstance(leaf, spaces.Box):
        conversion = layout.conversions.get(span.start)
        is_exact = conversion and layout.exact_bounds is not None
        x = (actions[:, len(layout.sizes) :] if is_exact else layout.env_actions(actions))[:, span]
    else:
        x, conversion, sizes, first = actions[:, span], None, layout.sizes[span], layout.starts[span]
        if _is_far(sizes, first):
            conversion = Conversion(scaled, first, (np.ones(len(first)), first, first + sizes - 1))
        elif first.any():
            x = x + first
    return Port(_name("action", path), leaf.dtype, tuple(map(int, leaf.shape)), x.value, conversion)
