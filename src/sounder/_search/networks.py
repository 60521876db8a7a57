"""What gives a controller its logits: the interface, and the default networks, which are plain tables."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from sounder._search.reinforce import pick_from_table, pick_in_turn, previous_options
from sounder._search.spaces import Space


class ControllerNetwork(Protocol):
    size: int
    """The number of weights that it learns."""

    def sample(self, uniforms: np.ndarray | None) -> np.ndarray:
        """A choice for each row of `[sample, position]` uniforms; without them, the likeliest one."""

    def forward(self, rows: np.ndarray) -> np.ndarray:
        """The logits along these choices, as `[sample or 1, position, option]`."""

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        """The flat gradient of the weights, from that of the logits of the last `forward`."""

    def move(self, change: np.ndarray) -> None:
        """Add a flat vector to the weights."""

    def state(self) -> dict[str, np.ndarray]: ...

    def restore(self, state: Mapping[str, np.ndarray]) -> None: ...


class _Table:
    def __init__(self, space: Space, height: int) -> None:
        self._space = space
        self._logits = np.zeros((height, space.width))
        self.size = self._logits.size

    def move(self, change: np.ndarray) -> None:
        self._logits += change.reshape(self._logits.shape)

    def state(self) -> dict[str, np.ndarray]:
        return {"logits": self._logits}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._logits[:] = state["logits"]


class PositionTable(_Table):
    """A logit for each option at each position."""

    def __init__(self, space: Space) -> None:
        super().__init__(space, space.length)

    def sample(self, uniforms: np.ndarray | None) -> np.ndarray:
        return pick_from_table(self._space, self._logits[None], uniforms)

    def forward(self, rows: np.ndarray) -> np.ndarray:
        return self._logits[None]

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        return gradient.ravel()


class SuccessorTable(_Table):
    """A logit for each item after each other item, and a last row for the item that comes first."""

    def __init__(self, space: Space) -> None:
        super().__init__(space, space.width + 1)

    def sample(self, uniforms: np.ndarray | None) -> np.ndarray:
        return pick_in_turn(self._space, lambda position, previous: self._logits[previous], uniforms)

    def forward(self, rows: np.ndarray) -> np.ndarray:
        self._previous = previous_options(self._space, rows)
        return self._logits[self._previous]

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        cells = self._previous[..., None] * self._space.width + np.arange(self._space.width)
        return np.bincount(cells.ravel(), gradient.ravel(), self.size)
