"""Supervision: a lost worker is replaced with new seeds and counted, up to a limit."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sounder._schemes.overflow import Overflow
from sounder._workers.block import Block
from sounder._workers.pool import Lost, Pool, Reply, pack_factory
from sounder.errors import WorkerError

_PATIENCE_SECONDS = 0.2


class Listener(Protocol):
    """The training loop, as a scheme sees it."""

    def waiting(self) -> None:
        """Hear, now and then, that no worker has answered yet. Raising ends the wait."""

    def lost(self, rank: int, reason: str, replaced: bool) -> None: ...


class Supervisor:
    """`factory(rank, restarts)` gives the factory of a worker. `pending` counts each live one's open calls."""

    def __init__(
        self,
        pool: Pool,
        factory: Callable[[int, int], Callable[[], Any]],
        max_restarts: int,
        listener: Listener,
    ) -> None:
        self.pending: dict[int, int] = {}
        self._pool, self._factory, self._max_restarts, self._listener = pool, factory, max_restarts, listener
        self._restarts = 0
        # Silence is measured on a clock that runs only while the caller listens.
        self._listened = self._longest_wait = 0.0
        self._awaited_since: dict[int, float] = {}

    def start(self, size: int, carry_on: bool = False) -> None:
        """Start the workers, and return when each is ready, so that start-up does not count as training.

        To `carry_on`, the pool must have the idle workers of an earlier scheme.
        """
        for rank in range(size):
            factory, self.pending[rank] = self._factory(rank, 0), 0
            if carry_on:
                self.submit(rank, "carry_on", factory if self._pool.in_process else pack_factory(factory))
            else:
                self._pool.start(rank, factory)
                self.submit(rank, "ready")
        while any(self.pending.values()):
            if isinstance(event := self.receive(), Lost) and event.rank in self.pending:
                self.submit(event.rank, "ready")
        self._longest_wait = 0.0

    def drain(self) -> None:
        """Wait until every worker is idle, and drop their answers."""
        while any(self.pending.values()):
            self.receive(overflows=True)

    def submit(
        self, rank: int, method: str, *args: Any, send: Sequence[Block] = (), fetch: Sequence[Block] = ()
    ) -> None:
        if not self.pending[rank]:
            self._awaited_since[rank] = self._listened
        self.pending[rank] += 1
        self._pool.submit(rank, method, *args, send=send, fetch=fetch)

    def receive(self, deadline: float | None = None, overflows: bool = False) -> Reply | Lost | None:
        """Return the next event, or None at the monotonic deadline. A lost worker's successor has no open calls.

        An `Overflow` is raised as `Outgrown`, unless the caller takes `overflows`.
        """
        while True:
            left = _PATIENCE_SECONDS if deadline is None else max(0.0, deadline - time.monotonic())
            started = time.monotonic()
            event = self._pool.receive(min(left, _PATIENCE_SECONDS))
            self._listened += time.monotonic() - started
            if isinstance(event, Reply):
                self._longest_wait = max(self._longest_wait, self._listened - self._awaited_since[event.rank])
                self._awaited_since[event.rank] = self._listened
                self.pending[event.rank] -= 1
                if isinstance(event.value, Overflow) and not overflows:
                    raise event.value.outgrown
            elif event is not None:
                self._replace(event)
            elif deadline is None or left > _PATIENCE_SECONDS:
                self._listener.waiting()
                continue
            return event

    def longest_silence(self) -> tuple[int, float, float]:
        """Return the worker that has owed an answer longest, for how long, and the longest wait before now."""
        owing = [(self._awaited_since[rank], rank) for rank, calls in self.pending.items() if calls]
        since, rank = min(owing, default=(self._listened, 0))
        return rank, self._listened - since, self._longest_wait

    def _replace(self, lost: Lost) -> None:
        self._restarts += 1
        if self._restarts > self._max_restarts:
            raise WorkerError(
                f"Worker {lost.rank} {lost.reason.rstrip()}\nWorkers lost: {self._restarts}; max_restarts is "
                f"{self._max_restarts}. To debug, use workers=1 and no step_timeout."
            )
        replaced = self._pool.start(lost.rank, self._factory(lost.rank, self._restarts))
        self.pending[lost.rank] = 0
        if not replaced:
            del self.pending[lost.rank]
        self._listener.lost(lost.rank, lost.reason, replaced)
        if not self.pending:
            raise WorkerError(
                f"Worker {lost.rank} {lost.reason.rstrip()}\nIt was the last, and there is no room for another."
            )
