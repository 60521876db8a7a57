"""Actors and a learner, with a replay buffer between them.

The learner takes a rollout only when it has made the updates that the last one called for, and actors wait when
their buffers are full. So the ratio of updates to steps holds, whatever their speeds.
"""

from typing import Any

from sounder._agent.runner import Runner
from sounder._algorithms.lessons import Lessons
from sounder._algorithms.replay_learner import ReplayLearner
from sounder._compiler.engines.optimizer import Lag
from sounder._compiler.objective import TARGET
from sounder._schemes.actor import Collected
from sounder._schemes.actor_learner import ActorLearner
from sounder._schemes.base import TrainedPolicy


class Replaying(ActorLearner):
    def note_rollout(self, rank: int, collected: Collected, samples: int | None = None) -> None:
        super().note_rollout(rank, collected, samples)
        for policy in self.policies if collected.sentences else ():
            if isinstance(lessons := policy.state.algorithm, Lessons):
                lessons.hear(collected.sentences)

    def _lag(self, policy: TrainedPolicy) -> Lag:
        settings: Any = self.job.algorithm
        return Lag(policy.state.algorithm.vectors[TARGET], settings.tau, settings._policy_delay())

    def _learner(self, policy: TrainedPolicy, runner: Runner, seed: int) -> ReplayLearner:
        settings: Any = self.job.algorithm
        state: Any = policy.state.algorithm
        return ReplayLearner(
            settings, runner, state, policy.state.metrics, seed, policy.slots[0][0].rewards.size
        )
