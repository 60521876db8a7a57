"""Finding an input that holds a choice for longer than a short horizon, as a stock or a contract does.

Such an input leaves the horizon in doubt, even where luck hides what the choice pays. It is told by putting episodes in
the order of its values. That order is not the one that they began in, and then it never changes. A body's positions and
speeds do not keep theirs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

INPUT, _LOOK = "lasting_input", "lasting_look"
"""Where an algorithm's state keeps the number of that input, and of the look from which it lasts."""
_HORIZONS, _EPISODES, _FEWEST_APART = 1.5, 16, 3
"""The order must last for so many horizons. It is of so many episodes at a time, of which a few must stand apart."""


class Commitments:
    """Keeps `INPUT` in the `state` for as long as no episodes speak against it. `horizon` is counted in looks."""

    def __init__(self, horizon: float, state: dict[str, float]) -> None:
        self._span, self._state = math.ceil(_HORIZONS * horizon) + 1, state
        self._waiting = defaultdict[int, list[np.ndarray]](list)
        self._has_lasted: dict[int, np.ndarray] = {}
        self._was_chosen: dict[int, np.ndarray] = {}

    def add(self, seen: Sequence[np.ndarray]) -> None:
        """Take in an episode's features, at its start and at each later look."""
        for look in range(1, len(seen) - self._span + 1):
            self._waiting[look].append(np.array([seen[0], *seen[look : look + self._span]]))
            if len(self._waiting[look]) == _EPISODES:
                self._compare(look, np.stack(self._waiting.pop(look), axis=1))

    def _compare(self, look: int, seen: np.ndarray) -> None:
        """Judge by `[look, episode, feature]`, whose first look is the start."""
        at_first, order, *later = (np.sign(each[:, None] - each).astype(np.int8) for each in seen)
        varies = np.count_nonzero(order, axis=(0, 1)) >= 2 * _FEWEST_APART * (_EPISODES - _FEWEST_APART)
        is_chosen = varies & (order != at_first).any(axis=(0, 1))
        lasts = (np.array(later) == order).all(axis=(0, 1, 2)) & self._has_lasted.get(look, True)
        self._has_lasted[look], self._was_chosen[look] = lasts, is_chosen | self._was_chosen.get(look, False)
        state = self._state
        if state.get(_LOOK) == look and not lasts[int(state[INPUT])]:
            del state[INPUT], state[_LOOK]
        if INPUT not in state and len(found := np.flatnonzero(lasts & self._was_chosen[look])):
            state[INPUT], state[_LOOK] = float(found[0]), float(look)
