"""Filling a batch for each learning policy from games, and keeping the score."""

import statistics
from collections.abc import Sequence
from time import perf_counter
from typing import Protocol

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import Batch
from sounder._data.metrics import AGENT_EPISODES, Metrics, of_policy
from sounder._envs import infos
from sounder._envs.games import Games
from sounder._envs.turns import Turn
from sounder._rollout.mapping import PolicyMapping
from sounder._rollout.recording_desk import RecordingDesk
from sounder._rollout.table import Table, fixed_desk
from sounder._seeding import derive

_PATIENCE = 8
"""A rollout ends after this many steps for each that its agents could take, even if the learners seldom get a turn."""


class Versions(Protocol):
    def draw(self, rng: np.random.Generator) -> tuple[list[Runner], float]:
        """An earlier version of each policy, and their rating."""


class GameCollector:
    """`runners` are those of the cast's policies. Under self-play, `versions` has their earlier ones."""

    def __init__(
        self,
        games: Games,
        cast: PolicyMapping,
        runners: Sequence[Runner],
        critics: Sequence[Runner],
        for_replay: bool,
        versions: Versions | None,
    ) -> None:
        self._games, self._cast, self._versions = games, cast, versions
        pairs = zip(cast.policies.values(), runners, critics, strict=True)
        self._desks = [
            RecordingDesk(games, places, runner, critic, for_replay) for places, runner, critic in pairs
        ]
        fixed = [
            fixed_desk(games, place, player, deterministic=False) for place, player in cast.fixed.items()
        ]
        self._table = Table(games, [*self._desks, *fixed])
        self._learners = [place for places in cast.policies.values() for place in places]
        # With several policies, each is a side. Otherwise each agent is.
        self._sides = list(cast.policies.values()) if len(runners) > 1 else [[p] for p in self._learners]
        self._rngs = [
            np.random.default_rng(derive(games.placement.seed, "rivals", n)) for n in games.placement.indices
        ]
        self._matches: list[tuple[list[int], float] | None] = [None] * len(games.games)
        """The side that the latest version plays, and the rating of the others."""

    def collect(
        self, batches: Sequence[Batch], epsilon: float, gamma: float, metrics: Metrics
    ) -> list[tuple[float, float]]:
        """Returns, for each game against an earlier version, that one's rating and the score."""
        games, table, started = self._games, self._table, perf_counter()
        table.env_seconds, moves, self._results = 0.0, 0, list[tuple[float, float]]()
        for desk, batch in zip(self._desks, batches, strict=True):
            desk.begin(batch, epsilon)
        while games.first:
            self._begin(len(games.first) - 1, games.first.pop())
        for _ in range(_PATIENCE * batches[0].steps * len(games.agents)):
            if not (outcomes := table.move()):
                break
            for n, over in outcomes:
                moves += over is not None
                if over:
                    self._score(n, metrics)
                if over is not False:
                    before = perf_counter()
                    turn = games.reset(n)
                    table.env_seconds += perf_counter() - before
                    self._begin(n, turn)
        for desk, batch in zip(self._desks, batches, strict=True):
            desk.finish(gamma)
            batch.moves[0, 0] = moves
        metrics.totals["time_env"] += table.env_seconds
        metrics.totals["time_act"] += perf_counter() - started - table.env_seconds
        metrics.failures += games.failures
        games.failures.clear()
        return self._results

    def _begin(self, n: int, turn: Turn) -> None:
        if self._versions and self._cast.self_play:
            rng = self._rngs[n]
            earlier, rating = self._versions.draw(rng)
            side = self._sides[rng.integers(len(self._sides))]
            match = self._matches[n] = None if rng.random() < self._cast.self_play.latest else (side, rating)
            for desk, runner in zip(self._desks, earlier, strict=True):
                for k, place in enumerate(desk.places):
                    desk.stand_ins[n * len(desk.places) + k] = runner if match and place not in side else None
        self._table.begin(n, turn)

    def _score(self, n: int, metrics: Metrics) -> None:
        returns, _, last_infos = self._table.episodes[n]

        def mean(places: Sequence[int]) -> float | None:
            found = [returns[place] for place in places if place in returns]
            return statistics.fmean(found) if found else None

        if (overall := mean(self._learners)) is None:
            return
        metrics.returns.append(overall)
        metrics.lengths.append(self._table.lengths[n])
        own = [returns[place] for place in self._learners if place in returns]
        metrics.log("opposed", min(own) < 0 < max(own))
        match = self._matches[n]
        latest = match[0] if match else self._learners
        for name, places in self._cast.policies.items() if len(self._desks) > 1 else ():
            if places[0] in latest and (score := mean(places)) is not None:
                metrics.log(of_policy(name, "return_mean"), score)
        metrics.totals[AGENT_EPISODES] += sum(place in returns for place in latest)
        for place in latest:
            for name, value in infos.numbers_in(last_infos.get(place, {})).items():
                metrics.log_info(name, value)
        if match:
            ours, theirs = mean(latest), mean([place for place in self._learners if place not in latest])
            if ours is not None and theirs is not None:
                self._results.append((match[1], (ours > theirs) + (ours == theirs) / 2))
