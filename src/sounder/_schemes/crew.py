"""A worker in a game: one set of environments, and the usual worker of its scheme for each learning policy."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from sounder import _shared_values
from sounder._envs.games import Games
from sounder._rollout.game_collector import GameCollector
from sounder._schemes.actor import Actor, Collected
from sounder._schemes.broadcast import Broadcast
from sounder._schemes.registry import scheme_of
from sounder._schemes.rivals import Opponents
from sounder._seeding import derive, seed_globals
from sounder.errors import ConfigError


class Crew:
    """`pool` has the earlier versions, under self-play."""

    def __init__(self, factories: Sequence[Callable[[], Actor]], pool: Broadcast | None) -> None:
        self._members = [make() for make in factories]
        first = self._first = self._members[0]
        job, seed, cast = first.job, first.setup.seed, first.job.cast
        assert cast
        self._opponents = Opponents([member.job for member in self._members], pool) if pool else None
        seed_globals(derive(seed, "making", first.rank))
        with contextlib.ExitStack() as opened, _shared_values.showing(first.values):
            self._games = games = Games(job.source, first.placement(job.indices(first.rank)))
            opened.callback(games.close)
            if games.agents != cast.agents:
                raise ConfigError(
                    f"One environment has the agents {games.agents}, and another {cast.agents}."
                )
            runners = [member.runner for member in self._members]
            self._collector = GameCollector(
                games, cast, runners, scheme_of(job.algorithm).replays, self._opponents
            )
            opened.pop_all()
        seed_globals(derive(seed, "worker", first.rank))

    def ready(self) -> None:
        """Answered once the environments are open."""

    def collect(self, slot: int) -> Collected:
        first = self._first
        for member in self._members:
            member.refresh()
        if self._opponents:
            self._opponents.refresh()
        with _shared_values.showing(first.values), first.overhearing() as sentences:
            batches = [member.stamped(slot) for member in self._members]
            matches = self._collector.collect(
                batches, first.epsilon, first.job.algorithm.gamma, first.metrics
            )
        return Collected(slot, first.metrics.take_notes(), matches, sentences)

    def of_policy(self, number: int, method: str, *arguments: Any) -> Any:
        return getattr(self._members[number], method)(*arguments)

    def close(self) -> None:
        self._games.close()
