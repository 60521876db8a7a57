"""Evaluating games: each agent's score, and openings that keep a match from being one game repeated."""

import dataclasses
import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, cast

from sounder._envs import infos
from sounder._envs.games import Episode, Games
from sounder._kernels.sampling import SAMPLE
from sounder._rollout.collector import Collector
from sounder._rollout.outcomes import Evaluation, flags_among, mean_numbers
from sounder._rollout.runners import TurnRunner
from sounder._rollout.selectors import PolicySelector, RandomSelector
from sounder._seeding import derive
from sounder._specs.interface import Interface

SAME_GAME = "all the same game"


def opening_for(games: int, interfaces: Iterable[Interface], length: int) -> int:
    """Return how many random steps make so many games differ, in a game that lasts about `length` steps."""
    options = max(2, *(int(each.actions.sizes.sum()) for each in interfaces))
    return min(max(2, math.ceil(math.log(games, options))), length // 2)


def describe_opening(opening: int, how: str = "at random") -> str:
    return f"each with its first {opening} {'step' if opening == 1 else 'steps'} {how}"


class _Played(NamedTuple):
    """One game. `course` is a digest of its returns, and of all that its players saw."""

    episode: Episode
    course: bytes


class Series:
    """A series of games. Each item of `rounds()` is the seed of the next, which the collector has just begun."""

    def __init__(
        self, games: Games, collector: Collector, rounds: Callable[[], Iterator[int]], max_steps: int
    ) -> None:
        self._games, self._collector, self._rounds, self._max_steps = games, collector, rounds, max_steps
        self._runners = cast(Sequence[TurnRunner], collector.runners)
        self._networks = [
            (runner.selector, runner.selector.epsilon)
            for runner in self._runners
            if isinstance(runner.selector, PolicySelector)
        ]

    def evaluate(self, scored: Collection[int], opening: int | None) -> Evaluation:
        """Play the series. An episode's return is the mean over the agents that are `scored`.

        Each game begins with `opening` random steps. With None, agents that would repeat one game get an opening.
        """
        results, remark = list(self._play(opening or 0)), describe_opening(opening) if opening else ""
        if len(results) > 1 == len({each.course for each in results}):
            remark = SAME_GAME
            if opening is None and len(self._networks) == len(self._games.agents):
                results, remark = self._varied(results) or (results, remark)
        played = [each.episode for each in results]
        capped = sum(not each.over for each in played)
        by_agent = {
            name: own
            for place, name in enumerate(self._games.agents)
            if (own := _of_agent(played, place, capped))
        }
        returns = [
            statistics.fmean([each.returns[p] for p in scored if p in each.returns] or [0]) for each in played
        ]
        last_infos = [[each.infos[p] for p in scored if p in each.returns] for each in played]
        flags = flags_among(info for own in last_infos for info in own)
        means = [mean_numbers(own, flags) for own in last_infos]
        totals = [_mean_totals([each.totals[p] for p in scored if p in each.returns]) for each in played]
        return Evaluation(returns, [each.length for each in played], capped, means, by_agent, remark, totals)

    def _play(self, opening: int, from_policies: bool = False) -> Iterator[_Played]:
        """Play each game. Its first `opening` steps are drawn `from_policies`, or else at random by its seed alone."""
        games = self._games
        for seed in self._rounds():
            course, chance = hashlib.blake2b(), derive(seed, "opening")
            for runner in self._runners if opening and not from_policies else ():
                runner.overruling = RandomSelector(games, runner.places[0], runner.selector.interface, chance)
            while not (episode := games.episode(0)).over and episode.length < self._max_steps:
                for selector, usual in self._networks:
                    # Action values are no distribution to draw from.
                    draws = from_policies and not selector.runner.network.architecture.q_values
                    selector.epsilon = SAMPLE if draws and episode.length < opening else usual
                for runner in self._runners:
                    if episode.length == opening:
                        runner.overruling = None
                    if runner.due[0]:
                        seen = games.latest_observation(0, runner.places[0])
                        course.update(repr(infos.contents(seen)).encode())
                self._collector.step(0)
            course.update(repr((sorted(episode.returns.items()), sorted(episode.moves.items()))).encode())
            yield _Played(dataclasses.replace(episode, infos=infos.kept(episode.infos)), course.digest())

    def _varied(self, repeated: Sequence[_Played]) -> tuple[list[_Played], str] | None:
        """Return games with varied openings and a remark on those, or None unless what one agent gains others lose.

        Elsewhere a forced move would only lower a score that the one game gives exactly.
        """
        episode = repeated[0].episode
        opening = opening_for(len(repeated), self._games.interfaces, episode.length)
        total = sum(episode.returns.values())
        if not opening or len(episode.returns) < 2:
            return None
        varied = None
        for from_policies, how in ((True, "drawn from the policies"), (False, "at random")):
            results = []
            for each in self._play(opening, from_policies):
                if not math.isclose(sum(each.episode.returns.values()), total, rel_tol=1e-6, abs_tol=1e-9):
                    return None
                results.append(each)
            counts = Counter(each.course for each in results)
            if len(counts) > 1:
                varied = results, describe_opening(opening, how)
                if 2 * max(counts.values()) <= len(results):
                    break
        return varied


def _of_agent(played: Sequence[Episode], place: int, capped: int) -> Evaluation | None:
    """Return one agent's evaluation, over the episodes in which it took part."""
    if not (own := [episode for episode in played if place in episode.returns]):
        return None
    returns, lengths = [each.returns[place] for each in own], [each.moves[place] for each in own]
    last_infos, totals = [dict(each.infos[place]) for each in own], [dict(each.totals[place]) for each in own]
    return Evaluation(returns, lengths, min(capped, len(own)), last_infos, _sums=totals)


def _mean_totals(by_agent: Sequence[Counter[str]]) -> dict[str, float]:
    return {name: statistics.fmean(each[name] for each in by_agent) for own in by_agent for name in own}
