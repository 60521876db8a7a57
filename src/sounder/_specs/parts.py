"""The discrete parts of an action, chosen one after another, each under the mask that the earlier ones leave."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.structure import Malformed
from sounder._specs.values import as_array
from sounder.errors import ConfigError

NEXT_MASK = "next_action_mask"
"""The environment's method that gives the mask of the next part."""

Chosen = tuple[int, ...]
"""The earlier parts of an action, in the environment's own values."""


class Parts:
    """`spans` has each discrete part's columns among the logits, and `names` what to call it."""

    def __init__(self, layout: ActionLayout) -> None:
        self._layout = layout
        edges = [0, *layout.sizes.cumsum().tolist()]
        self.spans = [slice(*pair) for pair in itertools.pairwise(edges)]
        self.names = [
            structure.label("action", (*path, *element))
            for path, leaf in structure.leaves(layout.space)
            if not isinstance(leaf, spaces.Box)
            for element in np.ndindex(leaf.shape)
        ]

    def __len__(self) -> int:
        return len(self.spans)

    def order(self) -> str:
        """Return the order in which the parts are chosen, in words."""
        names = self.names if len(self) <= 6 else [*self.names[:4], "so on", self.names[-1]]
        return ", then ".join([*names, "the continuous parts"] if self._layout.continuous else names)

    def chosen(self, actions: np.ndarray, count: int) -> list[Chosen]:
        """Return the first so many parts of `[row, part]` actions, which are as a batch holds them."""
        return list(map(tuple, (actions[:, :count].astype(np.int64) + self._layout.starts[:count]).tolist()))

    def options(self, part: int, features: np.ndarray) -> int:
        """Return how many options a part has at an observation. A `Pick` has one for each item."""
        span = self.spans[part]
        return (
            int(self._layout.options(features)[part])
            if part in self._layout.picks
            else span.stop - span.start
        )

    def legal(self, mask: np.ndarray, features: np.ndarray, chosen: Chosen, given: Any) -> np.ndarray:
        """Return the flags of the part after those `chosen`: what both the flat `mask` and the `given` one allow."""
        part = len(chosen)
        legal = mask[self.spans[part]].copy()
        if given is None:
            return legal
        count = self.options(part, features)
        if type(given) is not np.ndarray or given.dtype != bool or given.shape != (count,):
            given = self._flags(chosen, given, count)
        legal[:count] &= given
        if not np.count_nonzero(legal):
            raise Malformed(self._dead_end(chosen, bool(given.any())))
        return legal

    def _flags(self, chosen: Chosen, given: Any, count: int) -> np.ndarray:
        array, name = as_array(given), self.names[len(chosen)]
        if array is not None and array.size == count and ((array == 0) | (array == 1)).all():
            return array.ravel() != 0
        problem = (
            f"{NEXT_MASK}({chosen}) gave {given!r:.120}, and {name} has {count} options, each to be marked 1 if it "
            "is legal and 0 if not"
        )
        if len(self) > 1:
            problem += f". The parts are chosen in this order: {self.order()}"
        if len(self) > 1 and isinstance(self._layout.space, spaces.Dict):
            problem += ". Gymnasium sorts the keys of a plain dict, so give Dict a list of (key, space) pairs"
        raise Malformed(problem)

    def _dead_end(self, chosen: Chosen, allows_some: bool) -> str:
        also = " that the action mask allows too" if allows_some else ""
        problem = f"{NEXT_MASK}({chosen}) allows no option of {self.names[len(chosen)]}{also}"
        if not chosen:
            return problem
        return (
            f"{problem}. Forbid the earlier choice that leads there or, if this part then does not matter, allow "
            "one of its options"
        )


class NextMask:
    """What a function that plays or teaches gets as its `mask`: a `next_action_mask` that includes every other mask.

    `mask` and `features` are the observation's rows, and `later` gives the flags of any part but the first.
    """

    def __init__(
        self, parts: Parts, mask: np.ndarray, features: np.ndarray, later: Callable[[Chosen], np.ndarray]
    ) -> None:
        self._parts, self._mask, self._features, self._later = parts, mask.copy(), features.copy(), later

    def __call__(self, chosen: Iterable[Any] = ()) -> np.ndarray:
        """Return a flag for each option of the part that comes after those `chosen`."""
        earlier = tuple(map(int, chosen))
        if len(earlier) >= len(self._parts):
            raise ConfigError(f"mask({earlier}) asks for one part too many. They are {self._parts.order()}.")
        return self.flags(earlier)[: self._parts.options(len(earlier), self._features)].copy()

    def flags(self, chosen: Chosen) -> np.ndarray:
        """Return the columns of a flat mask that belong to the part after those `chosen`."""
        return self._later(chosen) if chosen else self._mask[self._parts.spans[0]]

    def along(self, action: np.ndarray) -> np.ndarray:
        """Return the flat mask under which an encoded action is chosen. Nothing is asked after an illegal part."""
        mask, (chosen,) = self._mask.copy(), self._parts.chosen(action[None], len(self._parts))
        for part, span in enumerate(self._parts.spans):
            mask[span] = self.flags(chosen[:part])
            if not mask[span.start + int(action[part])]:
                break
        return mask
