"""Decides what is evaluated next, and passes the scores on to the controller."""

from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from sounder._search.controller import Controller
from sounder._search.evaluation import Proposal, Scored
from sounder._seeding import derive

_MAX_BATCHES_OF_REPEATS = 500


class Schedule:
    """Every proposal that it hands out comes from the controller's latest weights.

    With `skip_repeats`, a repeated choice is not handed out, but the controller is told its known score:
    leaving repeats out would hide its likeliest choices from it, and bias the gradient. Once it has
    settled and proposes only repeats, the rest of the budget goes on variations of the best choice.
    """

    def __init__(
        self, controller: Controller, past: Sequence[Scored], *, skip_repeats: bool, synchronous: bool
    ) -> None:
        self._controller, self._skip_repeats, self._synchronous = controller, skip_repeats, synchronous
        self._drawn: deque[Proposal] = deque()
        self._untold = 0
        self._known = {each.row.tobytes(): each.score for each in past} if skip_repeats else {}
        self._awaited: Counter[bytes] = Counter()
        self._repeats_in_a_row = 0
        self._patience = _MAX_BATCHES_OF_REPEATS * controller._settings.batch
        self._possible = controller._space.count()
        self.repeats = 0

    @property
    def exhausted(self) -> bool:
        """Whether there is no new choice left, or so few that long trying has found none."""
        return len(self._known) >= self._possible or self._repeats_in_a_row >= self._patience

    def take(self, count: int) -> list[Proposal]:
        """Up to `count` choices to evaluate. Fewer means that the next ones must wait for a score."""
        taken: list[Proposal] = []
        while len(taken) < count and not self.exhausted and (self._drawn or self._draw()):
            proposal = self._drawn.popleft()
            if changes := self._repeats_in_a_row // self._controller._settings.batch:
                proposal = self._variation(proposal, changes)
            self._untold += 1
            if not (self._skip_repeats and self._absorb_repeat(proposal)):
                taken.append(proposal)
            elif self._awaited[proposal.row.tobytes()] > self._controller._settings.batch:
                break  # It keeps proposing one that is still running, and will until it hears the score.
        return taken

    def finish(self, evaluation: Scored) -> None:
        times = 1
        if self._skip_repeats:
            key = evaluation.row.tobytes()
            self._known[key], times = evaluation.score, self._awaited.pop(key)
        self._tell(evaluation.row, evaluation.score, times)

    def _draw(self) -> bool:
        """Draw at once what the next update needs, which costs a network about as much as drawing one."""
        count = self._controller._room - (self._untold if self._synchronous else 0)
        if count > 0:
            first = self._controller._proposals
            self._drawn.extend(Proposal(*pair) for pair in enumerate(self._controller._propose(count), first))
        return count > 0

    def _variation(self, proposal: Proposal, changes: int) -> Proposal:
        controller = self._controller
        generator = np.random.default_rng(derive(controller._settings.seed, "variation", proposal.number))
        centre = proposal.row if controller._best_row is None else controller._best_row
        return proposal._replace(row=controller._space.vary(centre, changes, generator))

    def _absorb_repeat(self, proposal: Proposal) -> bool:
        key = proposal.row.tobytes()
        if key in self._known:
            self._repeats_in_a_row += 1
            self._tell(proposal.row, self._known[key], 1)
        else:
            self._awaited[key] += 1
            if self._awaited[key] == 1:
                self._repeats_in_a_row = 0
                return False
        self.repeats += 1
        return True

    def _tell(self, row: np.ndarray, score: float, times: int) -> None:
        updates = self._controller.updates
        self._untold -= times
        self._controller._learn([row] * times, [score] * times)
        if self._controller.updates != updates:
            self._drawn.clear()
