"""The candidates' scores, and the best agent so far."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sounder._agent.policy import Policy
from sounder._auto import allocation
from sounder._auto.budget import Budget
from sounder._auto.candidate import Candidate
from sounder._auto.judge import Judge, Score
from sounder._rollout.outcomes import Evaluation
from sounder._training import saved_state
from sounder._training.saved_policies import SavedPolicies

_FOR_A_SCORE, _FOR_THE_PLAY_OFF = 0.005, 0.03
"""The shares of the budget that these may take, unless the fewest episodes take more."""
_FEWEST_EPISODES, _MOST_EPISODES = 2, 100


@dataclass(frozen=True)
class Snapshot:
    """A candidate's policies after so many of its `steps`, with their `rank` as a `Score` has it."""

    candidate: Candidate
    policies: list[Policy]
    steps: int
    rank: tuple[float, float] = -math.inf, -math.inf
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, candidate: Candidate) -> "Snapshot":
        trainer = candidate.trainer
        return cls(candidate, [policy.copy() for policy in trainer.policies.live()], trainer.steps)

    def scored(self, score: Score) -> "Snapshot":
        return dataclasses.replace(self, rank=score.rank, columns=score.columns)

    def to_saved(self) -> SavedPolicies:
        teams = [spec.agents for spec in self.candidate.trainer.plan.policies]
        return SavedPolicies(teams, [policy.to_saved() for policy in self.policies])


