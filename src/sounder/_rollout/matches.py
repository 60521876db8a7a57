"""Evaluating games: each agent's score, and openings that keep a match from being one game repeated."""

import dataclasses
import hashlib
import math
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from sounder._envs import infos
from sounder._envs.games import Episode, Games
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder._rollout.collector import Collector
from sounder._rollout.outcomes import Evaluation, flags_among, mean_numbers
from sounder._rollout.selectors import PolicySelector

_OPENINGS = {SAMPLE: "drawn from the policies", 1.0: "at random"}
"""The ways to vary a match, the gentler first, by the `epsilon` of the opening moves."""


class _Played(NamedTuple):
    """One game. `course` is a digest of its returns, and of all that the networks in it saw."""

    episode: Episode
    course: bytes


class Series:
    """A series of games. Each item of `rounds()` comes when the collector has begun the next of them."""

    def __init__(
        self, games: Games, collector: Collector, rounds: Callable[[], Iterator[Any]], max_steps: int
    ) -> None:
        self._games, self._collector, self._rounds, self._max_steps = games, collector, rounds, max_steps
        self._networks = [
            (runner.rollout, runner.selector, runner.selector.epsilon)
            for runner in collector.runners
            if isinstance(runner.selector, PolicySelector)
        ]

    def evaluate(self, scored: Collection[int], vary: bool) -> Evaluation:
        """Play the series. An episode's return is the mean over the agents that are `scored`."""
        results, remark = list(self._play()), ""
        if self._networks and len(results) > 1 == len({each.course for each in results}):
            remark = "all the same game"
            if vary and len(self._networks) == len(self._games.agents):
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

    def _play(self, opening: int = 0, epsilon: float = GREEDY) -> Iterator[_Played]:
        """Play each game, with that `epsilon` for its first `opening` steps."""
        for _ in self._rounds():
            course = hashlib.blake2b()
            while not (episode := self._games.episode(0)).over and episode.length < self._max_steps:
                for now, selector, usual in self._networks:
                    # Action values are no distribution to draw from.
                    drawable = epsilon != SAMPLE or not selector.runner.network.architecture.q_values
                    selector.epsilon = epsilon if episode.length < opening and drawable else usual
                    if now.valid[1, 0]:
                        features = now.interface.observations.packed(now.features[1, 0])
                        course.update(features.tobytes() + now.pixels[1].tobytes())
                self._collector.step(0)
            course.update(repr((sorted(episode.returns.items()), sorted(episode.moves.items()))).encode())
            yield _Played(dataclasses.replace(episode, infos=infos.kept(episode.infos)), course.digest())

    def _varied(self, repeated: Sequence[_Played]) -> tuple[list[_Played], str] | None:
        """Return games with varied openings and a remark on those, or None unless what one agent gains others lose.

        Elsewhere a forced move would only lower a score that the one game gives exactly.
        """
        options = max(2, *(int(each.actions.sizes.sum()) for each in self._games.interfaces))
        enough, episode = max(2, math.ceil(math.log(len(repeated), options))), repeated[0].episode
        opening, total = min(enough, episode.length // 2), sum(episode.returns.values())
        if not opening or len(episode.returns) < 2:
            return None
        varied = None
        for epsilon, how in _OPENINGS.items():
            results = []
            for each in self._play(opening, epsilon):
                if not math.isclose(sum(each.episode.returns.values()), total, rel_tol=1e-6, abs_tol=1e-9):
                    return None
                results.append(each)
            counts = Counter(each.course for each in results)
            if len(counts) > 1:
                steps = "step" if opening == 1 else "steps"
                varied = results, f"each with its first {opening} {steps} {how}"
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
