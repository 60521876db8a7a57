"""Workers collect under one version of the weights, and then the caller's process updates it."""

import time
from typing import Any

from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._schemes.actor import Collected
from sounder._schemes.base import CentralScheme
from sounder._schemes.overflow import Overflow
from sounder._workers.pool import Lost, Reply

_GRACE = 0.05
"""Once a quorum has arrived, the others get this share of the time it took: a healthy worker is not far behind."""


class Synchronous(CentralScheme):
    def start(self, carry_on: bool = False) -> None:
        super().start(carry_on)
        self.pool.keep_in_step()

    def advance(self, progress: Progress, steps_left: float) -> list[Batch]:
        self.publish(progress)
        return self.learn([(rank, 0) for rank in self._collect()], progress)

    def quorum(self, among: int) -> int:
        return min(self.job.algorithm._parallelism().quorum or among, among)

    def drop(self, reply: Reply) -> None:
        """Count an answer that came too late."""
        if isinstance(reply.value, Collected):
            self.note_rollout(reply.rank, reply.value)
            self.state.metrics.totals["dropped_rollouts"] += 1
        else:
            self.state.metrics.totals["dropped_gradients"] += 1

    def _collect(self) -> list[int]:
        """Return the workers whose slots hold a rollout of the current weights."""
        supervisor, started, deadline = self.supervisor, time.monotonic(), None
        asked: set[int] = set()
        arrived: dict[int, Any] = {}
        late: set[int] = set()
        while len(arrived) < len(asked) or len(arrived) < self.quorum(len(supervisor.pending)):
            quorum = self.quorum(len(supervisor.pending))
            for rank, pending in supervisor.pending.items():
                # A worker that set out in mid-collection would be late again, so it waits unless it is needed.
                if not pending and rank not in asked and (rank not in late or len(asked) < quorum):
                    asked.add(rank)
                    self.ask_for_rollout(rank, 0)
            if deadline is None and len(arrived) >= quorum:
                deadline = (now := time.monotonic()) + _GRACE * (now - started)
            event = supervisor.receive(deadline, overflows=True)
            if event is None:
                break
            if isinstance(event, Lost):
                asked.discard(event.rank)
                arrived.pop(event.rank, None)
                deadline = None
            elif event.rank in asked:
                arrived[event.rank] = event.value
            elif isinstance(event.value, Overflow):
                raise event.value.outgrown
            else:
                self.drop(event)
                if isinstance(event.value, Collected):
                    late.add(event.rank)
        if overflows := [arrived[rank] for rank in sorted(arrived) if isinstance(arrived[rank], Overflow)]:
            raise min(overflows, key=lambda each: each.moment).outgrown  # Whatever the number of workers.
        for rank in sorted(arrived):
            self.note_rollout(rank, arrived[rank])
        return sorted(arrived)
