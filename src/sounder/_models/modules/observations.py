"""From flat rows to the spaces and tensors that the user's modules take."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sounder._compiler.values import Value
from sounder._models.architecture import Architecture
from sounder._models.examples import with_counts
from sounder._models.inputs import Inputs
from sounder._models.padded import PaddedGraph, PaddedList
from sounder._specs import structure
from sounder._specs.leaf import Leaf
from sounder._specs.lists import Collection, ItemList

_EXAMPLES, _MOST_ITEMS = 16, 40
"""The observations that made-up lists take their items from, and the longest list that is tried as it is."""


def users_space(architecture: Architecture) -> spaces.Space:
    """What the policy sees of the observation space, with its images channels-first."""

    def turned(box: spaces.Box) -> spaces.Box:
        return spaces.Box(np.moveaxis(box.low, 2, 0), np.moveaxis(box.high, 2, 0), dtype=box.low.dtype.type)

    parts = (
        turned(part.space) if isinstance(part, Leaf) and part.channels_last else part.space
        for part in _visible_parts(architecture)
    )
    return structure.assemble(architecture.visible_space, parts, spaces.Dict, spaces.Tuple)


def _visible_parts(architecture: Architecture) -> list[Leaf | Collection]:
    parts = architecture.interface.observations.parts
    return [part for part in parts if part.path in architecture.visible_paths]


def list_values(architecture: Architecture, inputs: Inputs) -> list[Value]:
    """Return the module's rows for each visible list: its items unless they are only links, `present`, and links."""
    lists = map(inputs.items, architecture.visible_lists)
    return [value for each in lists for value in (each.values, each.present, *each.links) if value.width]


def observed_values(architecture: Architecture, inputs: Inputs) -> list[Value]:
    """Return the module's rows: those of each visible leaf as it is stored, and then the `list_values`."""
    leaves = [inputs.read(leaf.columns, leaf.in_pixels) for leaf in architecture.visible]
    return leaves + list_values(architecture, inputs)


def observed_rows(
    architecture: Architecture, raw: np.ndarray, scaled: np.ndarray, lengths: Mapping[int, int] | None = None
) -> list[Tensor]:
    """Return the `observed_values` of features and then pixels, which are given as stored and as `scaled`.

    Lists are padded to their `lengths`, or else to the longest.
    """
    pixels = scaled[:, scaled.shape[1] - architecture.interface.observations.pixels :]
    found = [(pixels if leaf.in_pixels else scaled)[:, leaf.columns] for leaf in architecture.visible]
    for each in architecture.visible_lists:
        size = lengths[each.number] if lengths else max(1, int(raw[:, each.count].max()))
        present, width = np.arange(size) < raw[:, each.count, None], each.width - 2 * (each.nodes is not None)
        if width:
            found.append((each.slots(scaled)[:, :size, :width] * present[..., None]).reshape(len(raw), -1))
        found += [present, *(each.slots(raw)[:, :size, column] for column in range(width, each.width))]
    return [torch.tensor(np.ascontiguousarray(rows), dtype=torch.float32) for rows in found]


def lengths_in(architecture: Architecture, rows: Sequence[Tensor]) -> dict[int, int]:
    """Return what each visible list is padded to in the module's rows, by its number."""
    lengths, place = {}, len(architecture.visible)
    for each in architecture.visible_lists:
        place += bool(each.leaves)
        lengths[each.number] = rows[place].shape[1]
        place += 1 if each.nodes is None else 3
    return lengths


def _shaped(leaf: Leaf, rows: Tensor) -> Tensor:
    if leaf.one_hot or not leaf.space.shape:
        return rows
    value = rows.reshape(-1, *(leaf.image if leaf.order and leaf.image else leaf.space.shape))
    return value.permute(0, 3, 1, 2) if leaf.channels_last else value


def _padded_list(of: ItemList, rows: Iterator[Tensor]) -> PaddedList:
    if not of.leaves:
        return PaddedList(None, next(rows) > 0)
    values, present = next(rows), next(rows)
    items = values.unflatten(1, (present.shape[1], -1))
    parts = (_shaped(leaf, items[..., leaf.columns].flatten(0, 1)) for leaf in of.leaves)
    copies = (_copy(x.unflatten(0, present.shape)) for x in parts)
    return PaddedList(structure.assemble(of.space, copies), present > 0)


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def users_observation(architecture: Architecture, rows: Sequence[Tensor]) -> Any:
    """From the rows of the `observed_values`, and any after them. It is a copy, which the user's code may change."""
    leaves, lists, parts = iter(rows), iter(rows[len(architecture.visible) :]), list[Any]()
    for part in _visible_parts(architecture):
        if isinstance(part, Leaf):
            parts.append(_copy(_shaped(part, next(leaves))))
        elif part.is_graph:
            nodes, edges = (_padded_list(each, lists) for each in part.lists)
            parts.append(PaddedGraph(nodes, edges, torch.stack([next(lists), next(lists)], 2).long()))
        else:
            parts.append(_padded_list(part.lists[0], lists))
    return structure.assemble(architecture.visible_space, iter(parts))


def example_lengths(architecture: Architecture) -> dict[int, int]:
    """Return the most items that the examples have in each visible list, within limits. PyTorch treats 1 apart."""
    rows = architecture.example_rows(_EXAMPLES) if architecture.visible_lists else np.zeros(0)
    return {x.number: int(rows[:, x.count].max().clip(2, _MOST_ITEMS)) for x in architecture.visible_lists}


def example_rows(
    architecture: Architecture,
    count: int,
    counts: Mapping[int, int] | None = None,
    lengths: Mapping[int, int] | None = None,
    change: Callable[[np.ndarray], np.ndarray] = lambda x: x,
) -> list[Tensor]:
    """Return the `observed_rows` of examples, after a `change` to their numbers.

    With `counts`, each list has so many made-up items. It is padded to its `lengths`, or else as little as may be.
    """
    lengths, interface = lengths or counts or example_lengths(architecture), architecture.interface
    lists = interface.observations.lists
    room = [max(each.capacity, lengths.get(each.number, 0)) for each in lists]
    if room != interface.observations.capacities:
        architecture = architecture.resized(interface.resized(room))
    layout, raw = architecture.interface.observations, architecture.example_rows(count)
    if counts or any(raw[:, each.count].max() > lengths[each.number] for each in architecture.visible_lists):
        wanted = [(counts or lengths).get(each.number, min(each.capacity, _MOST_ITEMS)) for each in lists]
        raw = architecture.example_rows(max(count, _EXAMPLES))
        raw = with_counts(layout, raw, np.tile(wanted, (len(raw), 1)))[:count]
    scaled = raw.astype(np.float32)
    scaled[:, layout.features :] /= 255
    return observed_rows(architecture, raw, change(scaled), lengths)
