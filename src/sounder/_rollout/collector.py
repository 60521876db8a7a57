"""The one loop that steps environments: runners act, environments step, runners observe."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import Batch
from sounder._data.metrics import Metrics
from sounder._envs.base import Envs
from sounder._envs.games import Games
from sounder._kernels.cache import clock
from sounder._kernels.sampling import GREEDY, SAMPLE
from sounder._planning.player import SearchingPolicy
from sounder._rollout.mapping import PolicyMapping
from sounder._rollout.referee import Match, Referee, Versions
from sounder._rollout.runners import PolicyRunner, TurnRunner, runner_for
from sounder._rollout.selectors import PolicySelector, Selector, selector_for
from sounder._rollout.trajectories import StepBuilder, TrajectoryBuilder, TurnBuilder
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._envs.compiled.envs import CompiledEnvs
    from sounder._envs.compiled.games import CompiledGames
    from sounder._rollout.compiled import CompiledRollout
    from sounder._rollout.compiled_turns import CompiledTurns

_PATIENCE = 8
"""A rollout ends after this many steps for each that its agents could take, even if the learners seldom get a turn."""


class Collector:
    """The `runners` between them play every agent. In training, a `referee` keeps the score of games."""

    def __init__(self, envs: Envs, runners: Sequence[PolicyRunner], referee: Referee | None = None) -> None:
        self.envs, self.runners, self._referee = envs, runners, referee
        self._builders = [runner for runner in runners if isinstance(runner, TrajectoryBuilder)]
        self._twin = _compiled_twin(envs, runners[0])
        self._game_twin = _compiled_game_twin(envs, runners, referee)
        self._begun = False
        self.env_seconds = 0.0
        self.restarting = False
        """Whether it is in the middle of beginning new episodes."""

    def begin(self) -> None:
        """Show the runners the environments' first observations."""
        self._begun = True
        if self._referee:
            self._referee.arrange(range(len(self.envs.placement.indices)))
        self.envs.begin(self.runners)
        for runner in self.runners:
            runner.begin()

    def step(self, t: int) -> int:
        """Take step `t`, and return what `Envs.step` does. Unless that is `RUNNING`, `restart` comes next."""
        runners = self.runners
        for runner in runners:
            runner.act(t)
        started = perf_counter()
        outcome = self.envs.step(runners, t)
        self.env_seconds += perf_counter() - started
        for runner in runners:
            runner.observe(t, outcome)
        return outcome

    def restart(self, t: int) -> None:
        """Begin new episodes where step `t` ended one."""
        if self._referee:
            self._referee.end_games()
        started = perf_counter()
        self.restarting = True
        self.envs.reset(self.runners, t)
        self.restarting = False
        self.env_seconds += perf_counter() - started
        for runner in self.runners:
            runner.restart(t)

    def advance(self, first: int, stop: int) -> int:
        """Take some of the steps from `first` to `stop`, where each has a row, and return the row that they lead to.

        Under `one_episode`, only the last of them can have ended an episode.
        """
        if self._twin and self._twin.is_ready(first):
            started = self.envs.clock()
            t = self._twin.advance(first, stop)
            self.env_seconds += self.envs.clock() - started
            return t
        for t in range(first, stop):
            if self.step(t):
                self.restart(t)
                return t + 1
        return stop

    def collect(
        self,
        batches: Sequence[Batch],
        epsilon: float,
        gamma: float,
        metrics: Metrics,
        relative_gamma: bool = False,
    ) -> list[Match]:
        """Fill a batch for each learning policy, and return the matches that ended against earlier versions."""
        started, self.env_seconds, envs = clock(), 0.0, self.envs
        for number, builder in enumerate(self._builders):
            builder.open(batches[number], epsilon)
        if not self._begun:
            self.begin()
        self._fill(batches[0].steps)
        for builder in self._builders:
            builder.close(gamma, relative_gamma, metrics)
        matches = self._referee.report(metrics) if self._referee else []
        for name, mean, episodes in envs.take_measures():
            metrics.log_info(name, mean, episodes)
        if envs.failures:
            metrics.failures += envs.failures
            envs.failures.clear()
        metrics.totals["time_env"] += self.env_seconds
        metrics.totals["time_act"] += clock() - started - self.env_seconds
        return matches

    def _fill(self, steps: int) -> None:
        if not isinstance(games := self.envs, Games):
            t = 0
            while t < steps:
                t = self.advance(t, steps)
            return
        stop, twin = games.steps + _PATIENCE * steps * len(games.agents), self._game_twin
        while games.steps < stop:
            games.paused[:] = False
            for builder in cast(list[TurnBuilder], self._builders):
                games.paused |= builder.full_games()
            if np.count_nonzero(games.paused) == len(games.paused):
                break
            if twin and twin.is_ready():
                started = games.clock()
                ended = twin.advance(stop - games.steps)
                self.env_seconds += games.clock() - started
            else:
                ended = self.step(0)
            if ended:
                self.restart(0)


