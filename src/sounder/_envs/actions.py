"""Any action as discrete choices followed by continuous numbers, and any mask as one flat row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._envs import structure
from sounder._envs.structure import Malformed
from sounder.errors import ConfigError

_UNBOUNDED = 1e9  # Bounds such as the largest float32 mean "none".


def _bounds(boxes: list[spaces.Box]) -> np.ndarray:
    """Rows of centre, half range, low and high: the policy's -1 to 1 spans a bounded action's range."""
    low, high = (
        np.concatenate([np.zeros(0), *(getattr(box, end).ravel() for box in boxes)])
        for end in ("low", "high")
    )
    below, above = low > -_UNBOUNDED, high < _UNBOUNDED
    start = np.where(below, low, np.where(above, high - 2, -1))
    stop = np.where(above, high, start + 2)
    largest = np.finfo(np.float32).max
    return (
        np.stack([(start + stop) / 2, (stop - start) / 2, low, high])
        .clip(-largest, largest)
        .astype(np.float32)
    )


class ActionLayout:
    """`sizes` has the number of options of each discrete choice; `continuous` counts the rest."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.leaves: list[tuple[Any, slice]] = []
        """Each leaf, with its columns among the choices or among the continuous numbers."""
        sizes: list[int] = []
        starts: list[int] = []
        self.continuous = 0
        for _, leaf in structure.leaves(space):
            if isinstance(leaf, spaces.Box):
                self.leaves.append((leaf, slice(self.continuous, self.continuous + leaf.low.size)))
                self.continuous += leaf.low.size
            else:
                options, first = structure.options(leaf)
                self.leaves.append((leaf, slice(len(sizes), len(sizes) + len(options))))
                sizes.extend(options)
                starts.extend(first)
        self.sizes, self.starts = np.array(sizes, np.int64), np.array(starts, np.int64)
        self.bounds = _bounds([leaf for leaf, _ in self.leaves if isinstance(leaf, spaces.Box)])
        self.logits = int(self.sizes.sum())
        self.width = len(sizes) + self.continuous
        if self.width == 0:
            raise ConfigError(f"The action space {space} is empty.")
        self._offset = bool(self.starts.any())
        self._plain_choice = type(space) is spaces.Discrete and not self._offset
        self._plain_vector = type(space) is spaces.Box and space.dtype == np.float32 and space.low.ndim == 1

    def _decode(self, leaf: Any, columns: slice, actions: np.ndarray, commands: np.ndarray) -> np.ndarray:
        shape = (len(actions), *leaf.shape)
        if not isinstance(leaf, spaces.Box):
            chosen = actions[:, columns]
            chosen = chosen.astype(np.int64) + self.starts[columns] if self._offset else chosen
            return chosen.astype(leaf.dtype).reshape(shape)
        value = commands[:, columns].reshape(shape)
        if leaf.dtype == np.float32:
            return value.copy()
        exact = value.astype(np.float64) if leaf.low.dtype.kind == "f" else np.rint(value, dtype=np.float64)
        return exact.clip(leaf.low, leaf.high).astype(leaf.dtype)

    def batched(self, actions: np.ndarray, commands: np.ndarray) -> Any:
        """New arrays as a vector environment takes them."""
        return structure.assemble(
            self.space, (self._decode(*leaf, actions, commands) for leaf in self.leaves)
        )

    def separate(self, actions: np.ndarray, commands: np.ndarray) -> np.ndarray | list[Any]:
        """A member of the space for each row."""
        if self._plain_choice:
            return actions[:, 0].astype(self.space.dtype)
        if self._plain_vector:
            return commands.copy()
        leaf, columns = self.leaves[0]
        if leaf is self.space and (leaf.shape or type(leaf) is spaces.Discrete):
            return self._decode(leaf, columns, actions, commands)
        parts = [self._decode(*leaf, actions, commands) for leaf in self.leaves]
        kinds = [isinstance(leaf, spaces.Box) for leaf, _ in self.leaves]
        return [
            structure.assemble(
                self.space, (p[n, ...] if box else p[n] for p, box in zip(parts, kinds, strict=True))
            )
            for n in range(len(actions))
        ]

    def commands(self, actions: np.ndarray) -> np.ndarray:
        """The continuous part of `actions` in the environment's units."""
        centre, half_range, low, high = self.bounds
        return (centre + half_range * actions[..., len(self.sizes) :]).clip(low, high)

    def flat_mask(self, mask: Any) -> np.ndarray:
        """A flag for each logit, from the layout of `space.sample(mask=...)` or from one already flat."""
        try:
            flat = (
                mask if type(mask) is np.ndarray and mask.shape == (self.logits,) else _mask(self.space, mask)
            )
            if flat.shape == (self.logits,) and flat.dtype.kind in "biuf":
                return flat
        except (LookupError, TypeError, ValueError):
            pass
        raise Malformed(
            f"the action mask {mask!r:.200} does not fit {self.space}, which has {self.logits} options"
        )


def _concatenated(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and isinstance(mask[0], tuple | list | np.ndarray):
        return np.concatenate([_concatenated(part) for part in mask])
    return np.asarray(mask).ravel()


def _mask(space: Any, mask: Any) -> np.ndarray:
    if isinstance(space, spaces.Box):
        return np.zeros(0, bool)
    if isinstance(space, spaces.Dict) and (mask is None or isinstance(mask, Mapping)):
        if mask and not mask.keys() <= space.keys():
            raise KeyError
        return np.concatenate([_mask(part, (mask or {}).get(key)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple) and (mask is None or isinstance(mask, tuple)):
        parts = zip(space, mask or [None] * len(space), strict=True)
        return np.concatenate([_mask(*part) for part in parts])
    if mask is None:
        return np.ones(structure.options(space)[0].sum(), bool)
    flat = _concatenated(mask)
    if isinstance(space, spaces.MultiBinary) and flat.size == np.prod(space.shape):
        return np.stack([flat != 1, flat != 0], axis=1).ravel()  # 0 and 1 force that value; 2 allows both.
    return flat
