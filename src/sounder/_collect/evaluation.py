"""Scoring a policy on whole episodes."""

import contextlib
import dataclasses
import functools
import math
import pickle
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder import _shared_values
from sounder._agent.policy import Policy
from sounder._collect.collector import Collector
from sounder._data.batch import Batch
from sounder._envs.base import Placement
from sounder._envs.generators import Generators
from sounder._envs.interface import Interface
from sounder._envs.opening import open_envs
from sounder._envs.source import Source
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder._seeding import derive, seed_globals
from sounder._workers import open_pool
from sounder._workers.pool import Lost, pack_factory
from sounder.errors import ConfigError, WorkerError

MAX_STEPS = 30_000
"""The default cap on an episode, a little above the length of the longest Atari game."""
_VECTOR_WIDTH, _BUFFERED_STEPS = 16, 16


@dataclass(frozen=True)
class Evaluation:
    """Each episode's return and length, and how many were `capped` at `max_steps` before they ended."""

    returns: list[float]
    lengths: list[int]
    capped: int = 0

    @property
    def mean(self) -> float:
        return statistics.fmean(self.returns)

    @property
    def std(self) -> float:
        return statistics.pstdev(self.returns)

    def __str__(self) -> str:
        capped = f"; {self.capped} stopped at {max(self.lengths):,} steps" if self.capped else ""
        count = len(self.returns)
        return f"return {self.mean:,.2f} ± {self.std:,.2f} over {count} episode{'s' * (count != 1)}{capped}"


class Evaluator:
    """Episode `k` starts from `reset(seed=seed + k)`, with the global generators seeded too. Close it when done."""

    def __init__(
        self, source: Source, episodes: int, seed: int, at_once: int = _VECTOR_WIDTH, watched: bool = False
    ) -> None:
        rounds = math.ceil(episodes / at_once) if source.vectorized else episodes
        self._episodes, self._seed, self._width = episodes, seed, math.ceil(episodes / rounds)
        self._generators, self._unplayed = Generators(), True
        placement = Placement(
            range(self._width), seed, "eval", watched=watched, one_episode=True, on_seed=self._generators.seed
        )
        with self._generators:
            seed_globals(derive(seed, "making"))
            self.envs = open_envs(source, placement)

    def interface(self) -> Interface:
        return self.envs.interface

    def run(self, policy: Policy, deterministic: bool = True, max_steps: int = MAX_STEPS) -> Evaluation:
        architecture = policy.architecture
        if problem := architecture.interface.mismatch(self.envs.interface):
            raise ConfigError(f"The agent cannot play {self.envs.source.name}: {problem}.")
        collector = Collector(self.envs, policy.runner())
        batch = policy.network.blank_batch(_BUFFERED_STEPS, self._width)
        epsilon = GREEDY if deterministic or architecture.q_values else SAMPLE
        rounds = []
        with self._generators:
            for seed in range(self._seed, self._seed + self._episodes, self._width):
                if not self._unplayed:  # Opening them was the first episode's reset.
                    self.envs.reseed(seed)
                self._unplayed = False
                self._generators.seed_steps(seed)
                rounds.append(self._play(collector, batch, epsilon, max_steps))
                self.envs.infos.clear()
        returns, lengths, playing = (
            np.concatenate(part)[: self._episodes] for part in zip(*rounds, strict=True)
        )
        return Evaluation(returns.tolist(), lengths.tolist(), int(playing.sum()))

    def close(self) -> None:
        self.envs.close()

    def _play(
        self, collector: Collector, batch: Batch, epsilon: float, max_steps: int
    ) -> tuple[np.ndarray, ...]:
        """One episode in each environment. Counting later ones too would favour the short."""
        returns = np.zeros(self._width)
        lengths = np.zeros(self._width, int)
        playing = np.ones(self._width, bool)
        collector.begin(batch)
        for step in range(max_steps):
            t = step % batch.steps
            if t == 0 and step:
                batch.continue_from(batch)
            collector.step(batch, t, epsilon)
            np.add(returns, batch.rewards[t], out=returns, where=playing)
            lengths += playing
            playing &= ~batch.starts[t + 1]
            if not np.count_nonzero(playing):
                break
        for n in np.flatnonzero(~np.isfinite(returns)):
            raise self.envs.fault(int(n), "a reward of this episode is not finite.")
        return returns, lengths, playing


class _InWorker(Evaluator):
    def run_packed(self, packed: bytes, deterministic: bool, max_steps: int) -> Evaluation:
        policy = pickle.loads(packed)()
        with _shared_values.showing(policy.shared or None):
            return self.run(policy, deterministic, max_steps)


class TimedEvaluator:
    """An `Evaluator` in a process of its own. If that hangs or dies, `may_replace` is told why, and decides."""

    def __init__(
        self, source: Source, episodes: int, seed: int, timeout: float, may_replace: Callable[[str], bool]
    ) -> None:
        self._name, self._may_replace = source.name, may_replace
        self._factory = functools.partial(_InWorker, source, episodes, seed, watched=True)
        with contextlib.ExitStack() as opened:
            self._pool = opened.enter_context(open_pool("local", 1, timeout=timeout))
            self._pool.start(0, self._factory)
            opened.pop_all()

    def interface(self) -> Interface:
        return self._call("interface")

    def run(self, policy: Policy, deterministic: bool = True, max_steps: int = MAX_STEPS) -> Evaluation:
        if policy.compiled and policy.network.compiled_graph():
            policy = dataclasses.replace(policy, network=policy.network.without_code())
        return self._call("run_packed", pack_factory(lambda: policy), deterministic, max_steps)

    def close(self) -> None:
        self._pool.close()

    def _call(self, method: str, *arguments: Any) -> Any:
        while True:
            self._pool.submit(0, method, *arguments)
            while (event := self._pool.receive(1.0)) is None:
                pass
            if not isinstance(event, Lost):
                return event.value
            problem = f"The evaluation's environment of {self._name} {event.reason}"
            if not self._may_replace(problem):
                raise WorkerError(problem)
            self._pool.start(0, self._factory)


def open_evaluator(
    source: Source,
    episodes: int,
    seed: int,
    timeout: float | None,
    may_replace: Callable[[str], bool] = lambda problem: False,
) -> Evaluator | TimedEvaluator:
    """`timeout` limits each constructor, reset and step of the environment."""
    if timeout is None:
        return Evaluator(source, episodes, seed)
    return TimedEvaluator(source, episodes, seed, timeout, may_replace)
