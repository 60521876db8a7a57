"""Scoring the players of a game on whole episodes."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sounder._collect.cast import as_player, by_place
from sounder._collect.outcomes import MAX_STEPS, Evaluation, flags_among, mean_numbers
from sounder._collect.table import Episode, Table, fixed_desk
from sounder._envs import infos
from sounder._envs.base import Placement
from sounder._envs.games import Games
from sounder._envs.generators import Generators
from sounder._envs.source import Source
from sounder._seeding import derive, seed_globals
from sounder.errors import ConfigError


class Seating(NamedTuple):
    """A player for each agent, by name. An episode's return is the mean of those that are `scored`."""

    players: Mapping[Any, Any]
    scored: Sequence[Any]


def player_of(given: Any) -> Any:
    """From what the user gave to `evaluate`."""
    players = given if isinstance(given, Mapping) else {None: given}
    for each in players.values():
        if as_player(each) is None:
            raise ConfigError(
                "evaluate takes an Agent, such as run.agent or sounder.load(path), a function from an observation to "
                f"an action, or 'random'; or in a game a dict of those, by agent. It cannot take {each!r:.80}."
            )
    return (
        Seating({k: as_player(v) for k, v in given.items()}, list(given))
        if players is given
        else as_player(given)
    )


class GameEvaluator:
    """As an `Evaluator`."""

    def __init__(self, source: Source, episodes: int, seed: int, watched: bool = False) -> None:
        self._seeds, self._generators = range(seed, seed + episodes), Generators()
        with self._generators:
            seed_globals(derive(seed, "making"))
            self._games = Games(
                source, Placement(range(1), seed, "eval", watched=watched, on_seed=self._generators.seed)
            )

    def interface(self) -> None:
        """Each agent has its own, which is checked when a player is seated."""

    def run(self, player: Any, deterministic: bool = True, max_steps: int = MAX_STEPS) -> Evaluation:
        """A player that is no `Seating` plays every agent."""
        games, agents = self._games, self._games.agents
        seating = player if isinstance(player, Seating) else Seating(dict.fromkeys(agents, player), agents)
        players, scored = by_place(seating.players, agents), by_place(dict.fromkeys(seating.scored), agents)
        if missing := [repr(name) for place, name in enumerate(agents) if place not in players]:
            raise ConfigError(
                f"No player is given for {', '.join(missing)}. Each needs an Agent, a function or 'random'."
            )
        table = Table(
            games, [fixed_desk(games, place, each, deterministic) for place, each in players.items()]
        )
        played, lengths, capped = list[Episode](), [], 0
        with self._generators:
            for seed in self._seeds:
                turn = games.first.pop() if games.first else games.reset(0, seed)
                self._generators.seed_steps(seed)
                table.begin(0, turn)
                capped += not any(over for _ in range(max_steps) for _, over in table.move())
                played.append(table.episodes[0]._replace(infos=infos.kept(table.episodes[0].infos)))
                lengths.append(table.lengths[0])
        by_agent = {
            name: own for place, name in enumerate(agents) if (own := _of_agent(played, place, capped))
        }
        returns = [
            statistics.fmean([each.returns[p] for p in scored if p in each.returns] or [0]) for each in played
        ]
        last_infos = [[each.infos.get(p, {}) for p in scored if p in each.returns] for each in played]
        flags = flags_among(info for own in last_infos for info in own)
        means = [mean_numbers(own, flags) for own in last_infos]
        return Evaluation(returns, lengths, capped, means, by_agent)

    def close(self) -> None:
        self._games.close()


def _of_agent(played: Sequence[Episode], place: int, capped: int) -> Evaluation | None:
    """Over the episodes in which it took part."""
    if not (own := [episode for episode in played if place in episode.returns]):
        return None
    returns, lengths, last_infos = ([part[place] for part in parts] for parts in zip(*own, strict=True))
    return Evaluation(returns, lengths, min(capped, len(own)), last_infos)
