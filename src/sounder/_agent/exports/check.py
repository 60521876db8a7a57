"""Holding an export to the agent it was made from, on extreme inputs too unless the user's code sees them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from sounder._agent.exports.lists import ListPorts
from sounder._agent.exports.ports import Port
from sounder._agent.exports.runtimes import Runtime
from sounder._agent.exports.step import ActStep
from sounder._agent.policy import Policy
from sounder._data.batch import Batch
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.leaf import Leaf
from sounder.errors import SounderError

_ROUNDS = ((1, 1.0, (None, 0, 1)), (16, 1.0, (2, 5, 17)), (16, 1e4, (3, 4, 9)))
"""The size of a batch, the spread of its observations in the agent's own deviations, and each step's longest list.

None is the runtime's capacity or, if it has none, `_LONG`.
"""
_LONG, _EDGES_A_NODE = 40, 3
_TOLERANCE, _TIE = 5e-3, 1e-4


class Exportable(Protocol):
    """What exporting needs of an `Agent`. `_batch` has what it last acted on."""

    _policy: Policy
    _batch: Batch
    _exported: dict[Path, int]

    def initial_state(self, n: int) -> np.ndarray: ...

    def act_batch(
        self, observations: Any, state: np.ndarray, *, mask: Any, reward: Any
    ) -> tuple[Any, np.ndarray]: ...


def _made_up(policy: Policy, leaf: Leaf, count: int, spread: float, rng: np.random.Generator) -> np.ndarray:
    space, scaling = leaf.space, policy.scaling
    if not isinstance(space, spaces.Box):
        sizes, first = leaf.options
        values = first + rng.integers(sizes, size=(count, len(sizes)))
    elif leaf.in_pixels:
        values = 128 + 64 * spread * rng.standard_normal((count, space.low.size))
        values = values.clip(space.low.ravel(), space.high.ravel())
    else:
        noise = spread * rng.standard_normal((count, space.low.size))
        values = scaling.mean[leaf.columns] + noise / scaling.scale[leaf.columns]
        values += 0 if leaf.offset is None else leaf.offset
        if space.low.dtype.kind == "f" and not policy.architecture.own:
            values = values.clip(np.finfo(space.low.dtype).min, np.finfo(space.low.dtype).max)
        else:
            values = values.clip(space.low.ravel(), space.high.ravel())
    return values.astype(space.dtype).reshape(count, *space.shape)


def _observations(policy: Policy, count: int, spread: float, rng: np.random.Generator) -> list[np.ndarray]:
    """A batch for each leaf that the policy sees. The user's module gets real ones, if the agent has kept any."""
    architecture = policy.architecture
    own, leaves = architecture.own, architecture.visible
    if own is None or own.examples is None:
        return [_made_up(policy, leaf, count, 1.0 if own else spread, rng) for leaf in leaves]
    rows = own.examples[rng.integers(len(own.examples), size=count)]
    features, pixels = np.split(rows, [architecture.interface.observations.features], axis=1)
    return [leaf.read(pixels if leaf.in_pixels else features).copy() for leaf in leaves]


