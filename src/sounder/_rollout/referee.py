"""Keeping the score of games in training and, under self-play, choosing who plays each of them."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.metrics import AGENT_EPISODES, Metrics, of_policy
from sounder._envs import infos
from sounder._envs.games import Episode, Games
from sounder._rollout.mapping import PolicyMapping
from sounder._rollout.trajectories import TurnBuilder
from sounder._seeding import derive

Match = tuple[float, float]
"""The rating of an earlier version, and the score against it."""


class Versions(Protocol):
    def draw(self, rng: np.random.Generator) -> tuple[list[Runner], float]:
        """Return an earlier version of each policy, and their rating."""


class _Pairing(NamedTuple):
    """The agents that the latest version plays, and the rating of the others."""

    side: list[int]
    rating: float


class Referee:
    """`builders` are those of the mapping's policies. Under self-play, `versions` has their earlier networks."""

    def __init__(
        self, games: Games, mapping: PolicyMapping, builders: Sequence[TurnBuilder], versions: Versions | None
    ) -> None:
        self._games, self._mapping, self._builders, self._versions = games, mapping, builders, versions
        self._learners = [place for places in mapping.policies.values() for place in places]
        # With several policies, each is a side. Otherwise each agent is.
        self._sides = list(mapping.policies.values()) if len(builders) > 1 else [[p] for p in self._learners]
        seed = games.placement.seed
        self._rngs = [np.random.default_rng(derive(seed, "rivals", n)) for n in games.placement.indices]
        self._pairings: list[_Pairing | None] = [None] * len(games.games)
        self._metrics, self._matches = Metrics(), list[Match]()

    def arrange(self, games: Iterable[int]) -> None:
        """Choose the players of these games' next episodes."""
        if not (self._versions and self._mapping.self_play):
            return
        for n in games:
            rng = self._rngs[n]
            earlier, rating = self._versions.draw(rng)
            side = self._sides[rng.integers(len(self._sides))]
            mixed = rng.random() >= self._mapping.self_play.latest
            self._pairings[n] = _Pairing(side, rating) if mixed else None
            for builder, runner in zip(self._builders, earlier, strict=True):
                for column, place in enumerate(builder.places, n * len(builder.places)):
                    builder.stand_in(column, runner if mixed and place not in side else None)

    def end_games(self) -> None:
        """Score the episodes that the last step ended, and arrange those that follow."""
        for n in self._games.ended:
            if (episode := self._games.episodes[n]).over:
                self._score(episode, self._pairings[n])
        self.arrange(self._games.ended)

    def report(self, metrics: Metrics) -> list[Match]:
        """Hand over the scores since the last report, and return the matches against earlier versions."""
        metrics.add(*self._metrics.take_notes())
        matches, self._matches = self._matches, []
        return matches

    def _score(self, episode: Episode, pairing: _Pairing | None) -> None:
        returns, metrics = episode.returns, self._metrics

        def mean(places: Iterable[int]) -> float | None:
            found = [returns[place] for place in places if place in returns]
            return statistics.fmean(found) if found else None

        if not (own := [returns[place] for place in self._learners if place in returns]):
            return
        metrics.returns.append(statistics.fmean(own))
        metrics.lengths.append(episode.length)
        metrics.log("opposed", min(own) < 0 < max(own))
        latest = pairing.side if pairing else self._learners
        if len(self._builders) > 1:
            for name, places in self._mapping.policies.items():
                if places[0] in latest and (score := mean(places)) is not None:
                    metrics.log(of_policy(name, "return_mean"), score)
        metrics.totals[AGENT_EPISODES] += sum(place in returns for place in latest)
        for place in latest:
            for name, value in infos.numbers_in(episode.infos.get(place, {})).items():
                metrics.log_info(name, value)
        if pairing:
            ours, theirs = mean(latest), mean(place for place in self._learners if place not in latest)
            if ours is not None and theirs is not None:
                self._matches.append((pairing.rating, (ours > theirs) + (ours == theirs) / 2))
