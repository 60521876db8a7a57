"""Made-up observations whose lists have any wanted number of items."""

import copy
from collections.abc import Iterable

import numpy as np
from gymnasium import spaces

from sounder._specs.leaf import Leaf
from sounder._specs.lists import ItemList
from sounder._specs.observations import ObservationLayout

_FEWEST_ITEMS = 8


def sampled_rows(layout: ObservationLayout, space: spaces.Space, count: int) -> np.ndarray:
    """Return features and then pixels of members of a new copy of the observation `space`."""
    space.seed(0)
    features, pixels = np.zeros((count, layout.features), "f"), np.zeros((count, layout.pixels), np.uint8)
    for row in range(count):
        observation = space.sample()
        for leaf in layout.own:
            leaf.write(observation, (pixels if leaf.in_pixels else features)[row])
    rows = np.concatenate([features.clip(-1e3, 1e3), pixels], axis=1)
    return with_counts(layout, rows, np.tile(np.minimum(layout.capacities, 3), (count, 1)))


def with_counts(layout: ObservationLayout, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return a copy of some rows in which the lists have `[row, list]` items, drawn from those that the rows had.

    Edges join random nodes, and a graph without nodes has none.
    """
    made, rng = rows.copy(), np.random.default_rng(0)
    for each in layout.lists:
        known = _known_items(each, rows, max(_FEWEST_ITEMS, counts[:, each.number].max()))
        for row, wanted in zip(made, counts.tolist(), strict=True):
            count = wanted[each.number] if each.nodes is None or wanted[each.nodes] else 0
            items = known[rng.choice(len(known), count, replace=False)]
            if count and each.nodes is not None:
                items[:, -2:] = rng.integers(wanted[each.nodes], size=(count, 2))
            _keep_within(each.leaves, items, min(wanted))
            each.make_room(count, row)[:] = items.ravel()
    for row, wanted in zip(made, counts.tolist(), strict=True) if layout.lists else ():
        _keep_within(layout.own, row, min(wanted))
    return made


def _known_items(of: ItemList, rows: np.ndarray, fewest: int) -> np.ndarray:
    """Return the distinct items in some rows and, if those are too few, members of the item's space."""
    real = np.unique(np.concatenate([of.items(row) for row in rows]), axis=0)
    sampled, space = np.zeros((max(0, fewest - len(real)), of.width), "f"), copy.deepcopy(of.space)
    if space is not None:
        space.seed(0)
        for columns, item in ((columns, space.sample()) for columns in sampled):
            for leaf in of.leaves:
                leaf.write(item, columns)
    return np.concatenate([real, sampled.clip(-1e3, 1e3)])


def _keep_within(leaves: Iterable[Leaf], rows: np.ndarray, shortest: int) -> None:
    """A whole number may be the place of an item, so it must not point past the end of a list."""
    for leaf in leaves:
        if isinstance(leaf.space, spaces.Box) and leaf.space.dtype.kind in "iu" and not leaf.image:
            highest = np.maximum(leaf.space.low.ravel(), 0).clip(min=max(shortest - 1, 0), dtype=float)
            rows[..., leaf.columns] = np.minimum(rows[..., leaf.columns], highest)
