"""Every mask that a step could have met, kept for a teacher, who is asked only after the environment has moved on.

A step's row has, for each part but the first in turn, that part's flags after each combination of the earlier ones.
"""

import functools
import itertools
import operator

import numpy as np

from sounder._agent.part_by_part import LegalAfter
from sounder._data.batch import Batch
from sounder._specs.interface import Interface
from sounder._specs.parts import NEXT_MASK, Chosen, NextMask
from sounder._workers.block import Fields
from sounder.errors import ConfigError

FIELD = "mask_trees"
_MOST_BRANCHES = 4096


def _widths(interface: Interface) -> list[int]:
    return list(itertools.accumulate(interface.actions.sizes.tolist(), operator.mul))


def fields(interface: Interface, steps: int, envs: int) -> Fields:
    """Return the field that a batch needs if a teacher is to label it."""
    if not interface.next_masks:
        return {}
    widths = _widths(interface)
    if sum(widths[:-1]) > _MOST_BRANCHES:
        raise ConfigError(
            f"A teacher is asked after the environment has moved on, so {NEXT_MASK} is first asked about every "
            f"choice that it might make, and here those are more than {_MOST_BRANCHES:,}. Imitate "
            "sounder.record(teacher, env, steps=...) instead."
        )
    return {FIELD: ((steps, envs, sum(widths[1:])), bool)}


def _levels(interface: Interface, tree: np.ndarray) -> list[np.ndarray]:
    """Return a view for each part but the first, with an axis for each earlier part and one for its own options."""
    sizes, ends = interface.actions.sizes.tolist(), np.cumsum([0, *_widths(interface)[1:]]).tolist()
    return [
        tree[begin:end].reshape(sizes[: k + 2]) for k, (begin, end) in enumerate(itertools.pairwise(ends))
    ]


def fill(batch: Batch, t: int, legal_after: LegalAfter) -> None:
    """Ask about every legal sequence of choices at step `t`, before any is made."""
    interface, trees = batch.interface, batch.block[FIELD][t]
    trees[:] = False
    for column in np.flatnonzero(batch.valid[t]).tolist():
        earlier = batch.masks[t, column, interface.parts.spans[0]]
        for level in _levels(interface, trees[column]):
            paths = np.argwhere(earlier)
            for path, chosen in zip(paths.tolist(), interface.parts.chosen(paths, earlier.ndim), strict=True):
                level[tuple(path)] = legal_after(batch, t, column, chosen)
            earlier = level


def next_masks(batch: Batch) -> np.ndarray:
    """Return a `[time, env]` array of `NextMask`s, which outlive the batch."""
    interface, found = batch.interface, np.empty(batch.rewards.shape, object)
    for t, n in np.ndindex(found.shape):
        levels = _levels(interface, batch.block[FIELD][t, n].copy())
        later = functools.partial(_flags, levels, interface.actions.starts.tolist())
        found[t, n] = NextMask(interface.parts, batch.masks[t, n], batch.features[t, n], later)
    return found


def _flags(levels: list[np.ndarray], starts: list[int], chosen: Chosen) -> np.ndarray:
    """Nothing is legal after a choice that does not exist."""
    level, path = levels[len(chosen) - 1], tuple(map(operator.sub, chosen, starts))
    exists = all(0 <= place < size for place, size in zip(path, level.shape, strict=False))
    return level[path] if exists else np.zeros(level.shape[-1], bool)
