"""The schemes of algorithms that draw their minibatches from a source: with actors, or with no environment at all."""

from time import perf_counter

from sounder._config.schedules import Progress
from sounder._data.batch import Batch
from sounder._schemes.actor import Collected
from sounder._schemes.actor_learner import ActorLearner
from sounder._schemes.base import CentralScheme
from sounder._schemes.job import Job


class Replaying(ActorLearner):
    """Actors and a learner, with a replay buffer between them.

    The learner takes a rollout only when it has made the updates that the last one called for, and actors wait when
    their buffers are full. So the ratio of updates to steps holds, whatever their speeds.
    """

    def note_rollout(self, rank: int, collected: Collected, samples: int | None = None) -> None:
        super().note_rollout(rank, collected, samples)
        for policy in self.policies if collected.sentences else ():
            if source := policy.state.algorithm.source:
                source.hear(collected.sentences)


class Offline(CentralScheme):
    """A learner with no workers. An update gets a batch with no valid step, and the run's steps are gradient steps."""

    @classmethod
    def slot_widths(cls, job: Job, rank: int) -> list[int]:
        return []

    def start(self, carry_on: bool = False) -> None:
        self._nothing = self.job.network.blank_batch(1, 1)

    def advance(self, progress: Progress, steps_left: float) -> list[Batch]:
        started, state, (engine, learner) = perf_counter(), self.state, self._learners[0]
        with engine.updating():
            learner._learn(self._nothing, progress, on_policy=False)
        state.count(self.job.algorithm.rollout, updates=1)
        state.metrics.totals["time_learner"] += perf_counter() - started
        return [self._nothing]
