"""Keeping the score of games in training and, under self-play, choosing who plays each of them."""

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.metrics import AGENT_EPISODES, Metrics, of_policy
from sounder._envs import infos
from sounder._envs.games import Episode, Games
from sounder._rollout.mapping import PolicyMapping
from sounder._rollout.selectors import LATEST
from sounder._rollout.trajectories import TurnBuilder
from sounder._seeding import derive

Match = tuple[float, float]
"""The rating of an earlier version, and the score against it."""

LENGTH, SIDE, RATING, RETURNS = range(4)
"""The columns of a game's result: its length, its pairing, and from there each agent's return, or else NaN."""
NO_SIDE = -1


class Versions(Protocol):
    """The earlier versions: each policy's `runners`, to which more are added, and their `ratings`."""

    runners: list[list[Runner]]
    ratings: np.ndarray


class Referee:
    """`builders` are those of the mapping's policies. Under self-play, `versions` has their earlier networks."""

    def __init__(
        self, games: Games, mapping: PolicyMapping, builders: Sequence[TurnBuilder], versions: Versions | None
    ) -> None:
        self._games, self._mapping, self._builders = games, mapping, builders
        self.versions = versions if mapping.self_play else None
        self.latest = mapping.self_play.latest if mapping.self_play else 1.0
        for builder, earlier in zip(builders, self.versions.runners if self.versions else (), strict=False):
            builder.selector.earlier = earlier
        teams = list(mapping.policies.values())
        self.sides = np.full(len(games.agents), NO_SIDE)
        """The side of each agent that learns. With several policies each is a side, and otherwise each agent is."""
        for side, places in enumerate(teams if len(teams) > 1 else [[place] for place in teams[0]]):
            self.sides[places] = side
        seed = games.placement.seed
        self.rngs = [np.random.default_rng(derive(seed, "rivals", n)) for n in games.placement.indices]
        self.pairings = np.full((len(self.rngs), 2), float(NO_SIDE))
        """For each game, the side of the latest version, or `NO_SIDE` if that plays all, and the others' rating."""
        self._metrics, self._matches, self._results = Metrics(), list[Match](), list[list[float]]()

    def arrange(self, games: Iterable[int]) -> None:
        """Choose the players of these games' next episodes."""
        if not self.versions:
            return
        count = self.sides.max() + 1
        for n in games:
            rng = self.rngs[n]
            version, side = int(rng.integers(len(self.versions.runners[0]))), rng.integers(count)
            mixed = rng.random() >= self.latest
            self.pairings[n] = side if mixed else NO_SIDE, self.versions.ratings[version]
            for builder in self._builders:
                for column, place in enumerate(builder.places, n * len(builder.places)):
                    builder.stand_in(column, version if mixed and self.sides[place] != side else LATEST)

    def end_games(self) -> None:
        """Note the results of the episodes that the last step ended, and arrange those that follow."""
        for n in self._games.ended:
            if (episode := self._games.episode(n)).over:
                self._note(episode, *self.pairings[n].tolist())
        self.arrange(self._games.ended)

    def add_results(self, results: np.ndarray, logged: Sequence[str]) -> None:
        """Score `[game, column]` results, whose last columns are the numbers that every agent's last info had."""
        self._score_noted()
        agents = self._latest_in(results[:, SIDE]).sum(1)
        for name, values in zip(logged, results[:, RETURNS + len(self.sides) :].T, strict=True):
            if len(values):
                self._metrics.log_info(name, np.average(values, weights=agents).item(), agents.sum().item())
        self._score(results)

    def report(self, metrics: Metrics) -> list[Match]:
        """Hand over the scores since the last report, and return the matches against earlier versions."""
        self._score_noted()
        metrics.add(*self._metrics.take_notes())
        matches, self._matches = self._matches, []
        return matches

    def _note(self, episode: Episode, side: float, rating: float) -> None:
        returns = [episode.returns.get(place, math.nan) for place in range(len(self.sides))]
        self._results.append([episode.length, side, rating, *returns])
        for place, own in enumerate(self.sides.tolist()):
            if own != NO_SIDE and side in (own, NO_SIDE):
                for name, value in infos.numbers_in(episode.infos.get(place, {})).items():
                    self._metrics.log_info(name, value)

    def _score_noted(self) -> None:
        if self._results:
            self._score(np.array(self._results))
            self._results = []

    def _latest_in(self, sides: np.ndarray) -> np.ndarray:
        """Return `[game, agent]`: whether the latest version played it."""
        return (self.sides != NO_SIDE) & ((sides[:, None] == NO_SIDE) | (sides[:, None] == self.sides))

    def _score(self, results: np.ndarray) -> None:
        learns, metrics = self.sides != NO_SIDE, self._metrics
        returns = np.where(learns, results[:, RETURNS : RETURNS + len(learns)], np.nan)
        counted = ~np.isnan(returns).all(1)
        results, returns = results[counted], returns[counted]
        if not len(results):
            return
        present, latest = ~np.isnan(returns), self._latest_in(results[:, SIDE])

        def mean(among: np.ndarray) -> np.ndarray:
            with np.errstate(invalid="ignore"):
                return returns.sum(1, where=present & among) / (present & among).sum(1)

        metrics.returns += mean(learns).tolist()
        metrics.lengths += results[:, LENGTH].astype(int).tolist()
        metrics.log("opposed", ((returns < 0).any(1) & (returns > 0).any(1)).mean().item(), len(returns))
        for side, name in enumerate(self._mapping.policies if len(self._builders) > 1 else ()):
            scores = mean(latest & (self.sides == side))
            if len(scores := scores[~np.isnan(scores)]):
                metrics.log(of_policy(name, "return_mean"), scores.mean().item(), len(scores))
        metrics.totals[AGENT_EPISODES] += int(np.count_nonzero(present & latest))
        margins = mean(latest) - mean(~latest)
        met = ~np.isnan(margins)
        self._matches += zip(
            results[met, RATING].tolist(), (np.sign(margins[met]) / 2 + 0.5).tolist(), strict=True
        )
