"""Logged steps in the terms of other spaces, and encoded for a network."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._data.episodes import Episodes
from sounder._data.trajectories import BadRow, Leaves, Trajectories, count, fitted
from sounder._specs import columns, structure
from sounder._specs.columns import Column
from sounder._specs.interface import Interface
from sounder._specs.structure import Malformed


def space_of(interface: Interface, role: str) -> spaces.Space:
    return interface.actions.space if role == "action" else interface.observations.space


def converted(steps: Trajectories, own: Interface, other: Interface) -> Trajectories:
    """Return steps as members of another interface's spaces. Columns and categories are matched by name."""
    observations, actions = (
        leaves_in(leaves, own, other, role)
        for leaves, role in ((steps.observations, "observation"), (steps.actions, "action"))
    )
    try:
        finals = leaves_in(steps.finals, own, other, "observation")
    except BadRow as error:
        raise BadRow(steps.lengths.cumsum()[error.row] - 1, f"the next {error}") from None
    if not other.masks:
        steps = dataclasses.replace(steps, masks=None, final_masks=None)
    if steps.masks is not None:
        _require_same_options(own, other)
    steps = with_masks_for(steps, own, other)
    return dataclasses.replace(steps, observations=observations, actions=actions, finals=finals)


def with_masks_for(steps: Trajectories, own: Interface, other: Interface) -> Trajectories:
    """Return steps whose masks have the room that the other interface gives each `Pick`."""
    if steps.masks is None or steps.final_masks is None or not other.actions.picks:
        return steps
    masks, final_masks = (own.actions.moved(each, other.actions) for each in (steps.masks, steps.final_masks))
    return dataclasses.replace(steps, masks=masks, final_masks=final_masks)


def encoded(steps: Trajectories, own: Interface, other: Interface) -> Iterator[Episodes]:
    """Yield the steps a few whole pieces at a time, as a network with the other interface reads them."""
    for first, chunk in steps.chunks():
        try:
            chunk = converted(chunk, own, other)
        except BadRow as error:
            raise BadRow(first + error.row, str(error)) from None
        features, pixels = _written(chunk.observations, other)
        final_features, final_pixels = _written(chunk.finals, other)
        yield Episodes(
            features=features,
            pixels=pixels,
            masks=None if chunk.masks is None else chunk.masks.copy(),
            actions=other.actions.encode_all([*chunk.actions.values()]),
            rewards=np.full(chunk.steps, np.nan, np.float32)
            if chunk.rewards is None
            else chunk.rewards.copy(),
            lengths=chunk.lengths.copy(),
            final_features=final_features,
            final_pixels=final_pixels,
            final_masks=None if chunk.final_masks is None else chunk.final_masks.copy(),
            final_known=chunk.final_known.copy(),
            terminated=chunk.terminated.copy(),
            begins=chunk.begins.copy(),
        )


def _written(leaves: Leaves, interface: Interface) -> tuple[np.ndarray, np.ndarray]:
    layout, rows = interface.observations, count(leaves)
    features, pixels = (
        np.zeros((rows, layout.features), np.float32),
        np.zeros((rows, layout.pixels), np.uint8),
    )
    layout.write(structure.assemble(layout.space, iter(leaves.values())), features, pixels)
    return features, pixels


def leaves_in(leaves: Leaves, own: Interface, other: Interface, role: str) -> Leaves:
    """Return the arrays of an "observation" or an "action" as the leaves of the other interface's space."""
    space, ours = space_of(other, role), own.columns.get(role)
    theirs = other.columns.get(role) or ours
    if ours and theirs and (ours != theirs or not _is_alike(space_of(own, role), space)):
        values = columns.to_columns(space_of(own, role), ours, leaves)
        leaves = columns.to_leaves(space, theirs, {x["name"]: _as_column(x, ours, values) for x in theirs})
    if role == "observation" and _tuples_in(own) != _tuples_in(other):
        raise Malformed(f"its lists of tuples are stacked otherwise than those of {space}")
    return fitted(leaves, space, role)


def _tuples_in(interface: Interface) -> set[tuple[Any, ...]]:
    """Return the lists that have a tuple of arrays, which could be taken for a tuple of items."""
    lists = interface.observations.lists
    return {each.key for each in lists if each.stacked and isinstance(each.space, spaces.Tuple)}


def _is_alike(one: spaces.Space, other: spaces.Space) -> bool:
    """Return whether a table's cells are the same numbers in the same places in both spaces."""
    first, second = (
        [
            (path, leaf.shape, np.ravel(getattr(leaf, "start", 0)).tolist())
            for path, leaf in structure.leaves(space)
        ]
        for space in (one, other)
    )
    return first == second


def _namesake(wanted: Column, ours: Sequence[Column]) -> Column:
    by_name = {column["name"]: column for column in ours}
    if (name := columns.find(wanted["name"], by_name)) is None:
        raise Malformed(f"the column {wanted['name']!r} is needed, and there are only {', '.join(by_name)}")
    found = by_name[name]
    if bool(found["categories"]) != bool(wanted["categories"]) or found["width"] != wanted["width"]:
        raise Malformed(f"the column {columns.legend(found)} is needed as {columns.legend(wanted)}")
    return found


def _as_column(wanted: Column, ours: Sequence[Column], values: Leaves) -> np.ndarray:
    found = _namesake(wanted, ours)
    cells = values[found["name"]]
    if not found["categories"]:
        return cells
    codes = np.zeros(len(found["categories"]), np.int64)
    for code in np.unique(cells).astype(int):
        try:
            codes[code] = columns.code_of(found["categories"][code], wanted)
        except Malformed as error:
            raise BadRow((cells == code).argmax(), str(error)) from None
    return codes[cells.astype(int)]


def _require_same_options(own: Interface, other: Interface) -> None:
    """Refuse masks whose options the other interface has in another order."""
    ours, theirs = own.columns.get("action"), other.columns.get("action")
    first, second = (
        (list(x.picks), np.delete(x.sizes, list(x.picks)).tolist()) for x in (own.actions, other.actions)
    )
    if first != second:
        raise Malformed(f"the masks are for {own.actions.space}, and are needed for {other.actions.space}")
    if ours and theirs and ours != theirs:
        raise Malformed(
            f"the masks are for {columns.legends(own.actions.space, ours)}, and are needed for "
            f"{columns.legends(other.actions.space, theirs)}. Give the columns and categories= in that order"
        )
