"""A game with opponents: its sides, and everyone against everyone from every side."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from sounder._rollout.mapping import RANDOM
from sounder._rollout.outcomes import Evaluation
from sounder._tools.compare.columns import Columns
from sounder._tools.compare.entrants import Entrant, duration_of
from sounder._tools.compare.play import Host
from sounder._tools.compare.ratings import fit_ratings
from sounder._tools.compare.scores import Scores, combined
from sounder.errors import ConfigError

_PROBED_GAMES = 30
_ALLIED = 0.5
"""The correlation of returns above which two seats are on one side."""
_LOPSIDED = 0.9
"""The share of games from which a side, and not its player, is taken to win."""

Sides = list[list[Any]]
"""A game's seats, in groups that win and lose together. A cooperative game has one."""


def find_sides(host: Host, entrants: Sequence[Entrant]) -> Sides:
    """Return the sides that random play shows. If that leaves a seat's return constant, the entrants play too."""
    games = [host.play(RANDOM, RANDOM, episodes=_PROBED_GAMES)]
    if not np.ptp(_returns(games, host.seats), axis=1).all():
        games += [host.play(x.name, host.lineup(x, x.players[0]), episodes=_PROBED_GAMES) for x in entrants]
    returns = _returns(games, host.seats)
    varies, labels = np.ptp(returns, axis=1) > 0, np.arange(len(returns))
    for one, other in itertools.combinations(np.flatnonzero(varies), 2):
        if np.corrcoef(returns[one], returns[other])[0, 1] > _ALLIED:
            labels[labels == labels[other]] = labels[one]
    return [[host.seats[n] for n in np.flatnonzero(labels == label)] for label in dict.fromkeys(labels)]


def _returns(games: Sequence[Evaluation], seats: Sequence[Any]) -> np.ndarray:
    """Return `[seat, game]`."""
    for each in games:
        _require_everyone(each, seats)
    return np.array([[x for each in games for x in each.by_agent[seat].returns] for seat in seats])


def _require_everyone(games: Evaluation, seats: Sequence[Any]) -> None:
    for seat in seats:
        if seat not in games.by_agent or len(games.by_agent[seat].returns) < len(games.returns):
            raise ConfigError(
                f"{seat} takes no part in some games, so the players cannot be matched seat by seat. To score each "
                "as a whole team, pass cooperative=True (--cooperative)."
            )


class Tournament:
    """Each seed of each entrant takes each side in turn, while each seed of each other entrant takes the rest."""

    def __init__(self, host: Host, entrants: Sequence[Entrant], sides: Sides) -> None:
        self._host, self._sides = host, sides
        self._players = {x.name: [host.lineup(x, each) for each in x.players] for x in entrants}
        self._played: dict[tuple[tuple[str, int], ...], Evaluation] = {}
        """The games by who took each side, as an entrant's name and its seed's place."""
        self._games = {pair: self._meet(*pair) for pair in itertools.permutations(self._players, 2)}
        self.columns = Columns(
            (own for each in self._played.values() for own in each.by_agent.values()), duration_of(entrants)
        )

    def scores(self, column: str) -> dict[str, Scores]:
        """Return what each entrant scored on its own side, as a mean over sides and opponents."""
        scores = {}
        for name in self._players:
            pairs = [pair for pair in self._games if pair[0] == name]
            parts = [Scores.of(own, pair) for pair in pairs for own in _own(self._values(pair, column))]
            counted = [part for part in parts if part.known] or parts
            scores[name] = combined(counted, [1 / len(counted)] * len(counted))
        return scores

    def ratings(self, column: str, sign: int) -> dict[str, float]:
        """Return the Elo ratings. A game is won by scoring better than the mean of the other sides.

        Where the sides are unlike, it is won by scoring better than the opponent did on that side in that episode.
        """
        values = {pair: sign * self._values(pair, column) for pair in self._games}
        sides, names, alike = len(self._sides), list(self._players), self._are_alike(list(values.values()))
        margins = np.zeros((len(names), len(names)))
        for (name, opponent), each in values.items():
            own = _own(each)
            rest = (each.sum(1) - own) / (sides - 1)
            rival = rest if alike else _own(values[opponent, name]).swapaxes(1, 2)
            decided = np.isfinite(own - rival) & ~np.isclose(own, rival, rtol=1e-9, atol=0)
            outcomes = np.where(decided, np.sign(own - rival), 0)
            margins[names.index(name), names.index(opponent)] = outcomes.mean()
        shares = 0.5 + (margins - margins.T) / 4
        return dict(zip(names, fit_ratings(shares, sides * own.shape[-1]).tolist(), strict=True))

    def _are_alike(self, values: Sequence[np.ndarray]) -> bool:
        """Return whether the sides have the same spaces, and none comes first nearly whoever plays it."""
        spaces = [[self._host.spaces[seat] for seat in side] for side in self._sides]
        by_side = np.concatenate([each.swapaxes(0, 1).reshape(len(spaces), -1) for each in values], 1)
        on_top = by_side == by_side.max(0)
        won = (on_top & (on_top.sum(0) == 1)).mean(1)
        return all(each == spaces[0] for each in spaces) and won.max() < _LOPSIDED

    def _meet(self, name: str, opponent: str) -> list[list[Evaluation]]:
        """Return, for each side that the first takes, the games of each pair of seeds."""
        seeds = ([(each, n) for n in range(len(self._players[each]))] for each in (name, opponent))
        pairs, places = list(itertools.product(*seeds)), range(len(self._sides))
        return [
            [self._play(tuple(one if n == place else other for n in places)) for one, other in pairs]
            for place in places
        ]

    def _play(self, takers: tuple[tuple[str, int], ...]) -> Evaluation:
        """With two sides, the same games are asked for twice: once for either entrant."""
        if takers not in self._played:
            players = {
                seat: self._players[name][n][seat]
                for side, (name, n) in zip(self._sides, takers, strict=True)
                for seat in side
            }
            games = self._host.scored(" against ".join(sorted({name for name, _ in takers})), players)
            _require_everyone(games, self._host.seats)
            self._played[takers] = games
        return self._played[takers]

    def _values(self, pair: tuple[str, str], column: str) -> np.ndarray:
        """Return `[side of the first, side that scores, seed of the first, seed of the second, episode]`."""

        def of_side(games: Evaluation, side: Sequence[Any]) -> np.ndarray:
            by_seat = self.columns.values([games.by_agent[seat] for seat in side], column)
            return np.ma.masked_invalid(by_seat).mean(0).filled(np.nan)

        values = [
            [[of_side(each, side) for each in own] for side in self._sides] for own in self._games[pair]
        ]
        sides, seeds = len(self._sides), (len(self._players[name]) for name in pair)
        return np.array(values).reshape(sides, sides, *seeds, -1)


def _own(values: np.ndarray) -> np.ndarray:
    """Return, of a pair's values, those that the first entrant scored: `[side, its seed, the other's, episode]`."""
    return values[range(len(values)), range(len(values))]
