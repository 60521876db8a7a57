"""Scoring a player on whole episodes."""

import contextlib
import dataclasses
import functools
import math
import pickle
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from sounder import _shared_values
from sounder._agent.policy import Policy
from sounder._data.batch import Batch
from sounder._envs import infos
from sounder._envs.base import Placement, SeveralAgents
from sounder._envs.generators import Generators
from sounder._envs.opening import open_envs
from sounder._envs.source import Source
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder._rollout.baselines import Chance, Scripted
from sounder._rollout.collector import Collector
from sounder._rollout.game_evaluation import GameEvaluator, Seating
from sounder._rollout.outcomes import MAX_STEPS, Evaluation
from sounder._seeding import derive, seed_globals
from sounder._specs.interface import Interface
from sounder._workers import open_pool
from sounder._workers.pool import Lost, pack_factory
from sounder.errors import ConfigError, WorkerError

VECTOR_WIDTH, _BUFFERED_STEPS = 16, 16

Player = Policy | Callable[..., Any] | Literal["random"] | Seating
"""Only a policy can play more than one episode at once."""
_Advance = Callable[[Batch, int, int], int]
"""As `Collector.advance`."""


class Evaluator:
    """Episode `k` starts from `reset(seed=seed + k)`, with the global generators seeded too. Close it when done."""

    def __init__(self, source: Source, episodes: int, seed: int, at_once: int, watched: bool = False) -> None:
        rounds = math.ceil(episodes / at_once) if source.vectorized else episodes
        self._episodes, self._seed, self._width = episodes, seed, math.ceil(episodes / rounds)
        self._generators, self._unplayed = Generators(), True
        placement = Placement(
            range(self._width), seed, "eval", watched=watched, one_episode=True, on_seed=self._generators.seed
        )
        with self._generators:
            seed_globals(derive(seed, "making"))
            self.envs = open_envs(source, placement)
        self._width = len(self.envs.placement.indices)  # A simulator may fix its vector's size.

    def interface(self) -> Interface:
        return self.envs.interface

    def run(self, player: Player, deterministic: bool = True, max_steps: int = MAX_STEPS) -> Evaluation:
        batch, begin, advance = self._seat(player, deterministic)
        rounds, last_infos = [], list[dict[Any, Any]]()
        with self._generators:
            for seed in range(self._seed, self._seed + self._episodes, self._width):
                if not self._unplayed:  # Opening them was the first episode's reset.
                    self.envs.reseed(seed)
                self._unplayed = False
                self._generators.seed_steps(seed)
                begin(batch)
                rounds.append(self._play(batch, advance, max_steps, last_infos))
                self.envs.infos.clear()
        returns, lengths, playing = (
            np.concatenate(part)[: self._episodes] for part in zip(*rounds, strict=True)
        )
        return Evaluation(
            returns.tolist(), lengths.tolist(), int(playing.sum()), last_infos[: self._episodes]
        )

    def close(self) -> None:
        self.envs.close()

    def _seat(self, player: Player, deterministic: bool) -> tuple[Batch, Callable[[Batch], None], _Advance]:
        """A batch to play in, and how to begin it and to take steps."""
        if isinstance(player, Seating):
            raise ConfigError(f"These are players for several agents, and {self.envs.source.name} has one.")
        if not isinstance(player, Policy):
            baseline = (
                Scripted(self.envs, player)
                if callable(player)
                else Chance(self.envs, derive(self._seed, "actions"))
            )
            return baseline.blank_batch(_BUFFERED_STEPS), baseline.begin, baseline.advance
        interface = player.architecture.interface.for_acting_in(
            self.envs.interface, player.architecture.visible_space
        )
        if problem := interface.mismatch(self.envs.interface):
            raise ConfigError(f"The agent cannot play {self.envs.source.name}: {problem}.")
        self._warn_of_other_units(interface)
        collector = Collector(self.envs, player.runner())
        epsilon = GREEDY if deterministic or player.architecture.q_values else SAMPLE
        batch = Batch(interface, player.network.blank_batch(_BUFFERED_STEPS, self._width).block)
        return batch, collector.begin, functools.partial(collector.advance, epsilon=epsilon)

    def _warn_of_other_units(self, interface: Interface) -> None:
        """Other code may do the same arithmetic as a frozen normaliser, so a difference is no error."""
        name, wrapper = self.envs.source.name, self.envs.frozen_normaliser
        if wrapper and interface.prenormalised is False:
            warnings.warn(
                f"The agent learnt from plain observations, and those of {name} come through a frozen {wrapper}. "
                "Take it out: the agent normalises by itself.",
                stacklevel=1,
            )
        elif interface.prenormalised and not wrapper:
            warnings.warn(
                f"The agent learnt through a normaliser with frozen statistics, and {name} has none. Wrap it as in "
                "training.",
                stacklevel=1,
            )

    def _play(
        self,
        batch: Batch,
        advance: _Advance,
        max_steps: int,
        last_infos: list[dict[Any, Any]],
    ) -> tuple[np.ndarray, ...]:
        """One episode in each environment. Counting later ones too would favour the short."""
        returns = np.zeros(self._width)
        lengths = np.zeros(self._width, int)
        playing = np.ones(self._width, bool)
        ended: dict[int, dict[Any, Any]] = {}
        taken = 0
        while taken < max_steps:
            t = taken % batch.steps
            if t == 0 and taken:
                batch.continue_from(batch)
            end = advance(batch, t, min(batch.steps, t + max_steps - taken))
            np.add(returns, batch.rewards[t:end].sum(0, np.float64), out=returns, where=playing)
            np.add(lengths, end - t, out=lengths, where=playing)
            taken += end - t
            if np.count_nonzero(ending := playing & batch.starts[end]):
                ended |= self._infos_of(ending)
                playing &= ~ending
                if not playing.any():
                    break
        for n in np.flatnonzero(~np.isfinite(returns)):
            raise self.envs.fault(int(n), "a reward of this episode is not finite.")
        ended |= self._infos_of(playing)
        last_infos += [ended[n] for n in range(self._width)]
        return returns, lengths, playing

    def _infos_of(self, chosen: np.ndarray) -> dict[int, dict[Any, Any]]:
        return {n: infos.kept(self.envs.latest_info(n)) for n in np.flatnonzero(chosen).tolist()}


