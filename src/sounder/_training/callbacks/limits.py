"""Evaluating a run with limits: steering its multipliers, and keeping the best agent that is within them."""

import math
import statistics
import sys
import time
from collections.abc import Mapping
from typing import Any

from sounder._config.measure import ENV_CHANGES, EVAL_TOTAL_HIGH, TOTAL, Measure
from sounder._health import limits as findings
from sounder._health.findings import Finding
from sounder._health.history import times_differ
from sounder._learning.multipliers import Multiplier
from sounder._rollout.mapping import RANDOM, Players
from sounder._rollout.outcomes import Evaluation
from sounder._seeding import derive
from sounder._training import saved_state
from sounder._training.limit_test import MOST_EPISODES, LimitTest
from sounder._training.saved_policies import read_saved
from sounder._training.scoring import columns_of, evaluator_for
from sounder._training.trainer import Accepted, Callback, Trainer
from sounder.errors import ConfigError, EnvError

_EVALUATIONS, _MOST_STEPS_APART = 25, 100_000
_FOR_AN_EVALUATION, _FEWEST_EPISODES = 0.04, 2
"""An evaluation takes this share of the steps since the last, unless it goes on as a test."""
_FOR_A_TEST = 0.1
"""The share of the run's steps that a test can afford."""
_REST_IN_TESTS, _LONGEST_REST = 12, 1 / 3
"""After a test, training takes so many times its steps before the next, or else this share of what is left."""
_GROWTH_OF_A_CRASH = 2
_OUTDATED = -sys.float_info.max


