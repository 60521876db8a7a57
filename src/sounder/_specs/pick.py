"""The action space that chooses an item of a list, or a node of a graph."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space


class Pick(spaces.Space[np.int64]):
    """The index of one item of a `Sequence`, or of one node of a `Graph`, in the observation.

    `path` has the keys that lead to it: `Pick("jobs")`, or `Pick("shop", "jobs")` in nested spaces. It may be left
    out if the observation has only one. A mask is as long as the list. Where the list is empty, the action is 0.
    """

    def __init__(self, *path: Hashable, seed: int | np.random.Generator | None = None) -> None:
        self.path = path
        super().__init__((), np.int64, seed)

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def sample(self, mask: Any | None = None, probability: Any | None = None) -> np.int64:
        """Draw an index that `mask` allows, or by `probability`. The space knows no length, so without them it is 0."""
        if mask is None and probability is None:
            warnings.warn(
                "Pick.sample() does not know the list's length, so it always gives 0. For a random item pass "
                "mask=np.ones(len(items), np.int8), or play sounder.evaluate('random', env).",
                stacklevel=2,
            )
        if mask is not None and probability is not None:
            raise ValueError("Give either mask or probability, not both.")
        if probability is not None and len(probability):
            return np.int64(self.np_random.choice(len(probability), p=probability))
        legal = np.flatnonzero(() if mask is None else mask)
        return np.int64(self.np_random.choice(legal) if len(legal) else 0)

    def contains(self, x: Any) -> bool:
        whole = isinstance(x, np.generic | np.ndarray) and x.shape == () and x.dtype.kind in "iu"
        return bool((whole or isinstance(x, int)) and x >= 0)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pick) and self.path == other.path

    def __repr__(self) -> str:
        return f"Pick({', '.join(map(repr, self.path))})"


@batch_space.register(Pick)
def _batch_of_picks(space: Pick, n: int = 1) -> spaces.Box:
    """Gymnasium's vector environments take an array of indices."""
    return spaces.Box(0, np.iinfo(np.int32).max, (n,), np.int64)