def _open_here(
    source: Source, episodes: int, seed: int, at_once: int, watched: bool = False
) -> Evaluator | GameEvaluator:
    try:
        return Evaluator(source, episodes, seed, at_once, watched)
    except SeveralAgents:
        return GameEvaluator(source, episodes, seed, watched)


class _InWorker:
    def __init__(self, *arguments: Any) -> None:
        self._evaluator = _open_here(*arguments, watched=True)  # type: ignore[misc]
        self.interface, self.close = self._evaluator.interface, self._evaluator.close

    def run_packed(self, packed: bytes, deterministic: bool, max_steps: int) -> Evaluation:
        player = pickle.loads(packed)()
        players = player.players.values() if isinstance(player, Seating) else [player]
        with _shared_values.showing(
            next((x.shared for x in players if isinstance(x, Policy) and x.shared), None)
        ):
            evaluation = self._evaluator.run(player, deterministic, max_steps)
        for info in (info for each in (evaluation, *evaluation.by_agent.values()) for info in each.infos):
            info |= {key: _sendable(value) for key, value in info.items()}
        return evaluation


def _sendable(value: Any) -> Any:
    """What cannot leave its process, such as a simulator's handle, becomes its `repr`."""
    try:
        return pickle.loads(pickle.dumps(value))
    except Exception:
        return repr(value)


class TimedEvaluator:
    """An `Evaluator` in a process of its own. If that hangs or dies, `may_replace` is told why, and decides."""

    def __init__(
        self,
        source: Source,
        episodes: int,
        seed: int,
        at_once: int,
        timeout: float,
        may_replace: Callable[[str], bool],
    ) -> None:
        self._name, self._may_replace = source.name, may_replace
        self._factory = functools.partial(_InWorker, source, episodes, seed, at_once)
        with contextlib.ExitStack() as opened:
            self._pool = opened.enter_context(open_pool("local", 1, timeout=timeout))
            self._pool.start(0, self._factory)
            opened.pop_all()

    def interface(self) -> Interface | None:
        return self._call("interface")

    def run(self, player: Player, deterministic: bool = True, max_steps: int = MAX_STEPS) -> Evaluation:
        if isinstance(player, Policy) and player.compiled and player.network.compiled_graph():
            player = dataclasses.replace(player, network=player.network.without_code())
        return self._call("run_packed", pack_factory(lambda: player), deterministic, max_steps)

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
    at_once: int = VECTOR_WIDTH,
) -> Evaluator | GameEvaluator | TimedEvaluator:
    """`timeout` limits each constructor, reset and step of the environment."""
    if timeout is None:
        return _open_here(source, episodes, seed, at_once)
    return TimedEvaluator(source, episodes, seed, at_once, timeout, may_replace)
