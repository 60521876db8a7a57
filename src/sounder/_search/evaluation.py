"""Calling the user's function on workers, so that whatever happens to a call becomes a `Scored`."""

import functools
import math
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from sounder._search.scores import read_score, read_scores
from sounder._search.spaces import Space
from sounder._workers.pool import Lost, Pool
from sounder._workers.watch import watch
from sounder.errors import ConfigError, WorkerError

_MAX_ERROR_LENGTH = 10_000


class Proposal(NamedTuple):
    number: int
    """Its place among all that the controller has proposed."""
    row: np.ndarray


class Scored(NamedTuple):
    proposal: int
    row: np.ndarray
    score: float
    """NaN if it failed."""
    seconds: float
    error: str | None


class Scorer:
    """The object that lives in a worker."""

    def __init__(self, function: Callable[[Any], Any], space: Space, batched: bool) -> None:
        self._function, self._space, self._batched = function, space, batched

    def score(self, rows: np.ndarray) -> tuple[list[float] | str, float]:
        """A score for each row, or why there are none, and the seconds that it took."""
        start = time.perf_counter()
        return self._call(self._space.decode(rows)), time.perf_counter() - start

    def _call(self, choices: Any) -> list[float] | str:
        try:
            with watch:
                value = self._function(choices if self._batched else choices[0])
        except (Exception, SystemExit) as error:
            own_frames = error.__traceback__ and error.__traceback__.tb_next
            return "".join(traceback.format_exception(type(error), error, own_frames))[-_MAX_ERROR_LENGTH:]
        if value is None:
            return "The function returned None. It must return the score."
        try:
            return read_scores(value, len(choices)).tolist() if self._batched else [read_score(value)]
        except ConfigError as error:
            return str(error)

    def close(self) -> None:
        pass


class Evaluators:
    """The workers of a pool, each with at most one call, so that no choice waits behind a slow one."""

    def __init__(
        self, pool: Pool, size: int, function: Callable[[Any], Any], space: Space, batched: bool
    ) -> None:
        self._pool = pool
        self._factory = functools.partial(Scorer, function, space, batched)
        self._calls: dict[int, tuple[Sequence[Proposal], float]] = {}
        self._idle: list[int] = []
        self.running = 0
        """Evaluations that have been sent and have not come back."""
        for rank in range(size):
            self._start(rank)

    @property
    def idle(self) -> bool:
        """Whether a worker is free. Raises if none is left."""
        if not self._idle and not self._calls:
            raise WorkerError("There is no longer room for any worker. Restore the cluster, and resume.")
        return bool(self._idle)

    def send(self, proposals: Sequence[Proposal]) -> None:
        rank = self._idle.pop()
        self._pool.submit(rank, "score", np.array([proposal.row for proposal in proposals]))
        self._calls[rank] = (proposals, time.perf_counter())
        self.running += len(proposals)

    def collect(self, timeout: float) -> list[Scored]:
        """The evaluations of the next call to end; none if that takes more than `timeout` seconds."""
        event = self._pool.receive(timeout)
        if event is None:
            return []
        proposals, sent = self._calls.pop(event.rank, ((), 0.0))
        self.running -= len(proposals)
        if isinstance(event, Lost):
            outcome, seconds = f"The worker {event.reason}", time.perf_counter() - sent
            if not proposals:
                self._idle.remove(event.rank)
            self._start(event.rank)
        else:
            outcome, seconds = event.value
            self._idle.append(event.rank)
        evaluations = []
        for index, (number, row) in enumerate(proposals):
            score, error = (math.nan, outcome) if isinstance(outcome, str) else (outcome[index], None)
            if error is None and not math.isfinite(score):
                score, error = math.nan, f"The function returned {score}."
            evaluations.append(Scored(number, row, score, seconds / len(proposals), error))
        return evaluations

    def _start(self, rank: int) -> None:
        if self._pool.start(rank, self._factory):
            self._idle.append(rank)
