"""Scoring candidates by the run's measure, on the same episodes."""

import contextlib
import math
import statistics
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sounder._agent.policy import Policy
from sounder._config.measure import EVAL_RATE, OF_EPISODES, RATE, Measure
from sounder._rollout.mapping import RANDOM, Players
from sounder._rollout.outcomes import MAX_STEPS, Evaluation
from sounder._seeding import derive
from sounder._training.scoring import columns_of, evaluator_for
from sounder._training.spent import Spent
from sounder._training.trainer import Trainer
from sounder.errors import EnvError

_LENGTH = "eval_length"
_ON_THE_SAME_EPISODES = {
    "return_mean": "eval_return",
    "rating": "eval_return",
    "return_std": "eval_return_std",
    "length_mean": _LENGTH,
    RATE: EVAL_RATE,
}
"""The column of an evaluation that stands for one of training, which explores and has episodes of its own."""
_SHORTEST_CAP = 2000


class Score(NamedTuple):
    """`value` is the measure, signed so that higher is better. It is None if the episodes did not show it."""

    value: float | None
    evaluation: Evaluation
    columns: dict[str, Any]
    cost: Spent

    @property
    def rank(self) -> tuple[float, float]:
        return -math.inf if self.value is None else self.value, self.evaluation.mean


class Judge:
    """All candidates play in the first one's environment for evaluation. An episode is cut after `cap` steps."""

    def __init__(self, trainer: Trainer, patience: float) -> None:
        self._host, self._options, self._evaluator = trainer, trainer.plan.options, evaluator_for(trainer)
        self.cap = int(min(max(patience, _SHORTEST_CAP), MAX_STEPS))
        column, sign, _, timed = trainer.plan.measure
        column = (
            f"eval_{column}" if column.startswith(OF_EPISODES) else _ON_THE_SAME_EPISODES.get(column, column)
        )
        self.measure = self._first_measure = Measure(column, sign, timed=timed)
        self.by_episodes = self.measure.needs_evaluation or column == _LENGTH
        """Whether the measure comes from these episodes, and not from what training logs."""

    def allow(self, length: int) -> bool:
        """Raise the cap if an episode of training was longer, and return whether it rose."""
        if outgrown := self.cap < min(length, MAX_STEPS):
            self.cap = min(2 * length, MAX_STEPS)
        return outgrown

    def follow(self, trainers: Sequence[Trainer]) -> bool:
        """Take the measure that the candidates' episodes call for, and return whether it is a new one."""
        before = self.measure
        self.measure = self._first_measure.in_view_of(*(each.log.rate_columns for each in trainers))
        return self.measure != before

    def score(
        self,
        trainer: Trainer,
        policies: Sequence[Policy],
        series: str,
        episodes: int,
        opponents: Sequence[Mapping[Any, Any] | None] = (),
    ) -> Score:
        """Play the first episodes of a named `series`, with policies that stand in for the trainer's.

        With `opponents`, each agent plays by itself against each of them in turn. None among them is random play.
        """
        started, players = time.perf_counter(), trainer.policies.players(policies)
        matches = [_alone(players, name, others) for others in opponents for name in players.scored] or [
            players
        ]
        first = derive(self._options.seed, series)
        seeds = range(first, first + max(min(2, episodes), episodes // len(matches)))
        evaluation = Evaluation.joined(
            [self._play(match, seeds, self._options.max_restarts) for match in matches]
        )
        columns = columns_of(evaluation, trainer) | {_LENGTH: statistics.fmean(evaluation.lengths)}
        if self.by_episodes:
            value = self.measure.score(columns)
        else:
            latest = self.measure.last_value([*trainer.log.rows, trainer.log.row((), {})])
            value = self.measure.score({self.measure.column: latest})
        cost = Spent(sum(evaluation.lengths), time.perf_counter() - started)
        return Score(value if value is not None and math.isfinite(value) else None, evaluation, columns, cost)

    def _play(self, players: Players, seeds: range, restarts: int) -> Evaluation:
        """If the environment fails and may be restarted, play in a new one, half of the episodes at a time."""
        try:
            self._evaluator.use_seeds(seeds)
            return self._evaluator.run(players, max_steps=self.cap)
        except EnvError:
            if self._options.on_env_error != "restart" or restarts < 1:
                raise
        with contextlib.suppress(EnvError):
            self._evaluator.close()
        self._evaluator = evaluator_for(self._host)
        if len(seeds) == 1:
            return self._play(players, seeds, restarts - 1)
        halves = seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]
        return Evaluation.joined([self._play(players, half, restarts) for half in halves])


def _alone(players: Players, name: Any, others: Mapping[Any, Any] | None) -> Players:
    """Return the players with only this one of the learners in its seat."""
    replaced = {each: others[each] if others else RANDOM for each in players.scored if each != name}
    return Players({**players.by_agent, **replaced}, [name])
