"""One environment under random legal actions, through the same collector as in training."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sounder._envs.base import Envs, Placement
from sounder._envs.costs import duration_problem, settle_durations
from sounder._envs.env_list import EnvList
from sounder._envs.games import Games
from sounder._envs.opening import open_envs
from sounder._envs.probing import Probe
from sounder._envs.source import Source
from sounder._envs.turns import AECAdapter
from sounder._rollout.collector import Collector
from sounder._rollout.runners import runner_for
from sounder._rollout.selectors import RandomSelector
from sounder._specs.interface import Interface, Rollout
from sounder._specs.observations import ObservationLayout
from sounder._tools.check.extremes import Extremes
from sounder._tools.check.rewards import RewardAudit


class Ending(NamedTuple):
    """An episode's end. In a game the return is the mean over its agents, and none speaks for `terminated`."""

    total: float
    length: int
    terminated: bool


class Transition(NamedTuple):
    """`observations` has, by agent, the features and pixels that a step led to, before any reset."""

    observations: dict[int, tuple[np.ndarray, np.ndarray]]
    rewards: list[float]
    ending: Ending | None
    durations: list[float]
    """If the interfaces name a duration, that of each step that has just had its result, where it needs one."""


def digest(observations: Mapping[int, Sequence[np.ndarray]]) -> int:
    return hash(tuple((place, *(rows.tobytes() for rows in seen)) for place, seen in observations.items()))


def _bytes(layout: ObservationLayout, observation: Any) -> bytes:
    arrays = [leaf.numbers(observation, ()) for leaf in layout.leaves]
    for collection in layout.collections:
        arrays += [array for _, own in collection.contents(observation) for array in own]
    return b"".join(array.tobytes() for array in arrays)


class Inspected(EnvList):
    """These environments also look at what a step returns, before it is copied."""

    reuses_buffer = False
    info_keys: frozenset[Any] = frozenset()
    _previous: tuple[Any, bytes] | None = None

    def _write_observation(
        self, rollout: Rollout, row: int, n: int, observation: Any, info: Mapping[Any, Any]
    ) -> None:
        super()._write_observation(rollout, row, n, observation, info)
        if self.steps <= 50:  # Copies would spoil the timing.
            layout = rollout.interface.observations
            self.reuses_buffer |= bool(
                self._previous and _bytes(layout, self._previous[0]) != self._previous[1]
            )
            self._previous = observation, _bytes(layout, observation)
            self.info_keys = self.info_keys.union(info)


class Subject(NamedTuple):
    """The environment that is checked, with the interface by which each of its agents would read it."""

    source: Source
    interfaces: list[Interface]
    is_game: bool

    @classmethod
    def of(cls, source: Source, seen: Probe) -> "Subject":
        return cls(
            source, [seen.for_policy([place]).interface for place in range(len(seen.agents))], seen.is_game
        )


class Player:
    """A player raises the EnvError that training would. `starts` has a digest of each episode's first observations.

    Its actions depend on the `index` alone. Of a vector whose size is fixed it plays every member, and reports on the
    first.
    """

    audit: RewardAudit | None = None

    def __init__(self, subject: Subject, seed: int, index: int = 0, inspect: bool = False) -> None:
        source, placement = subject.source, Placement(range(index, index + 1), seed, "probe")
        if inspect and not (source.vectorized or subject.is_game):
            self.envs: Envs = Inspected(source, placement)
        else:
            self.envs = open_envs(source, placement, subject.is_game)
        self.interfaces, self.starts = subject.interfaces, list[int]()
        self.extremes = [Extremes(each.observations) for each in self.interfaces] if inspect else []
        self._total, self._length = 0.0, 0
        try:
            if inspect and isinstance(self.envs, Games) and isinstance(self.envs.games[0], AECAdapter):
                self.audit = RewardAudit(self.envs)
            pairs = enumerate(self.interfaces)
            selectors = [RandomSelector(self.envs, *pair, seed=0, modest=True) for pair in pairs]
            self._runners = [runner_for(self.envs, selector) for selector in selectors]
            for runner in self._runners:
                runner.encoded, runner.learning = True, bool(runner.rollout.interface.duration)
            self._collector = Collector(self.envs, self._runners)
            self._collector.begin()
            self._note_start()
        except BaseException:
            self.close()
            raise

    @property
    def seconds(self) -> float:
        """The time that the environment has taken."""
        return self._collector.env_seconds

    def step(self) -> Transition:
        step = self._advance()
        if step.ending:
            if not (isinstance(self.envs, Games) or self._runners[0].rollout.valid[0, 0]):
                self._advance()  # This vector environment spends a step on the reset.
                self._total, self._length = 0.0, 0
            self._note_start()
        return step

    def close(self) -> None:
        self.envs.close()

    def _advance(self) -> Transition:
        outcome, observations = self._collector.step(0), self._observations()
        rewards = [runner.rollout.rewards.item(0) for runner in self._runners]
        if not np.isfinite(rewards[0]):
            raise self.envs.fault(0, f"the reward is {rewards[0]}.")
        ending, batch = None, self._runners[0].rollout
        if isinstance(self.envs, Games):
            episode, turn = self.envs.episode(0), self.envs.turns[0]
            rewards = list(turn.rewards.values())
            if episode.over:
                ending = Ending(statistics.fmean(episode.returns.values()), episode.length, False)
            if self.audit:
                self.audit.compare()
        else:
            self._total, self._length = self._total + rewards[0], self._length + 1
            if batch.terminated[0, 0] or batch.truncated[0, 0]:
                ending = Ending(self._total, self._length, bool(batch.terminated[0, 0]))
                self._total, self._length = 0.0, 0
        durations = self._durations()
        if outcome:
            self._collector.restart(0)
        if not isinstance(self.envs, Games):
            batch.continue_from(batch)
        return Transition(observations, rewards, ending, durations)

    def _durations(self) -> list[float]:
        found = []
        for place, batch in enumerate(runner.rollout for runner in self._runners):
            if (taken := batch.durations) is None:
                continue
            has_result = batch.valid[:1]
            if isinstance(self.envs, Games):
                has_result = (batch.valid[1:] & ~batch.starts[1:]) | batch.truncated | batch.terminated
            for t, n in settle_durations(taken, has_result, batch.terminated)[:1]:
                problem = duration_problem(str(batch.interface.duration), taken[t, n])
                raise self.envs.fault(n, problem, agent=place)
            found += taken[has_result & ~batch.terminated].tolist()
        return found

    def _observations(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        found = {}
        for place, batch in enumerate(runner.rollout for runner in self._runners):
            if batch.valid[1, 0]:
                if problem := batch.interface.observations.first_non_finite(batch.features[1, 0]):
                    raise self.envs.fault(0, f"{problem}.", agent=place)
                layout, features = batch.interface.observations, batch.features[1, 0]
                if self.extremes:
                    self.extremes[place].add(layout, features)
                found[place] = layout.packed(features).copy(), batch.pixels[1, 0].copy()
        return found

    def _note_start(self) -> None:
        self.first = self._observations()
        self.starts.append(digest(self.first))
