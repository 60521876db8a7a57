"""Actors fill a fixed pool of buffers while the caller's process learns from those that are full."""

from collections import deque

from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._schemes.base import CentralScheme
from sounder._schemes.job import Job
from sounder._workers.pool import Reply


class ActorLearner(CentralScheme):
    """An actor waits only when all of its buffers are full, which bounds both memory and policy lag."""

    def _prepare(self) -> None:
        super()._prepare()
        self.pool.put_caller_first()  # Or actors slow the learner, and then idle while they wait for it.
        job = self.job
        self._buffers = job.algorithm._parallelism().buffers
        self._free = [(rank, slot) for slot in range(self._buffers) for rank in range(job.workers)]
        self._full: deque[tuple[int, int]] = deque()
        envs = job.algorithm._parallelism().envs_per_update or job.envs
        self._rollouts_per_update = max(1, round(envs * job.workers / job.envs))

    @classmethod
    def slot_widths(cls, job: Job, rank: int) -> list[int]:
        return [len(job.columns(rank))] * job.algorithm._parallelism().buffers

    def advance(self, progress: Progress, steps_left: float) -> list[Batch]:
        self.publish(progress)
        supervisor = self.supervisor
        while True:
            for rank, slot in self._free:
                self.ask_for_rollout(rank, slot)
            self._free.clear()
            wanted = min(self._rollouts_per_update, len(supervisor.pending) * self._buffers)
            if len(self._full) >= wanted:
                break
            event = supervisor.receive()
            assert event is not None
            if isinstance(event, Reply):
                self._full.append((event.rank, event.value.slot))
                self.note_rollout(event.rank, event.value)
            else:
                self._full = deque(entry for entry in self._full if entry[0] != event.rank)
                if event.rank in supervisor.pending:
                    self._free = [(event.rank, slot) for slot in range(self._buffers)]
        self._free = [self._full.popleft() for _ in range(wanted)]
        return self.learn(self._free, progress)
