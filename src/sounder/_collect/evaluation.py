"""Scoring a policy on whole episodes."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from sounder._agent.policy import Policy
from sounder._agent.runner import Runner
from sounder._collect.collector import Collector
from sounder._data.batch import Batch
from sounder._envs.base import Placement
from sounder._envs.opening import open_envs
from sounder._envs.source import Source
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder.errors import ConfigError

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
    """Episode `k` starts from `reset(seed=seed + k)`. Close it when done."""

    def __init__(self, source: Source, episodes: int, seed: int, at_once: int = _VECTOR_WIDTH) -> None:
        rounds = math.ceil(episodes / at_once) if source.vectorized else episodes
        self._episodes, self._seed, self._width = episodes, seed, math.ceil(episodes / rounds)
        self.envs = open_envs(source, Placement(range(self._width), seed, "eval"))

    def run(self, policy: Policy, deterministic: bool = True, max_steps: int = MAX_STEPS) -> Evaluation:
        architecture = policy.architecture
        if problem := architecture.interface.mismatch(self.envs.interface):
            raise ConfigError(f"The agent cannot play {self.envs.source.name}: {problem}.")
        collector = Collector(self.envs, Runner(policy.network, policy.weights, policy.scaling))
        batch = policy.network.blank_batch(_BUFFERED_STEPS, self._width)
        epsilon = GREEDY if deterministic or architecture.q_values else SAMPLE
        rounds = []
        for first in range(0, self._episodes, self._width):
            self.envs.reseed(self._seed + first)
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
        returns, lengths, playing = (
            np.zeros(self._width),
            np.zeros(self._width, int),
            np.ones(self._width, bool),
        )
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