def _items(
    policy: Policy, each: ListPorts, count: int, spread: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return so many items, as an array for each leaf. The user's module gets real ones, if the agent has kept any."""
    own, layout = policy.architecture.own, each.layout
    real = [layout.items(row) for row in own.examples] if own and own.examples is not None else []
    if sum(map(len, real)):
        drawn = rng.choice(np.concatenate(real), count)
        return [leaf.read(drawn) for leaf in layout.leaves]
    leaves = (dataclasses.replace(leaf, start=layout.start + leaf.start) for leaf in layout.leaves)
    return [_made_up(policy, leaf, count, 1.0 if own else spread, rng) for leaf in leaves]


def _lengths(step: ActStep, longest: int | None, capacities: Mapping[int, int] | None) -> list[int]:
    """Return the length to which each list is padded."""
    lengths = []
    for each in step.lists:
        length = (_LONG if longest is None else longest) * (_EDGES_A_NODE if each.links else 1)
        capacity = capacities[each.layout.number] if capacities else length
        lengths.append(capacity if longest is None else min(length, capacity))
    return lengths


def _lists(
    policy: Policy, step: ActStep, count: int, lengths: list[int], spread: float, rng: np.random.Generator
) -> dict[Port, np.ndarray]:
    """Return a batch of lists of up to those lengths. The first are full, and padding is like any other item."""
    inputs: dict[Port, np.ndarray] = {}
    for each, length in zip(step.lists, lengths, strict=True):
        counts = inputs[each.count] = np.append(length, rng.integers(length + 1, size=count - 1))
        for port, items in zip(each.leaves, _items(policy, each, count * length, spread, rng), strict=True):
            inputs[port] = items.reshape(count, length, *port.shape).astype(port.dtype)
        if each.links and each.links.nodes:
            nodes = inputs[each.links.nodes]
            counts[nodes == 0] = 0
            inputs[each.links] = rng.integers(np.maximum(nodes, 1)[:, None, None], size=(count, length, 2))
    return inputs


def _leaf_masks(
    step: ActStep, layout: ActionLayout, inputs: Mapping[Port, np.ndarray], rng: np.random.Generator
) -> dict[Port, np.ndarray]:
    """Return the masks of an action that has a `Pick`, for the lists among these inputs."""
    lists, masks = {each.count: each for each in step.lists}, {}
    spans = [span for leaf, span in layout.leaves if not isinstance(leaf, spaces.Box)]
    for port, span in zip(step.mask_inputs, spans, strict=True):
        if port.count:
            counts = inputs[port.count]
            masks[port] = rng.random(inputs[lists[port.count].arrays[0]].shape[:2]) < 0.7
            masks[port][counts > 0, rng.integers(counts[counts > 0])] = True
        else:
            masks[port] = _masks(layout.sizes[span], len(inputs[step.inputs[0]]), rng)
    return masks


def _masks(sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    masks = rng.random((count, sizes.sum())) < 0.5
    one_each = sizes.cumsum() - 1 - rng.integers(sizes, size=(count, len(sizes)))
    np.put_along_axis(masks, one_each, True, axis=1)
    return masks


def _inputs(
    policy: Policy, step: ActStep, count: int, lengths: list[int], spread: float, rng: np.random.Generator
) -> dict[Port, np.ndarray]:
    """All but the state."""
    inputs = dict(zip(step.observations, _observations(policy, count, spread, rng), strict=True))
    inputs |= _lists(policy, step, count, lengths, spread, rng)
    own, layout = policy.architecture.own, policy.architecture.interface.actions
    if layout.picks:
        inputs |= _leaf_masks(step, layout, inputs, rng)
    elif step.mask_inputs or (step.mask_parts and not (own and own.examples is not None)):
        rest = _masks(layout.sizes, count, rng)
        for port in step.masks:
            part, rest = np.split(rest, [port.value.width], axis=1)
            inputs[port] = part.reshape(count, *port.shape).astype(port.dtype)
    return inputs | ({step.reward: rng.standard_normal(count, np.float32)} if step.reward else {})


def _unpadded(port: Port, inputs: Mapping[Port, np.ndarray], n: int) -> np.ndarray:
    """Return the `n`th of a port's batch, without the items beyond its count."""
    return inputs[port][n][: inputs[port.count][n] if port.count else None]


def _as_observed(policy: Policy, step: ActStep, inputs: Mapping[Port, np.ndarray], count: int) -> Any:
    """Return the observations among these inputs as a vector environment batches them."""
    architecture = policy.architecture
    parts: dict[Any, Any] = {
        leaf.path: inputs[port] for leaf, port in zip(architecture.visible, step.observations, strict=True)
    }
    for each in step.lists:
        path, layout = each.layout.path, each.layout
        lists = tuple(
            layout.assembled(inputs[each.count][n], [_unpadded(port, inputs, n) for port in each.leaves])
            if each.leaves
            else None
            for n in range(count)
        )
        if each.links:
            links = (_unpadded(each.links, inputs, n) for n in range(count))
            lists = tuple(map(spaces.GraphInstance, parts[path], lists, links))
        parts[path] = lists
    space = architecture.visible_space
    return structure.assemble(space, (parts[path] for path, _ in structure.leaves(space)))


def _decided(batch: Batch) -> np.ndarray:
    """The rows of the agent's last batch in which rounding cannot decide between two legal options."""
    layout = batch.interface.actions
    logits = batch.outputs[0, :, : layout.logits]
    margin = _TIE * np.abs(logits).max(1, keepdims=True, initial=0)
    logits = np.where(batch.masks[0], logits, -np.inf) if batch.masks.size else logits
    decided = np.ones(batch.envs, bool)
    for part in np.split(logits, layout.sizes.cumsum()[:-1], axis=1) if layout.logits else ():
        decided &= (part >= part.max(1, keepdims=True) - margin).sum(1) == 1
    return decided


def _allowances(layout: ActionLayout) -> list[Any]:
    """How far each part of an action may be off. A Box of integers may round the other way."""
    return [
        (_TOLERANCE * layout.bounds[1, columns] + (leaf.low.dtype.kind != "f")).reshape(leaf.shape)
        if isinstance(leaf, spaces.Box)
        else None
        for leaf, columns in layout.leaves
    ]


def check(agent: Exportable, step: ActStep, runtime: Runtime) -> None:
    """Raise unless the runtime acts as the agent does."""
    policy = agent._policy
    rng, layout = np.random.default_rng(0), policy.architecture.interface.actions
    for count, spread, steps in _ROUNDS:
        state = agent.initial_state(count)
        for longest in steps:
            lengths = _lengths(step, longest, runtime.capacities)
            inputs: dict[Any, np.ndarray] = _inputs(policy, step, count, lengths, spread, rng)
            for port in inputs:
                if runtime.only_floats and port.conversion and not port.options:
                    inputs[port] = inputs[port].astype(np.float32)
            inputs |= {step.state: state[:, step.state_columns]} if step.state else {}
            mask: Any = [
                np.concatenate([_unpadded(port, inputs, n) for port in step.mask_inputs])
                for n in range(count if step.mask_inputs else 0)
            ] or None
            if policy.architecture.interface.next_masks:  # The one mask has every part's.
                mask = mask, [lambda chosen: None] * count
            observations = _as_observed(policy, step, inputs, count)
            actions, state = agent.act_batch(observations, state, mask=mask, reward=inputs.get(step.reward))
            wanted = [structure.at(actions, path) for path, _ in structure.leaves(layout.space)]
            wanted.append(state[:, step.state_columns])
            found, rows = runtime.run(inputs), _decided(agent._batch)
            allowances = [*_allowances(layout), _TOLERANCE]
            for port, got, want, allowed in zip(step.outputs, found, wanted, allowances, strict=False):
                _compare(
                    port.name, got, want.astype(np.float32) if runtime.only_floats else want, rows, allowed
                )
            state[::3] = 0 if count > 1 else state[::3]


def _compare(name: str, got: np.ndarray, want: np.ndarray, rows: np.ndarray, allowed: Any) -> None:
    if got.shape != want.shape or got.dtype != want.dtype:
        raise _differs(name, f"{got.dtype}{list(got.shape)}", f"{want.dtype}{list(want.shape)}")
    got, want = got[rows].astype(float), want[rows].astype(float)
    close = got == want if allowed is None else abs(got - want) <= allowed + 1e-3 * abs(want)
    if not close.all():
        raise _differs(name, f"{got[~close][0]:g}", f"{want[~close][0]:g}")


def _differs(name: str, got: str, wanted: str) -> SounderError:
    return SounderError(
        f"The export's {name} is {got} where the agent's is {wanted}, so nothing was written. A module "
        "that draws random numbers, or keeps state outside its `state`, cannot be exported."
    )
