"""The symmetries that an environment declares, as rearrangements of stored steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sounder._data.batch import FIELD
from sounder._specs import structure
from sounder._specs.interface import Interface
from sounder._specs.leaf import Leaf
from sounder.errors import ConfigError

_FIRST_LABEL = 1000
"""Entries are labelled from here, so that arithmetic on them is not taken for a rearrangement."""


class Symmetry(NamedTuple):
    """For each column of the features, of the pixels and of the options, the column that it is taken from."""

    features: np.ndarray
    pixels: np.ndarray
    options: np.ndarray


def symmetries_of(
    method: Callable[[Any, np.ndarray], Any], interface: Interface, name: str
) -> list[Symmetry]:
    """Find out what an environment's `symmetries` does, by giving it arrays whose entries all differ."""
    layout, options = interface.observations, interface.actions.logits
    if layout.lists or interface.offsets:
        raise ConfigError(
            f"{name}.symmetries is for boards, and cannot rearrange lists or very large numbers."
        )
    labels = [_labels(leaf.space.shape) for leaf in layout.own]
    found = []
    try:
        for observation, policy in method(
            structure.assemble(layout.space, iter(labels)), _labels((options,))
        ):
            symmetry = Symmetry(
                np.arange(layout.features), np.arange(layout.pixels), _order(policy, (options,))
            )
            for leaf in layout.own:
                order = _order(structure.at(observation, leaf.path), leaf.space.shape)
                (symmetry.pixels if leaf.in_pixels else symmetry.features)[leaf.columns] = _columns(
                    leaf, order
                )
            found.append(symmetry)
    except Exception as error:
        raise ConfigError(
            f"{name}.symmetries(observation, policy) must return a list of such pairs, in which it has only "
            "rearranged the entries of each array."
        ) from error
    return found


def rearrange(tables: Mapping[str, np.ndarray], symmetries: Sequence[Symmetry], samples: int) -> None:
    """Give each symmetry an equal share of the first samples of `[time, sample, column]` tables, and leave one share.

    A field with a number for each option is rearranged as the policy is.
    """
    for first, symmetry in enumerate(symmetries):
        own = slice(first, samples, len(symmetries) + 1)
        for name, table in tables.items():
            is_by_option = name == "masks" or (
                name.startswith(FIELD) and table.shape[2] == len(symmetry.options)
            )
            if table.size and (is_by_option or name in ("features", "pixels")):
                table[:, own] = table[:, own].take(
                    symmetry.options if is_by_option else getattr(symmetry, name), 2
                )
        actions = tables["actions"][:, own]
        actions[:] = symmetry.options.argsort()[actions.astype(int)]


def _labels(shape: tuple[int, ...]) -> np.ndarray:
    return _FIRST_LABEL + np.arange(np.prod(shape, dtype=int)).reshape(shape)


def _order(rearranged: Any, shape: tuple[int, ...]) -> np.ndarray:
    order = np.asarray(rearranged).reshape(shape).ravel() - _FIRST_LABEL
    if not np.array_equal(np.sort(order), np.arange(len(order))):
        raise ValueError(f"{rearranged} is no rearrangement")
    return order.astype(int)


def _columns(leaf: Leaf, order: np.ndarray) -> np.ndarray:
    """Return the columns of a leaf's entries in that order."""
    columns = np.arange(leaf.columns.start, leaf.columns.stop)
    if leaf.one_hot:
        blocks = np.split(columns, leaf.options[0].cumsum()[:-1])
        return np.concatenate([blocks[entry] for entry in order])
    return columns[leaf.in_stored_order(np.arange(len(order))).argsort()[leaf.in_stored_order(order)]]