def seat_player(envs: Envs, place: int, player: Any, deterministic: bool | None) -> Selector:
    """Return the selector by which any player, a `Planner` too, plays one agent without learning."""
    selector = selector_for(envs, place, player, deterministic)
    if not isinstance(player, SearchingPolicy):
        return selector
    from sounder._rollout.searching import SearchSelector  # Other runs need not load search.

    return SearchSelector.of_planner(envs, place, player, GREEDY if deterministic in (None, True) else SAMPLE)


def training_collector(
    envs: Envs,
    mapping: PolicyMapping,
    networks: Sequence[tuple[Runner, Runner]],
    for_replay: bool,
    versions: Versions | None = None,
    selector: Callable[[Envs, Sequence[int], Runner], PolicySelector] = PolicySelector,
) -> Collector:
    """Return a collector for a mapping's policies, each given by the network that acts and the one that values."""
    if envs.agents != mapping.agents:
        raise ConfigError(f"One environment has the agents {envs.agents}, and another {mapping.agents}.")
    learners = []
    for places, (runner, critic) in zip(mapping.policies.values(), networks, strict=True):
        if problem := runner.network.architecture.interface.mismatch(envs.interfaces[places[0]]):
            raise ConfigError(
                f"Environment {envs.placement.indices[0]} differs from the first, so the agent cannot play it: "
                f"{problem}."
            )
        learners.append((selector(envs, places, runner), critic, for_replay))
    if not isinstance(envs, Games):
        return Collector(envs, [StepBuilder(envs, *learners[0])])
    builders = [TurnBuilder(envs, *each) for each in learners]
    fixed = [
        runner_for(envs, seat_player(envs, place, player, deterministic=False))
        for place, player in mapping.fixed.items()
    ]
    return Collector(envs, [*builders, *fixed], Referee(envs, mapping, builders, versions))


def _can_do_without_python(envs: Envs) -> bool:
    """Return False if Python must look in after every step: to take it, to time it, or to replace what raised."""
    return envs.compiled and not (envs.placement.watched or envs.placement.restart)


def _compiled_game_twin(
    envs: Envs, runners: Sequence[PolicyRunner], referee: Referee | None
) -> "CompiledTurns | None":
    """Return None unless games are trained in, and kernels can choose for every player."""
    if not (referee and _can_do_without_python(envs)):
        return None
    from sounder._rollout.compiled_turns import CompiledTurns, can_choose

    if not all(can_choose(runner.selector) for runner in runners):
        return None
    return CompiledTurns(cast("CompiledGames", envs), cast(Sequence[TurnRunner], runners), referee)


def _compiled_twin(envs: Envs, runner: PolicyRunner) -> "CompiledRollout | None":
    """Return None unless there is one agent, and kernels can choose for it."""
    if isinstance(envs, Games) or not _can_do_without_python(envs):
        return None
    if type(runner.selector) is not PolicySelector or runner.selector.runner.in_parts:
        return None
    from sounder._rollout.compiled import CompiledRollout  # Other runs need not compile its kernels.

    return CompiledRollout(cast("CompiledEnvs", envs), runner, runner.selector)
