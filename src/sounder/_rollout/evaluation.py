"""Scoring a player on whole episodes."""

import contextlib
import dataclasses
import functools
import math
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

import numpy as np

from sounder import _shared_values
from sounder._agent.policy import Policy
from sounder._envs import infos
from sounder._envs.base import Placement
from sounder._envs.env_list import EnvList
from sounder._envs.games import Games
from sounder._envs.generators import Generators
from sounder._envs.opening import open_envs
from sounder._envs.source import Source
from sounder._envs.vector import EnvVector
from sounder._rollout.collector import Collector, seat_player
from sounder._rollout.mapping import Players, by_place
from sounder._rollout.matches import Series
from sounder._rollout.outcomes import MAX_STEPS, Evaluation
from sounder._rollout.runners import runner_for
from sounder._seeding import derive, seed_globals
from sounder._specs.interface import Interface
from sounder._workers import open_pool
from sounder._workers.pool import Lost, pack_factory
from sounder.errors import ConfigError, WorkerError

VECTOR_WIDTH, _BUFFERED_STEPS = 16, 16

Player = Policy | Callable[..., Any] | Literal["random"] | Players
"""Only a policy can play more than one episode at once."""


class Evaluator:
    """Episode `k` starts from `reset(seed=seed + k)`, with the global generators seeded too. Close it when done."""

    def __init__(self, source: Source, episodes: int, seed: int, at_once: int, watched: bool = False) -> None:
        rounds = math.ceil(episodes / at_once) if source.vectorized else episodes
        self._seeds, width = range(seed, seed + episodes), math.ceil(episodes / rounds)
        self._generators, self._unplayed = Generators(), True
        placement = Placement(
            range(width), seed, "eval", watched=watched, one_episode=True, on_seed=self._generators.seed
        )
        with self._generators:
            seed_globals(derive(seed, "making"))
            self._envs = open_envs(source, placement)
        self._width = len(self._envs.placement.indices)  # A simulator may fix its vector's size.

    def interfaces(self) -> dict[Any, Interface]:
        """Return each agent's interface, by its name."""
        return dict(zip(self._envs.agents, self._envs.interfaces, strict=True))

    def use_seeds(self, seeds: range) -> None:
        """From now on, play an episode from each of these."""
        self._unplayed &= seeds.start == self._seeds.start
        self._seeds = seeds

    def run(
        self,
        player: Player,
        deterministic: bool | None = None,
        max_steps: int = MAX_STEPS,
        opening: int | None = None,
    ) -> Evaluation:
        """One player plays every agent. `opening` is as for `evaluate`."""
        envs, agents = self._envs, self._envs.agents
        players = player if isinstance(player, Players) else Players(dict.fromkeys(agents, player), agents)
        collector = self._seat(players, deterministic)
        with self._generators:
            if isinstance(envs, Games):
                series = Series(envs, collector, functools.partial(self._rounds, collector), max_steps)
                return series.evaluate(by_place(dict.fromkeys(players.scored), agents), opening)
            if opening:
                raise ConfigError(f"opening is for games, and {envs.source.name} has one agent.")
            played = [each for _ in self._rounds(collector) for each in self._play(collector, max_steps)]
        returns, lengths, capped, last_infos, totals = zip(*played[: len(self._seeds)], strict=True)
        return Evaluation(list(returns), list(lengths), sum(capped), last_infos, _sums=totals)

    def close(self) -> None:
        self._envs.close()

    def _seat(self, players: Players, deterministic: bool | None) -> Collector:
        envs = self._envs
        if envs.agents == [None] and list(players.by_agent) != [None]:
            raise ConfigError(f"These are players for several agents, and {envs.source.name} has one.")
        seated = by_place(players.by_agent, envs.agents)
        if missing := [repr(name) for place, name in enumerate(envs.agents) if place not in seated]:
            raise ConfigError(
                f"No player is given for {', '.join(missing)}. Each needs an Agent, a function or 'random'."
            )
        selectors = [seat_player(envs, place, each, deterministic) for place, each in seated.items()]
        for each in seated.values():
            if isinstance(each, Policy):
                self._warn_of_other_units(each.architecture.interface)
        return Collector(envs, [runner_for(envs, selector, _BUFFERED_STEPS) for selector in selectors])

    def _warn_of_other_units(self, interface: Interface) -> None:
        """Other code may do the same arithmetic as a frozen normaliser, so a difference is no error."""
        name, wrapper = self._envs.source.name, self._envs.frozen_normaliser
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

    def _rounds(self, collector: Collector) -> Iterator[int]:
        """Begin an episode in every environment, each time from the next seeds, until there have been enough."""
        for seed in self._seeds[:: self._width]:
            if not self._unplayed:  # Opening them was the first episode's reset.
                self._envs.reseed(seed)
            self._unplayed = False
            self._generators.seed_steps(seed)
            collector.begin()
            yield seed
            self._envs.infos.clear()

    def _play(self, collector: Collector, max_steps: int) -> list[tuple[Any, ...]]:
        """Play one episode in each environment of one agent, since counting later ones would favour the short.

        Return each one's return, its length, whether it was capped, its last info, and the sums of its infos.
        """
        envs, batch = cast(EnvList | EnvVector, self._envs), collector.runners[0].rollout
        returns, lengths = np.zeros(self._width), np.zeros(self._width, int)
        playing, taken = np.ones(self._width, bool), 0
        last_infos: list[dict[Any, Any]] = [{}] * self._width
        totals: list[dict[str, float]] = [{}] * self._width
        while taken < max_steps and np.count_nonzero(playing):
            t = taken % batch.steps
            if t == 0 and taken:
                batch.continue_from(batch)
            end = collector.advance(t, min(batch.steps, t + max_steps - taken))
            np.add(returns, batch.rewards[t:end].sum(0, np.float64), out=returns, where=playing)
            np.add(lengths, end - t, out=lengths, where=playing)
            taken += end - t
            for n in np.flatnonzero(playing & (batch.starts[end] | (taken == max_steps))).tolist():
                last_infos[n], totals[n] = infos.kept(envs.latest_info(n)), envs.totals(n)
            playing &= ~batch.starts[end]
        for n in np.flatnonzero(~np.isfinite(returns)).tolist():
            raise envs.fault(n, "a reward of this episode is not finite.")
        return list(
            zip(returns.tolist(), lengths.tolist(), playing.tolist(), last_infos, totals, strict=True)
        )


