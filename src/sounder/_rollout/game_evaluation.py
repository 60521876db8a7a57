"""Scoring the players of a game on whole episodes."""

import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sounder._envs import infos
from sounder._envs.base import Placement
from sounder._envs.games import Games
from sounder._envs.generators import Generators
from sounder._envs.source import Source
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder._rollout.desks import Desk, NetworkDesk
from sounder._rollout.mapping import as_player, by_place
from sounder._rollout.outcomes import MAX_STEPS, Evaluation, flags_among, mean_numbers
from sounder._rollout.table import Scoresheet, Table, fixed_desk
from sounder._seeding import derive, seed_globals
from sounder.errors import ConfigError

_OPENINGS = {SAMPLE: "drawn from the policies", 1.0: "at random"}
"""The ways to vary a match, the gentler first, by the `epsilon` of the opening moves."""


class Seating(NamedTuple):
    """A player for each agent, by name. An episode's return is the mean of those that are `scored`."""

    players: Mapping[Any, Any]
    scored: Sequence[Any]


class _Played(NamedTuple):
    """One game. `course` is a digest of its returns, and of all that the agents in it saw."""

    episode: Scoresheet
    length: int
    capped: bool
    course: bytes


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

    def run(
        self, player: Any, deterministic: bool = True, max_steps: int = MAX_STEPS, vary: bool = True
    ) -> Evaluation:
        """A player that is no `Seating` plays every agent. With `vary`, a match is not one game repeated."""
        games, agents = self._games, self._games.agents
        seating = player if isinstance(player, Seating) else Seating(dict.fromkeys(agents, player), agents)
        players, scored = by_place(seating.players, agents), by_place(dict.fromkeys(seating.scored), agents)
        if missing := [repr(name) for place, name in enumerate(agents) if place not in players]:
            raise ConfigError(
                f"No player is given for {', '.join(missing)}. Each needs an Agent, a function or 'random'."
            )
        desks = [fixed_desk(games, place, each, deterministic) for place, each in players.items()]
        networks = [desk for desk in desks if isinstance(desk, NetworkDesk)]
        remark = ""
        with self._generators:
            results = list(self._play(desks, max_steps))
            if networks and len(results) > 1 == len({each.course for each in results}):
                remark = "all the same game"
                if (
                    vary
                    and len(networks) == len(desks)
                    and (varied := self._match(networks, results[0], max_steps))
                ):
                    results, remark = varied
        played, capped = [each.episode for each in results], sum(each.capped for each in results)
        by_agent = {
            name: own for place, name in enumerate(agents) if (own := _of_agent(played, place, capped))
        }
        returns = [
            statistics.fmean([each.returns[p] for p in scored if p in each.returns] or [0]) for each in played
        ]
        last_infos = [[each.infos.get(p, {}) for p in scored if p in each.returns] for each in played]
        flags = flags_among(info for own in last_infos for info in own)
        means = [mean_numbers(own, flags) for own in last_infos]
        return Evaluation(returns, [each.length for each in results], capped, means, by_agent, remark)

    def close(self) -> None:
        self._games.close()

    def _play(
        self, desks: Sequence[Desk], max_steps: int, opening: int = 0, epsilon: float = GREEDY
    ) -> Iterator[_Played]:
        """Play a game from each seed. Agents take its first `opening` steps with that `epsilon`."""
        games, table = self._games, Table(self._games, desks)
        usual = {desk: desk.epsilon for desk in desks if isinstance(desk, NetworkDesk)}
        for seed in self._seeds:
            turn = games.first.pop() if games.first else games.reset(0, seed)
            self._generators.seed_steps(seed)
            table.begin(0, turn)
            course, over = hashlib.blake2b(), False
            while not over and table.lengths[0] < max_steps:
                for desk, own in usual.items():
                    # Action values are no distribution to draw from.
                    drawable = epsilon != SAMPLE or not desk.runner.network.architecture.q_values
                    desk.epsilon = epsilon if table.lengths[0] < opening and drawable else own
                    if desk.live[0]:
                        course.update(desk.now.features[0].tobytes() + desk.now.pixels[0].tobytes())
                over = any(ended for _, ended in table.move())
            for desk, own in usual.items():
                desk.epsilon = own
            episode = table.episodes[0]
            course.update(repr((episode.returns, episode.steps)).encode())
            yield _Played(
                episode._replace(infos=infos.kept(episode.infos)), table.lengths[0], not over, course.digest()
            )

    def _match(
        self, desks: Sequence[NetworkDesk], repeated: _Played, max_steps: int
    ) -> tuple[list[_Played], str] | None:
        """Return games with varied openings and a remark on those, or None unless what one agent gains others lose.

        Elsewhere a forced move would only lower a score that the one game gives exactly.
        """
        options = max(2, *(int(each.actions.sizes.sum()) for each in self._games.interfaces))
        enough = max(2, math.ceil(math.log(len(self._seeds), options)))
        opening, total = min(enough, repeated.length // 2), sum(repeated.episode.returns.values())
        if not opening or len(repeated.episode.returns) < 2:
            return None
        varied = None
        for epsilon, how in _OPENINGS.items():
            results = []
            for each in self._play(desks, max_steps, opening, epsilon):
                if not math.isclose(sum(each.episode.returns.values()), total, rel_tol=1e-6, abs_tol=1e-9):
                    return None
                results.append(each)
            counts = Counter(each.course for each in results)
            if len(counts) > 1:
                varied = results, f"each with its first {opening} step{'s' * (opening != 1)} {how}"
                if 2 * max(counts.values()) <= len(results):
                    break
        return varied


def _of_agent(played: Sequence[Scoresheet], place: int, capped: int) -> Evaluation | None:
    """Over the episodes in which it took part."""
    if not (own := [episode for episode in played if place in episode.returns]):
        return None
    returns, lengths, last_infos = ([part[place] for part in parts] for parts in zip(*own, strict=True))
    return Evaluation(returns, lengths, min(capped, len(own)), last_infos)