class Standings:
    """`candidates` grows as the contest starts more. `budget` gives the run's budget as it now stands."""

    def __init__(
        self, judge: Judge, candidates: Mapping[str, Candidate], budget: Callable[[], Budget]
    ) -> None:
        self._judge, self._candidates, self._budget = judge, candidates, budget
        self.best = Snapshot.of(next(iter(candidates.values())))
        self.evaluation: Evaluation | None = None
        """The best agent's score on fresh episodes, once the run is over."""

    def curves(self) -> dict[str, allocation.Curve]:
        return {each.name: each.curve(self._budget()) for each in self._running()}

    def score(self, candidate: Candidate) -> Score:
        """Score a candidate as it now is. If the environment has changed, the others are scored anew too."""
        if any(each.trainer.log.env_changes.evaluation_changed for each in self._candidates.values()):
            self.best = dataclasses.replace(self.best, rank=Snapshot.rank)
            for each in self._candidates.values():
                each.points, each.trainer.log.env_changes.evaluation_changed = [], False
            for other in self._running():
                if other is not candidate:
                    self._score(other)
        return self._score(candidate)

    def conclude(self, done: float, episodes: int) -> None:
        """Hold a play-off, since the best score so far is also the luckiest. Then score its winner afresh."""
        finalists = self._finalists(done)
        if self._judge.by_episodes and len(finalists) > 1:
            share = _FOR_THE_PLAY_OFF / len(finalists)
            count = min(self._affordable(each.candidate, share) for each in finalists)
            scores = [self._play(each, "play-off", count, self._opponents()) for each in finalists]
            self.best = max(map(Snapshot.scored, finalists, scores), key=lambda each: each.rank)
        elif self._judge.by_episodes:
            self.best = finalists[0]
        fresh = self._play(self.best, "fresh", episodes, self._opponents()[:1])
        self.best, self.evaluation = dataclasses.replace(self.best, columns=fresh.columns), fresh.evaluation

    def verdict(self) -> str:
        """Return the line that says what won."""
        assert self.evaluation
        best, (column, sign), budget = self.best, self._judge.measure, self._budget()
        shares = {name: budget.share(each.spent) for name, each in self._candidates.items()}
        parts = [f"{name} {share / (sum(shares.values()) or 1):.0%}" for name, share in shares.items()]
        score = str(self.evaluation).replace(" episode", " fresh episode", 1)
        score += " against random play" if self._opponents() else ""
        value = best.columns.get(column) if self._judge.by_episodes else sign * best.rank[0]
        if column != "eval_return" and value is not None and math.isfinite(value):
            score = f"{column} {value:,.4g} and {score}"
        return f"{best.candidate.name} won, with {score}. The budget went to {', '.join(parts)}."

    def to_saved(self) -> dict[str, Any]:
        best, fresh = self.best, self.evaluation
        return {
            "points": {name: each.to_saved() for name, each in self._candidates.items()},
            "best": {"name": best.candidate.name, "steps": best.steps, "columns": dict(best.columns)},
            "rank": [x if math.isfinite(x) else None for x in best.rank],
            "evaluation": fresh and dataclasses.asdict(fresh),
        }

    def restore(self, saved: Mapping[str, Any], policies: SavedPolicies) -> None:
        for name, each in self._candidates.items():
            each.restore(saved["points"].get(name, []))
        best = saved["best"]
        candidate = self._candidates[best["name"]]
        first, second = (-math.inf if x is None else float(x) for x in saved["rank"])
        earlier = saved_state.earlier_policies(policies, candidate.trainer.policies)
        self.best = Snapshot(candidate, earlier, int(best["steps"]), (first, second), best["columns"])
        self.evaluation = saved["evaluation"] and Evaluation(**saved["evaluation"])

    def _running(self) -> list[Candidate]:
        return [each for each in self._candidates.values() if not each.failed]

    def _score(self, candidate: Candidate) -> Score:
        latest, opponents = Snapshot.of(candidate), self._opponents()
        score = self._play(latest, "eval", self._affordable(candidate, _FOR_A_SCORE), opponents)
        if score.value is not None:
            candidate.points.append((candidate.spent, score.value))
        # Opponents improve, so a score against them does not keep.
        if score.rank >= self.best.rank or (opponents and candidate is self.best.candidate):
            self.best = latest.scored(score)
        return score

    def _play(self, snapshot: Snapshot, series: str, episodes: int, opponents: list[Any]) -> Score:
        candidate = snapshot.candidate
        score = self._judge.score(candidate.trainer, snapshot.policies, series, episodes, opponents)
        played = len(score.evaluation.returns)
        candidate.episode_cost = score.cost.steps / played, score.cost.seconds / played
        return score

    def _affordable(self, candidate: Candidate, share: float) -> int:
        """Return how many episodes a share of the budget buys, if they are as long as the candidate's last."""
        if candidate.episode_cost is None:
            return _FEWEST_EPISODES
        (steps, seconds), budget = candidate.episode_cost, self._budget()
        each = max(steps / budget.steps, seconds / budget.seconds, 1e-12)
        return min(max(int(share / each), _FEWEST_EPISODES), _MOST_EPISODES)

    def _opponents(self) -> list[Any]:
        """Return random play and each candidate's latest agents if the learners play each other, and else nobody."""
        trainers = [each.trainer for each in self._running()]
        mapping = trainers[0].plan.mapping
        if not mapping.is_game or sum(map(len, mapping.policies.values())) < 2:
            return []
        rows = (row for trainer in trainers for row in trainer.log.rows[:10] or [trainer.log.row((), {})])
        if not (mapping.self_play or any((row.get("opposed") or 0) > 0.5 for row in rows)):
            return []
        return [None, *(each.policies.players(each.policies.live()).by_agent for each in trainers)]

    def _finalists(self, done: float) -> list[Snapshot]:
        """Return the latest agents of the leader and of whoever had most, and the best so far. The first wins a tie."""
        curves, best = self.curves(), self.best
        names = dict.fromkeys(
            [allocation.leader(curves, done), max(curves, key=lambda name: curves[name].spent)]
        )
        latest = [Snapshot.of(self._candidates[name]) for name in names]
        is_new = all((each.candidate, each.steps) != (best.candidate, best.steps) for each in latest)
        return [*latest, best] if is_new and best.rank > Snapshot.rank else latest