class Limits(Callback):
    """Every evaluation has episodes of its own, so that no agent is chosen for suiting a few starts."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._measure, self._limits = trainer.plan.measure, dict(trainer.plan.measure.limits)
        self._evaluated_at = self._next_test = self._log.progress
        self._tested_at: int | None = None
        self._reported: dict[str, None] = {}
        """The names of the numbers that evaluations have had in their infos."""
        self._has_played_at_random = False
        self._crash: Mapping[str, float] = self._largest()
        """The costs of one step that the tests so far have allowed for."""
        self._restore()
        if trainer.stop_reason and trainer.steps:
            self._require_the_same_limits()

    def prepare(self) -> None:
        self._evaluator = evaluator_for(self._trainer)

    def after_start(self) -> None:
        self._restore()  # Under other limits, the folder has chosen its best again.
        self._forget_if_changed()

    def on_update(self) -> None:
        self._forget_if_changed()
        before, now, every = self._evaluated_at, self._log.progress, self._plan.options.eval_every
        is_due = now.steps // (every or _MOST_STEPS_APART) > before.steps // (every or _MOST_STEPS_APART)
        if not every:
            is_due |= int(now.fraction * _EVALUATIONS) > int(before.fraction * _EVALUATIONS)
        if (is_last := bool(self._trainer.limit_reached())) or is_due:
            self._evaluate(is_last)

    def on_last_update(self) -> None:
        if self._trainer.stop_reason != "target":
            self._evaluate(is_last=True)

    def on_row(self, row: dict[str, Any]) -> None:
        trainer, rows = self._trainer, self._log.rows
        if self._measure.starts_afresh(rows):
            trainer.accepted = None
        if trainer.accepted and self._measure.has_switched(rows):
            anew = self._measure.in_view_of(row).score(trainer.accepted.row)
            trainer.accepted = trainer.accepted._replace(score=_OUTDATED if anew is None else anew)
        score = self._measure.standing(rows, self._plan.settings)
        if score is not None and self._beats_the_best(score):
            trainer.accepted = Accepted([policy.copy() for policy in trainer.policies.live()], score, row)
            trainer.withdraw_findings(findings.NOT_MET)

    def on_finish(self) -> None:
        trainer = self._trainer
        trainer.withdraw_findings(findings.NOT_MET)
        trainer.withdraw_findings(findings.GIVEN_UP)
        if not trainer.accepted:
            self._give_up_the_best()
            trainer.add_finding(findings.limit_not_met(self._limits, self._log.rows))
        elif not self._plan.options.best_by and (finding := self._poor_return(trainer.accepted.row)):
            trainer.add_finding(finding)

    def _poor_return(self, given: dict[str, Any]) -> Finding | None:
        trainer, rows = self._trainer, self._log.rows
        if times_differ(rows, self._plan.options.duration):
            return None
        if finding := findings.return_given_up(self._limits, rows, given):
            return finding
        if trainer.stop_reason == "target" or any(each.code == findings.MISSING for each in trainer.findings):
            return None
        is_same_task = self._plan.eval_source is None and not rows[-1].get(ENV_CHANGES)
        untrained = self._log.first_returns if is_same_task else None
        return findings.nothing_earned(self._limits, rows, given, untrained or [])

    def _evaluate(self, is_last: bool) -> None:
        trainer, now, started = self._trainer, self._log.progress, time.perf_counter()
        if now.steps == self._tested_at:
            return
        self._seed = derive(self._plan.options.seed, "limits", now.steps)
        played = self._play(_FEWEST_EPISODES)
        affordable = (
            _FOR_AN_EVALUATION * (now.steps - self._evaluated_at.steps) / statistics.fmean(played.lengths)
        )
        if (more := min(int(affordable), MOST_EPISODES) - _FEWEST_EPISODES) > 0:
            played = Evaluation.joined([played, self._play(more)])
        test, unmeasured = self._test(played), self._unmeasured()
        if is_last or (self._may_test(played) and test.could_accept(played) and self._is_wanted(played)):
            played, self._tested_at = test.settle(played, self._play, self._is_wanted), now.steps
            self._next_test = now._replace(
                steps=now.steps + _REST_IN_TESTS * sum(played.lengths),
                fraction=now.fraction + _LONGEST_REST * (1 - now.fraction),
            )
        for state in trainer.policies.states:
            for multiplier in Multiplier.of(state.algorithm.scalars, self._limits):
                if multiplier.name not in unmeasured:
                    multiplier.hear(played.totals[multiplier.name], test.most)
                    multiplier.save(state.algorithm.scalars)
        bounds = {EVAL_TOTAL_HIGH + name: x for name, x in test.bounds(played).items() if not unmeasured}
        trainer.scores, self._evaluated_at = columns_of(played, trainer) | bounds, now
        trainer.policies.metrics.totals["time_eval"] += time.perf_counter() - started
        self._look_for_the_costs(is_last, unmeasured)
        has_grown = any(
            cost > _GROWTH_OF_A_CRASH * self._crash.get(name, 0) for name, cost in test.crash.items()
        )
        if has_grown:
            self._crash = test.crash
        if (unmeasured or has_grown) and trainer.accepted:  # It passed before training had met such a cost.
            self._void_the_tests()

    def _play(self, episodes: int, at_random: bool = False) -> Evaluation:
        players = self._trainer.policies.players(self._trainer.policies.live())
        if at_random:
            players = Players({**players.by_agent, **dict.fromkeys(players.scored, RANDOM)}, players.scored)
        self._evaluator.use_seeds(range(self._seed, self._seed + episodes))
        self._seed += episodes
        played = self._evaluator.run(players)
        self._reported |= dict.fromkeys(played.totals)
        played = played.knowing(self._limits)
        for name in self._limits:
            if not all(map(math.isfinite, played.totals[name])):
                raise EnvError(f"In an evaluation, an episode's sum of {name!r} is not finite.")
        return played

    def _test(self, played: Evaluation) -> LimitTest:
        steps, fraction = self._log.progress
        fewest = max(self._plan.options.eval_episodes, _FEWEST_EPISODES)
        affordable = int(_FOR_A_TEST * steps / (fraction or 1) / statistics.fmean(played.lengths))
        worst = {name: max(each.worst for each in self._multipliers(name)) for name in self._limits}
        return LimitTest.planned(self._limits, worst, self._largest(), fewest, affordable)

    def _largest(self) -> dict[str, float]:
        """Return the largest cost that a step of training has had."""
        return {name: max(each.largest for each in self._multipliers(name)) for name in self._limits}

    def _unmeasured(self) -> list[str]:
        """Return the costs that training has had and that another environment for evaluation seems to lack."""
        if self._plan.eval_source is None:
            return []
        absent = [name for name, cost in self._largest().items() if cost and name not in self._reported]
        if absent and not self._has_played_at_random:  # The agent may just be avoiding them.
            self._play(self._plan.options.eval_episodes, at_random=True)
            self._has_played_at_random = True
        return [name for name in absent if name not in self._reported]

    def _multipliers(self, name: str) -> list[Multiplier]:
        limit, states = {name: self._limits[name]}, self._trainer.policies.states
        return [each for state in states for each in Multiplier.of(state.algorithm.scalars, limit)]

    def _may_test(self, played: Evaluation) -> bool:
        now, due, target = self._log.progress, self._next_test, self._plan.options.target
        is_rested = now.steps >= due.steps or now.fraction >= due.fraction > 0
        return is_rested or (target is not None and played.mean >= target)

    def _is_wanted(self, played: Evaluation) -> bool:
        """Return whether the agent would be the best. A measure that training logs may have no value just now."""
        row = self._log.row((), columns_of(played, self._trainer))
        score = self._measure.in_view_of(*self._log.rows[-1:]).with_ties(row, self._log.rows)
        return score is None or self._beats_the_best(score)

    def _beats_the_best(self, score: float) -> bool:
        return not self._trainer.accepted or score >= self._trainer.accepted.score

    def _restore(self) -> None:
        trainer, folder = self._trainer, self._plan.config.folder
        trainer.accepted, rows = None, {row["steps"]: row for row in self._log.rows}
        best = folder.best() if folder and rows else None
        row = rows.get(best["steps"], {}) if best and best["score"] > _OUTDATED else {}
        if folder and best and self._measure.keeps_limits(row):
            policies = saved_state.earlier_policies(read_saved(folder.path, best["steps"]), trainer.policies)
            trainer.accepted = Accepted(policies, best["score"], row)

    def _require_the_same_limits(self) -> None:
        folder = self._plan.config.folder
        if folder and Measure.of(folder.config()).limits != self._measure.limits:
            raise ConfigError(
                f"The run in {folder.path} has spent its budget, so it cannot learn to keep other limits. "
                "Raise steps or seconds as well."
            )

    def _forget_if_changed(self) -> None:
        """What was shown in one environment does not hold in another."""
        if self._log.env_changes.evaluation_changed:
            self._log.env_changes.evaluation_changed = False
            self._void_the_tests()

    def _void_the_tests(self) -> None:
        self._trainer.accepted = None
        for row in self._log.rows:
            for name in self._limits:
                row.pop(EVAL_TOTAL_HIGH + name, None)
        self._give_up_the_best()

    def _give_up_the_best(self) -> None:
        """Have the folder give its latest checkpoint, until an agent is accepted."""
        if (folder := self._plan.config.folder) and folder.best():
            self._log.best_score = _OUTDATED
            folder.write_best(folder.checkpoint_steps()[-1], _OUTDATED)

    def _has_trained_on(self, name: str) -> bool:
        """Return whether this run's training has had the cost. Its `largest` may have come with `init`."""
        is_recent = any(each.size for each in self._multipliers(name))
        return is_recent or any(row.get(TOTAL + name) for row in self._log.rows)

    def _look_for_the_costs(self, is_last: bool, unmeasured: list[str]) -> None:
        absent = [name for name in self._limits if not (name in self._reported or self._has_trained_on(name))]
        finding = findings.cost_missing(absent[0], list(self._reported), is_last) if absent else None
        if unmeasured:
            finding = findings.cost_missing_from_evaluation(unmeasured[0])
        if not finding:
            self._trainer.withdraw_findings(findings.MISSING)
        elif all(each.code != finding.code for each in self._trainer.findings):
            self._trainer.add_finding(finding)
