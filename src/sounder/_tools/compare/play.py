"""Playing a comparison's episodes: each entrant by itself, or in a tournament."""

import contextlib
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sounder._api import evaluate
from sounder._envs.source import resolve
from sounder._rollout.evaluation import open_evaluator
from sounder._rollout.mapping import RANDOM
from sounder._rollout.outcomes import Evaluation
from sounder._tools.arena import Arena
from sounder._tools.compare.columns import Columns
from sounder._tools.compare.entrants import Entrant
from sounder._tools.compare.ratings import fit_ratings
from sounder._tools.compare.scores import Scores, combined
from sounder.errors import ConfigError, EnvError

_PROBED_GAMES, _TOGETHER, _LOPSIDED = 30, 0.5, 0.9
"""The games that show whether returns go together, the correlation from which they do, and the share of games from
which a seat, and not its player, is taken to win."""


class Host:
    """It plays everyone on the same episodes, by these arguments of `evaluate`, and keeps `notes` for the reader."""

    def __init__(self, arena: Arena, **settings: Any) -> None:
        self._env = arena.env
        self._settings: dict[str, Any] = settings | {"env_kwargs": arena.kwargs}
        self.notes: list[str] = []
        source = resolve(arena.env, arena.kwargs)
        with contextlib.closing(
            open_evaluator(source, 1, settings["seed"], settings["step_timeout"])
        ) as probe:
            interfaces = probe.interfaces()
        self.seats = [name for name in interfaces if name is not None]
        """The agents of a game. Any other environment has none."""
        spaces = [(each.observation_space, each.action_space) for each in interfaces.values()]
        self.seats_are_alike = all(each == spaces[0] for each in spaces)

    def play(self, who: str, player: Any, **changed: Any) -> Evaluation:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* episodes were stopped at max_steps")
                return evaluate(player, self._env, **self._settings | changed)
        except ConfigError as error:
            advice = (
                "" if self.seats_are_alike else " Everyone needs a player for each seat, in a dict by agent."
            )
            raise ConfigError(f"With {who}: {error}{advice}") from error
        except EnvError as error:
            raise EnvError(f"With {who}: {error}") from error

    def scored(self, who: str, player: Any) -> Evaluation:
        """Play episodes that count, and note what the reader should know about them."""
        result = self.play(who, player)
        if result.capped:
            self.notes.append(f"With {who}, episodes were stopped at {max(result.lengths):,} steps.")
        if remark := vars(result)["_how"]:
            self.notes.append(f"The games of {who} were {remark.replace('each with', 'played, each with')}.")
        return result

    def team(self, entrant: Entrant, player: Any) -> Any:
        """Return one seed's player for every seat. Its first agent takes a seat for which it has none."""
        if not self.seats:
            return player
        if not isinstance(player, Mapping):
            return dict.fromkeys(self.seats, player)
        own = {str(name): each for name, each in player.items()}
        if unknown := own.keys() - set(map(str, self.seats)):
            raise ConfigError(
                f"{entrant.name} has a player for {min(unknown)!r}, and the game's agents are {self.seats}."
            )
        first = next(iter(own))
        for seat in self.seats:
            if str(seat) not in own:
                self.notes.append(f"{entrant.name} has no player for {seat}, so that of {first} sat there.")
        return {seat: own.get(str(seat), own[first]) for seat in self.seats}

    def is_cooperative(self, entrants: Sequence[Entrant]) -> bool:
        """Return whether the agents' returns go together, in random play or, if that never scores, in the entrants'."""
        games = [self.play(RANDOM, RANDOM, episodes=_PROBED_GAMES)]
        if not _all_take_part(games[0], self.seats):
            return False
        if not np.ptp(_returns(games, self.seats), axis=1).any():
            games += [self.play(x.name, self.team(x, x.players[0]), episodes=2) for x in entrants]
        returns = _returns([each for each in games if _all_take_part(each, self.seats)], self.seats)
        return bool(np.ptp(returns, axis=1).all() and np.corrcoef(returns).min() > _TOGETHER)


def _all_take_part(games: Evaluation, seats: Sequence[Any]) -> bool:
    return all(
        seat in games.by_agent and len(games.by_agent[seat].returns) == len(games.returns) for seat in seats
    )


def _returns(games: Sequence[Evaluation], seats: Sequence[Any]) -> np.ndarray:
    """Return `[seat, game]`."""
    return np.array([[x for each in games for x in each.by_agent[seat].returns] for seat in seats])


