"""The candidates' scores, and the best agent so far."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sounder._agent.policy import Policy
from sounder._auto import allocation
from sounder._auto.candidate import Candidate
from sounder._auto.field import Field
from sounder._auto.judge import Judge, Score
from sounder._config.measure import EVAL_TOTAL, EVAL_TOTAL_HIGH, Measure
from sounder._rollout.outcomes import Evaluation
from sounder._training import saved_state
from sounder._training.saved_policies import SavedPolicies

_FOR_A_SCORE, _FOR_THE_PLAY_OFF, _FOR_THE_FRESH_SCORE = 0.005, 0.03, 0.2
"""The shares of the budget that these may take, unless the fewest episodes take more."""
_DEAR, _PATIENCE = 0.02, 0.15
"""The shares of the budget at which an episode is dear, and at which one is taken never to end."""
_MOST_EPISODES = 100


@dataclass(frozen=True)
class Snapshot:
    """A candidate's policies after so many of its `steps`, with their `rank` as a `Score` has it.

    Under limits they are the best that it has accepted, with the `bounds` that showed it, if it has any.
    """

    candidate: Candidate
    policies: list[Policy]
    steps: int
    rank: tuple[float, float] = -math.inf, -math.inf
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    bounds: Mapping[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, candidate: Candidate) -> "Snapshot":
        trainer = candidate.trainer
        row = trainer.accepted.row if trainer.accepted else {"steps": trainer.steps}
        bounds = {name: high for name, high in row.items() if name.startswith(EVAL_TOTAL_HIGH)}
        return cls(candidate, [policy.copy() for policy in trainer.deployed()], row["steps"], bounds=bounds)

    def scored(self, score: Score) -> "Snapshot":
        return dataclasses.replace(self, rank=score.rank, columns=score.columns)

    def to_saved(self) -> SavedPolicies:
        teams = [spec.agents for spec in self.candidate.trainer.plan.policies]
        return SavedPolicies(teams, [policy.to_saved() for policy in self.policies])


class Standings:
    """Scores compare only while the environment, the measure and the cap on an episode stay as they were."""

    def __init__(self, field: Field) -> None:
        self._field, first = field, field.running[0]
        self._judge = Judge(first.trainer, _PATIENCE * field.most_steps)
        self.best = Snapshot.of(first)
        self.evaluation: Evaluation | None = None
        """The best agent's score on fresh episodes, once the run is over."""
        self._is_stale = self._is_decided = False

    @property
    def measure(self) -> Measure:
        """What the candidates are now judged by."""
        return self._judge.measure

    @property
    def best_value(self) -> float | None:
        """The best agent's value of the run's measure."""
        return self._judge.measure.sign * self.best.rank[0] if math.isfinite(self.best.rank[0]) else None

    def score(self, candidate: Candidate) -> Score:
        """Score a candidate as it now is."""
        self._renew(but=candidate)
        return self._score(candidate)

    def reopen(self) -> None:
        """Note that the run goes on. Scores that no longer compare are renewed before they can be saved."""
        self._renew(but=None)
        self._is_decided = False

    def conclude(self, episodes: int) -> None:
        """Hold a play-off, since the best score so far is also the luckiest. Then score its winner afresh."""
        self._renew(but=None)
        if not self._is_decided:
            for each in self._field.running:
                if each.trainer.accepted:  # That may have come after its last score.
                    self._score(each)
            self.best, self._is_decided = self._play_off(), True
        if (cost := self.best.candidate.episode_cost) and cost[1]:
            episodes = int(max(1, min(episodes, _FOR_THE_FRESH_SCORE * self._field.budget.seconds / cost[1])))
        fresh = self._play(self.best, "fresh", episodes, self._opponents()[:1])
        self.evaluation = fresh.evaluation
        self.best = dataclasses.replace(self.best, columns={**fresh.columns, **self.best.bounds})

    def settle_for_the_latest(self) -> None:
        """If the run ends before anyone has a score, take the agent that has had most."""
        if not self.best.columns:
            curves = self._field.curves()
            self.best = Snapshot.of(self._field.candidates[max(curves, key=lambda name: curves[name].spent)])

    def verdict(self) -> str | None:
        """Return the line that says what won, once the run is over."""
        if not self.evaluation:
            return None
        column, budget = self._judge.measure.column, self._field.budget
        shares = {name: budget.share(each.spent) for name, each in self._field.candidates.items()}
        parts = [f"{name} {share / (sum(shares.values()) or 1):.0%}" for name, share in shares.items()]
        score = str(self.evaluation).replace(" episode", " fresh episode", 1)
        score += " against random play" if self._opponents() else ""
        value = self.best.columns.get(column) if self._judge.by_episodes else self.best_value
        if column != "eval_return" and value is not None:
            score = f"{column} {value:,.4g} and {score}"
        for name, limit in self.best.candidate.trainer.plan.measure.limits:
            score += (
                f", and {self.best.columns[EVAL_TOTAL + name]:,.4g} of {name!r} for a limit of {limit:,.4g}"
            )
        if not self.best.candidate.trainer.plan.measure.keeps_limits(self.best.bounds):
            score += ", though it was not shown to keep the limits"
        return f"{self.best.candidate.name} won, with {score}. The budget went to {', '.join(parts)}."

    def to_saved(self) -> dict[str, Any]:
        best = self.best
        return {
            "best": {"name": best.candidate.name, "steps": best.steps, "columns": dict(best.columns)},
            "bounds": dict(best.bounds),
            "rank": [x if math.isfinite(x) else None for x in best.rank],
            "measure": self._measure(),
            "cap": self._judge.cap,
            "is_decided": self._is_decided,
        }

    def restore(self, saved: Mapping[str, Any], policies: SavedPolicies) -> None:
        best = saved["best"]
        candidate = self._field.candidates[best["name"]]
        first, second = (-math.inf if x is None else float(x) for x in saved["rank"])
        earlier = saved_state.earlier_policies(policies, candidate.trainer.policies)
        self.best = Snapshot(
            candidate, earlier, int(best["steps"]), (first, second), best["columns"], saved["bounds"]
        )
        self._judge.cap, self._is_decided = int(saved["cap"]), bool(saved["is_decided"])
        self._judge.follow([each.trainer for each in self._field.candidates.values()])
        self._is_stale = saved["measure"] != self._measure()

    def note_changes(self, candidate: Candidate) -> None:
        """If a candidate has seen the environment for evaluation change, what was shown in the old one is void."""
        if candidate.trainer.log.env_changes.evaluation_changed:
            self._is_stale, self.best = True, dataclasses.replace(self.best, bounds={})
            for each in self._field.candidates.values():
                each.trainer.accepted = None

    def _measure(self) -> list[Any]:
        return [*self._judge.measure[:2], self._field.running[0].trainer.plan.options.limits]

    def _renew(self, but: Candidate | None) -> None:
        """If the scores so far no longer compare, score the best agent and every candidate `but` one anew."""
        candidates = self._field.candidates.values()
        logs = [each.trainer.log for each in candidates]
        for each in candidates:
            self.note_changes(each)
        outgrown = self._judge.allow(max(max(log.lengths, default=0) for log in logs))
        self._is_stale |= self._judge.follow([each.trainer for each in candidates])
        if not (outgrown or self._is_stale):
            return
        self._is_stale = self._is_decided = False
        for each in candidates:
            each.points, each.trainer.log.env_changes.evaluation_changed = [], False
        if self.best.columns and self._judge.by_episodes:
            count = self._affordable(self.best.candidate, _FOR_A_SCORE)
            self.best = self.best.scored(self._play(self.best, "eval", count, self._opponents()))
        else:
            self.best = dataclasses.replace(self.best, rank=Snapshot.rank)
        for each in self._field.running:
            if each is not but and each.has_learnt:
                self._score(each)

    def _score(self, candidate: Candidate) -> Score:
        latest, opponents = Snapshot.of(candidate), self._opponents()
        score = self._play(latest, "eval", self._affordable(candidate, _FOR_A_SCORE), opponents)
        if score.value is not None:
            candidate.points.append((candidate.spent, score.value))
        # Opponents improve, so a score against them does not keep.
        if score.rank >= self.best.rank or (opponents and candidate is self.best.candidate):
            self.best = latest.scored(score)
        return score

    def _play_off(self) -> Snapshot:
        """Return the winner among the best so far, and the latest agents of the leader and of whoever had most."""
        field, best, curves = self._field, self.best, self._field.curves()
        names = allocation.leader(curves, field.done), max(curves, key=lambda name: curves[name].spent)
        finalists = [Snapshot.of(field.candidates[name]) for name in dict.fromkeys(names)]
        if not best.columns:
            return finalists[0]
        finalists = [
            each for each in finalists if (each.candidate, each.steps) != (best.candidate, best.steps)
        ]
        finalists.append(best)
        count = min(
            self._affordable(each.candidate, _FOR_THE_PLAY_OFF / len(finalists)) for each in finalists
        )
        if len(finalists) == 1 or count < 2 or not self._judge.by_episodes:
            return best
        scores = [self._play(each, "play-off", count, self._opponents()) for each in finalists]
        return max(map(Snapshot.scored, finalists, scores), key=lambda each: each.rank)

    def _play(self, snapshot: Snapshot, series: str, episodes: int, opponents: list[Any]) -> Score:
        candidate = snapshot.candidate
        score = self._judge.score(candidate.trainer, snapshot.policies, series, episodes, opponents)
        if not candidate.trainer.plan.measure.keeps_limits(snapshot.bounds):
            score = score._replace(value=None)
        played = len(score.evaluation.returns)
        candidate.episode_cost = score.cost.steps / played, score.cost.seconds / played
        return score

    def _affordable(self, candidate: Candidate, share: float) -> int:
        """Return how many episodes a share of the budget buys, if they are as long as the candidate's last.

        One episode says little, so there are two unless even one is dear.
        """
        if candidate.episode_cost is None:
            return 1
        (steps, seconds), budget = candidate.episode_cost, self._field.budget
        each = max(steps / budget.steps, seconds / budget.seconds, 1e-12)
        return int(min(max(share / each, 1 if each > _DEAR else 2), _MOST_EPISODES))

    def _opponents(self) -> list[Any]:
        """Return random play and each candidate's latest agents if the learners play each other, and else nobody."""
        trainers = [each.trainer for each in self._field.running]
        mapping = trainers[0].plan.mapping
        if not mapping.is_game or sum(map(len, mapping.policies.values())) < 2:
            return []
        rows = (row for trainer in trainers for row in trainer.log.rows[:10] or [trainer.log.row((), {})])
        if not (mapping.self_play or any((row.get("opposed") or 0) > 0.5 for row in rows)):
            return []
        return [None, *(each.policies.players(each.policies.live()).by_agent for each in trainers)]
