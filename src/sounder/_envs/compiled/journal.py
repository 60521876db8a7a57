"""What it takes to play an environment's recent steps again: an earlier state, and the actions since."""

from typing import Any, NamedTuple

import numpy as np

from sounder._compiled_env import Compilable
from sounder._envs.compiled.state import Saved, States
from sounder._shared_values import Snapshot

_FEWEST_STEPS, _MOST_STEPS, _BYTES = 256, 4096, 2**23

STEPS, MEMBER, STARTING, EPISODES, NOTED = range(5)
"""`progress` has the steps taken, the environment that is running, whether that is starting an episode, the episodes
whose `logged` fields have been added up, and the steps that are in the journal."""


class Move(NamedTuple):
    """An action, as the words that compiled code is given, and the shared values that it was taken under.

    A move whose action is None starts an episode.
    """

    action: Any
    shared: dict[str, Snapshot]

    def taken_by(self, env: Compilable) -> Any:
        """Return the action as Python takes it."""
        if self.action is None:
            return None
        return self.action.view(env._action_dtype) if env._action_dtype else self.action[0]


class Journal:
    """Kernels write the `actions`. When those are full, every state is saved, and they begin again.

    An action has `width` words, or as many bytes if it `is_small`. A game that waits for others has `skipped` a step.
    """

    def __init__(self, states: States, width: int, is_small: bool) -> None:
        self._states, self._width, columns = states, width, len(states.words) * width
        dtype = np.dtype(np.uint8 if is_small else np.int64)
        steps = min(max(_BYTES // (columns * dtype.itemsize), _FEWEST_STEPS), _MOST_STEPS)
        self.actions = np.empty((steps, columns), dtype)
        self.skipped = np.zeros((steps, len(states.words)), bool)
        self.progress = np.zeros(NOTED + 1, np.int64)
        self._marks: dict[int, tuple[int, Saved]] = {}
        self._shared = {0: states.shown}

    @property
    def room(self) -> int:
        """The steps that can still be noted."""
        return len(self.actions) - self.progress.item(NOTED)

    def mark(self, n: int) -> None:
        """Save the `n`th environment's state, between two steps."""
        self._marks[n] = self.progress.item(NOTED), self._states.save(n)

    def begin_again(self) -> None:
        self.progress[NOTED], self._shared = 0, {0: self._states.shown}
        for n in self._marks:
            self.mark(n)

    def follow_shared_values(self) -> None:
        before = self._states.shown
        self._states.follow_shared_values()
        if self._states.shown is not before:
            self._shared[self.progress.item(NOTED)] = self._states.shown

    def steps_since_mark(self, n: int) -> int:
        return self.progress.item(NOTED) - self._marks[n][0]

    def since_mark(self, n: int) -> tuple[Saved, list[Move]]:
        """Return the `n`th environment's saved state, and its moves from there."""
        (first, saved), moves = self._marks[n], []
        shared = self._shared[max(step for step in self._shared if step <= first)]
        actions = self.actions[first : self.progress.item(NOTED), n * self._width : (n + 1) * self._width]
        for step, action in enumerate(actions.astype(np.int64), first):
            shared = self._shared.get(step, shared)
            if not self.skipped[step, n]:
                moves.append(Move(action, shared))
        return saved, moves
