"""Inputs to try an export on, and the same as `Agent.act_batch` takes them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._agent.exports.ports import Port
from sounder._agent.exports.step import ActStep
from sounder._agent.policy import Policy
from sounder._models.examples import with_counts
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.leaf import Leaf

_LONG, _EDGES_A_NODE = 40, 3

Inputs = dict[Port, np.ndarray]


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


def counts_for(
    step: ActStep,
    batch: int,
    longest: int | None,
    capacities: Mapping[int, int] | None,
    rng: np.random.Generator,
) -> Inputs:
    """Return a batch of counts for each list, of which the first is the `longest`.

    None stands for the runtime's `capacities` or, if it has none, for a long list.
    """
    counts: Inputs = {}
    for each in step.lists:
        most = (_LONG if longest is None else longest) * (_EDGES_A_NODE if each.links else 1)
        if capacities:
            most = (
                capacities[each.layout.number]
                if longest is None
                else min(most, capacities[each.layout.number])
            )
        drawn = np.append(most, rng.integers(most + 1, size=batch - 1))
        counts[each.count] = np.maximum(drawn, max(each.refused, default=-1) + 1)
        if each.links and each.links.nodes:
            counts[each.count][counts[each.links.nodes] == 0] = 0
    return counts


def _made_up_observations(
    policy: Policy, step: ActStep, batch: int, counts: Inputs, spread: float, rng: np.random.Generator
) -> Inputs:
    """Padding is like any other item."""
    leaves = zip(step.observations, policy.architecture.visible, strict=True)
    inputs = {port: _made_up(policy, leaf, batch, spread, rng) for port, leaf in leaves}
    for each in step.lists:
        length = counts[each.count].max()
        for port, leaf in zip(each.leaves, each.layout.leaves, strict=True):
            first = dataclasses.replace(leaf, start=each.layout.start + leaf.start)
            inputs[port] = _made_up(policy, first, batch * length, spread, rng).reshape(
                batch, length, *port.shape
            )
        if each.links and each.links.nodes:
            nodes = np.maximum(counts[each.links.nodes], 1)
            inputs[each.links] = rng.integers(nodes[:, None, None], size=(batch, length, 2))
    return inputs


def _real_observations(policy: Policy, step: ActStep, rows: np.ndarray, counts: Inputs) -> Inputs:
    """Return the observations in rows of features and pixels, with their lists drawn anew at these counts."""
    interface = policy.architecture.interface
    layout = interface.observations
    if step.lists:
        wanted = np.ones((len(rows), len(layout.lists)), int)
        for each in step.lists:
            wanted[:, each.layout.number] = counts[each.count]
        layout = interface.resized(np.maximum(layout.capacities, wanted.max(0)).tolist()).observations
        rows = with_counts(layout, interface.observations.moved(rows, layout), wanted)
    features, pixels = np.split(rows, [layout.features], axis=1)
    leaves = zip(step.observations, policy.architecture.visible, strict=True)
    inputs = {port: leaf.read(pixels if leaf.in_pixels else features).copy() for port, leaf in leaves}
    for each in step.lists:
        items = layout.lists[each.layout.number].slots(features)[:, : counts[each.count].max()]
        for port, leaf in zip(each.leaves, each.layout.leaves, strict=True):
            inputs[port] = leaf.read(items).astype(port.dtype)
        if each.links:
            inputs[each.links] = items[..., -2:].astype(np.int64)
    return inputs


def _masks(sizes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    masks = rng.random((count, sizes.sum())) < 0.5
    one_each = sizes.cumsum() - 1 - rng.integers(sizes, size=(count, len(sizes)))
    np.put_along_axis(masks, one_each, True, axis=1)
    return masks


def _leaf_masks(
    step: ActStep, layout: ActionLayout, batch: int, counts: Inputs, rng: np.random.Generator
) -> Inputs:
    """Return the masks of an action that has a `Pick`."""
    masks, spans = {}, [span for leaf, span in layout.leaves if not isinstance(leaf, spaces.Box)]
    for port, span in zip(step.mask_inputs, spans, strict=True):
        if port.count:
            own = counts[port.count]
            masks[port] = rng.random((batch, own.max())) < 0.7
            masks[port][own > 0, rng.integers(own[own > 0])] = True
        else:
            masks[port] = _masks(layout.sizes[span], batch, rng)
    return masks


def inputs_for(
    policy: Policy, step: ActStep, batch: int, counts: Inputs, spread: float, rng: np.random.Generator
) -> Inputs:
    """Return all inputs but the state. The user's module gets real observations, if the agent has kept any."""
    architecture = policy.architecture
    own, layout = architecture.own, architecture.interface.actions
    real = own.examples if own else None
    if own and real is None and step.lists:
        real = architecture.example_rows(batch)
    if real is None:
        inputs = counts | _made_up_observations(policy, step, batch, counts, 1.0 if own else spread, rng)
    else:
        inputs = counts | _real_observations(policy, step, real[rng.integers(len(real), size=batch)], counts)
    if layout.picks:
        inputs |= _leaf_masks(step, layout, batch, counts, rng)
    elif step.mask_inputs or (step.mask_parts and not (own and own.examples is not None)):
        rest = _masks(layout.sizes, batch, rng)
        for port in step.masks:
            part, rest = np.split(rest, [port.value.width], axis=1)
            inputs[port] = part.reshape(batch, *port.shape).astype(port.dtype)
    return inputs | ({step.reward: rng.standard_normal(batch, np.float32)} if step.reward else {})


def _unpadded(port: Port, inputs: Mapping[Port, np.ndarray], n: int) -> np.ndarray:
    """Return the `n`th of a port's batch, without the items beyond its count."""
    return inputs[port][n][: inputs[port.count][n] if port.count else None]


def as_observed(policy: Policy, step: ActStep, inputs: Mapping[Port, np.ndarray], batch: int) -> Any:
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
            for n in range(batch)
        )
        if each.links:
            links = (_unpadded(each.links, inputs, n) for n in range(batch))
            lists = tuple(map(spaces.GraphInstance, parts[path], lists, links))
        parts[path] = lists
    space = architecture.visible_space
    return structure.assemble(space, (parts[path] for path, _ in structure.leaves(space)))


def as_mask(policy: Policy, step: ActStep, inputs: Mapping[Port, np.ndarray], batch: int) -> Any:
    """Return the `mask` among these inputs, or None."""
    masks = None
    if step.mask_inputs:
        masks = [
            np.concatenate([_unpadded(port, inputs, n) for port in step.mask_inputs]) for n in range(batch)
        ]
    if policy.architecture.interface.next_masks:  # The one mask has every part's.
        return masks, [lambda chosen: None] * batch
    return masks