class _InWorker(Evaluator):
    def run_packed(self, packed: bytes, seeds: range, *settings: Any) -> Evaluation:
        self.use_seeds(seeds)
        player = pickle.loads(packed)()
        players = player.by_agent.values() if isinstance(player, Players) else [player]
        with _shared_values.showing(
            next((x.shared for x in players if isinstance(x, Policy) and x.shared), None)
        ):
            evaluation = self.run(player, *settings)
        for info in (info for each in (evaluation, *evaluation.by_agent.values()) for info in each.infos):
            info |= {key: _sendable(value) for key, value in info.items()}
        return evaluation


def _without_code(player: Any) -> Any:
    """Return a player whose compiled networks travel as graphs."""
    if isinstance(player, Players):
        return player._replace(by_agent={name: _without_code(each) for name, each in player.by_agent.items()})
    if isinstance(player, Policy) and player.compiled and player.network.compiled_graph():
        return dataclasses.replace(player, network=player.network.without_code())
    return player


def _sendable(value: Any) -> Any:
    """Return a value or, if it cannot leave its process, as a simulator's handle cannot, its `repr`."""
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
        self._name, self._may_replace, self._seeds = source.name, may_replace, range(seed, seed + episodes)
        self._factory = functools.partial(_InWorker, source, episodes, seed, at_once, watched=True)
        with contextlib.ExitStack() as opened:
            self._pool = opened.enter_context(open_pool("local", 1, timeout=timeout))
            self._pool.start(0, self._factory)
            opened.pop_all()

    def interfaces(self) -> dict[Any, Interface]:
        return self._call("interfaces")

    def use_seeds(self, seeds: range) -> None:
        self._seeds = seeds

    def run(
        self,
        player: Player,
        deterministic: bool | None = None,
        max_steps: int = MAX_STEPS,
        opening: int | None = None,
    ) -> Evaluation:
        player = _without_code(player)
        return self._call(
            "run_packed", pack_factory(lambda: player), self._seeds, deterministic, max_steps, opening
        )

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
) -> Evaluator | TimedEvaluator:
    """`timeout` limits each constructor, reset and step of the environment."""
    if timeout is None:
        return Evaluator(source, episodes, seed, at_once)
    return TimedEvaluator(source, episodes, seed, at_once, timeout, may_replace)
