"""Playing a comparison's episodes."""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from sounder._api import evaluate
from sounder._envs.source import resolve
from sounder._rollout.evaluation import open_evaluator
from sounder._rollout.matches import SAME_GAME
from sounder._rollout.outcomes import Evaluation
from sounder._tools.arena import Arena
from sounder._tools.compare.columns import Columns
from sounder._tools.compare.entrants import Entrant, duration_of
from sounder._tools.compare.scores import Scores
from sounder.errors import ConfigError, EnvError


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
        self.interfaces = list(interfaces.values())
        self.episodes: int = settings["episodes"]
        self.opening: int | None = settings["opening"]
        self.seats = [name for name in interfaces if name is not None]
        """The agents of a game. Any other environment has none."""
        self.spaces = {name: (each.observation_space, each.action_space) for name, each in interfaces.items()}

    def play(self, who: str, player: Any, **changed: Any) -> Evaluation:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* episodes were stopped at max_steps")
                return evaluate(player, self._env, **self._settings | changed)
        except ConfigError as error:
            first, *others = self.spaces.values()
            are_alike = all(each == first for each in others)
            advice = "" if are_alike else " Everyone needs a player for each seat, in a dict by agent."
            raise ConfigError(f"With {who}: {error}{advice}") from error
        except EnvError as error:
            raise EnvError(f"With {who}: {error}") from error

    def scored(self, who: str, player: Any, **changed: Any) -> Evaluation:
        """Play episodes that count, and note what the reader should know about them."""
        result = self.play(who, player, **changed)
        if result.capped:
            self.notes.append(f"With {who}, episodes were stopped at {max(result.lengths):,} steps.")
        if (remark := vars(result)["_how"]) and (remark == SAME_GAME or not changed):
            self.notes.append(f"The games of {who} were {remark.replace('each with', 'played, each with')}.")
        return result

    def lineup(self, entrant: Entrant, player: Any) -> Any:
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


class Solos:
    """Each seed plays by itself. In a game it takes every seat, and scores the mean of the agents."""

    def __init__(self, host: Host, entrants: Sequence[Entrant]) -> None:
        self._played = {
            x.name: [host.scored(x.name, host.lineup(x, each)) for each in x.players] for x in entrants
        }
        self.columns = Columns((each for own in self._played.values() for each in own), duration_of(entrants))

    def scores(self, column: str) -> dict[str, Scores]:
        return {
            name: Scores.of(self.columns.values(own, column), [name]) for name, own in self._played.items()
        }