class Solos:
    """Each seed plays by itself. In a game it takes every seat, and scores the mean of the agents."""

    def __init__(self, host: Host, entrants: Sequence[Entrant]) -> None:
        self._played = {
            x.name: [host.scored(x.name, host.team(x, each)) for each in x.players] for x in entrants
        }
        self.columns = Columns(each for own in self._played.values() for each in own)

    def scores(self, column: str) -> dict[str, Scores]:
        return {
            name: Scores.of(self.columns.values(own, column), [name]) for name, own in self._played.items()
        }


class Tournament:
    """Each seed of each entrant takes each seat in turn, while each seed of each other entrant takes the rest."""

    def __init__(self, host: Host, entrants: Sequence[Entrant]) -> None:
        self._seats, self._seats_are_alike = host.seats, host.seats_are_alike
        self._teams = {x.name: [host.team(x, each) for each in x.players] for x in entrants}
        self._games: dict[tuple[str, str], list[list[Evaluation]]] = {}
        """For an entrant and its opponent, and for each seat of the first, the games of each pair of seeds."""
        played: dict[tuple[Any, ...], Evaluation] = {}
        for pair in itertools.permutations(self._teams, 2):
            self._games[pair] = [[] for _ in self._seats]
            seeds = ([(name, n) for n in range(len(self._teams[name]))] for name in pair)
            for (one, other), (place, seat) in itertools.product(
                itertools.product(*seeds), enumerate(self._seats)
            ):
                # With two seats, each line-up comes twice: once from either side.
                lineup = tuple(one if each == seat else other for each in self._seats)
                if lineup not in played:
                    played[lineup] = self._play(host, lineup)
                self._games[pair][place].append(played[lineup])
        self.columns = Columns(own for each in played.values() for own in each.by_agent.values())

    def scores(self, column: str) -> dict[str, Scores]:
        """Return each entrant's scores in its own seat, as a mean over seats and opponents."""
        scores = {}
        for name in self._teams:
            parts = [
                Scores.of(own, pair)
                for pair in self._games
                if pair[0] == name
                for own in _own_seats(self._values(pair, column))
            ]
            counted = [part for part in parts if part.known] or parts
            scores[name] = combined(counted, [1 / len(counted)] * len(counted))
        return scores

    def ratings(self, column: str, sign: int) -> dict[str, float]:
        """Return the Elo ratings. A game is won by scoring better than the mean of the other seats.

        Where seats are unlike, it is won by scoring better than the opponent did in the same seat and episode.
        """
        values = {pair: sign * self._values(pair, column) for pair in self._games}
        seats, names = len(self._seats), list(self._teams)
        by_seat = np.concatenate([each.swapaxes(0, 1).reshape(seats, -1) for each in values.values()], 1)
        alone_on_top = (by_seat == by_seat.max(0)) & ((by_seat == by_seat.max(0)).sum(0) == 1)
        alike = self._seats_are_alike and alone_on_top.mean(1).max() < _LOPSIDED
        margins = np.zeros((len(names), len(names)))
        for (name, opponent), each in values.items():
            own = _own_seats(each)
            rest = (each.sum(1) - own) / (seats - 1)
            rival = rest if alike else _own_seats(values[opponent, name]).swapaxes(1, 2)
            decided = np.isfinite(own - rival) & ~np.isclose(own, rival, rtol=1e-9, atol=0)
            outcomes = np.where(decided, np.sign(own - rival), 0)
            margins[names.index(name), names.index(opponent)] = outcomes.mean()
        shares = 0.5 + (margins - margins.T) / 4
        return dict(zip(names, fit_ratings(shares, seats * own.shape[-1]).tolist(), strict=True))

    def _play(self, host: Host, lineup: Sequence[tuple[str, int]]) -> Evaluation:
        players = {
            seat: self._teams[name][n][seat] for seat, (name, n) in zip(self._seats, lineup, strict=True)
        }
        games = host.scored(" against ".join(sorted({name for name, _ in lineup})), players)
        if not _all_take_part(games, self._seats):
            raise ConfigError(
                "Some agents take no part in some games, so their seats cannot be compared. To score each player as "
                "a whole team, pass cooperative=True (--cooperative)."
            )
        return games

    def _values(self, pair: tuple[str, str], column: str) -> np.ndarray:
        """Return `[seat of the first, seat that scores, seed of the first, seed of the second, episode]`."""
        evaluations = [
            each.by_agent[seat] for own in self._games[pair] for seat in self._seats for each in own
        ]
        seats, seeds = len(self._seats), (len(self._teams[name]) for name in pair)
        return self.columns.values(evaluations, column).reshape(seats, seats, *seeds, -1)


def _own_seats(values: np.ndarray) -> np.ndarray:
    """Return, of a pair's values, those that the first entrant scored: `[seat, its seed, the other's, episode]`."""
    return values[range(len(values)), range(len(values))]
