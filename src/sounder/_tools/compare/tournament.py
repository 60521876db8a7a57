"""A game with opponents: its sides, and everyone against everyone from every side."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from sounder._rollout.matches import SAME_GAME, describe_opening, opening_for
from sounder._rollout.outcomes import Evaluation
from sounder._tools.compare.columns import Columns
from sounder._tools.compare.entrants import Entrant, duration_of
from sounder._tools.compare.play import Host
from sounder._tools.compare.ratings import fit_ratings
from sounder._tools.compare.scores import Scores, combined
from sounder.errors import ConfigError

PROBED_GAMES = 30
_TRIAL_GAMES = 6
"""A pairing that plays the same game so many times is taken to play no other."""
_ALLIED = 0.5
"""The correlation of returns above which two seats are on one side."""
_LOPSIDED = 0.9
"""The share of games from which a side, and not its player, is taken to win."""

Sides = list[list[Any]]
"""A game's seats, in groups that win and lose together. A cooperative game has one."""
_Takers = tuple[tuple[str, int], ...]
"""Who takes each side, as an entrant's name and its seed's place."""


def find_sides(host: Host, entrants: Sequence[Entrant], at_random: Evaluation) -> Sides:
    """Return the sides that random play shows. If that leaves a seat's return constant, the entrants play too."""
    games = [at_random]
    if not np.ptp(_returns(games, host.seats), axis=1).all():
        games += [host.play(x.name, host.lineup(x, x.players[0]), episodes=PROBED_GAMES) for x in entrants]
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

    def __init__(self, host: Host, entrants: Sequence[Entrant], sides: Sides, at_random: Evaluation) -> None:
        self._host, self._sides = host, sides
        self._players = {x.name: [host.lineup(x, each) for each in x.players] for x in entrants}
        self._played: dict[_Takers, Evaluation] = {}
        meetings = {pair: self._meetings(*pair) for pair in itertools.permutations(self._players, 2)}
        lineups = dict.fromkeys(takers for each in meetings.values() for own in each for takers in own)
        self._opening = self._opening_for(lineups, at_random) if host.opening is None else host.opening
        if self._opening:
            host.notes.append(
                f"The games were played {describe_opening(self._opening)}, the same for every pair."
            )
        self._games = {pair: [list(map(self._play, own)) for own in each] for pair, each in meetings.items()}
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

    def _meetings(self, name: str, opponent: str) -> list[list[_Takers]]:
        """Return, for each side that the first takes, the takers for each pair of seeds."""
        seeds = ([(each, n) for n in range(len(self._players[each]))] for each in (name, opponent))
        pairs, places = list(itertools.product(*seeds)), range(len(self._sides))
        return [
            [tuple(one if n == place else other for n in places) for one, other in pairs] for place in places
        ]

    def _opening_for(self, lineups: Iterable[_Takers], at_random: Evaluation) -> int:
        """Return the random steps that keep any pairing from repeating one game.

        Unless what one side gains the others lose, they would only distort a score that one game gives exactly.
        """
        host = self._host
        totals = _returns([at_random], host.seats).sum(0)
        if not np.allclose(totals, totals[0], rtol=1e-6, atol=1e-9):
            return 0
        opening = opening_for(host.episodes, host.interfaces, int(np.median(at_random.lengths)))
        trials = (host.play(*self._seated(each), episodes=_TRIAL_GAMES, opening=0) for each in lineups)
        return opening if opening and any(vars(each)["_how"] == SAME_GAME for each in trials) else 0

    def _seated(self, takers: _Takers) -> tuple[str, dict[Any, Any]]:
        """Return who plays, in words, and a player for each seat."""
        players = {
            seat: self._players[name][n][seat]
            for side, (name, n) in zip(self._sides, takers, strict=True)
            for seat in side
        }
        return " against ".join(sorted({name for name, _ in takers})), players

    def _play(self, takers: _Takers) -> Evaluation:
        """With two sides, the same games are asked for twice: once for either entrant."""
        if takers not in self._played:
            games = self._host.scored(*self._seated(takers), opening=self._opening)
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
