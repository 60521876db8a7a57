"""Acting in environments. Time limits, memory, feedback and episode totals are settled here, once."""

from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, cast

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import Batch, diagnose
from sounder._data.metrics import AGENT_EPISODES, Metrics
from sounder._envs.base import TRUNCATED, Envs
from sounder._rollout.episodes import EpisodeTotals
from sounder._seeding import derive
from sounder._specs import feedback
from sounder.errors import SounderError

if TYPE_CHECKING:
    from sounder._envs.compiled.envs import CompiledEnvs
    from sounder._rollout.rollout import CompiledRollout


class Collector:
    """Fills batches, each beginning where the last one ended. `critic` values the states to bootstrap from.

    `for_replay` keeps the last observation of every episode, however it ended, and scores no actions.
    """

    def __init__(
        self, envs: Envs, runner: Runner, critic: Runner | None = None, for_replay: bool = False
    ) -> None:
        self.envs, self._runner, self._critic, self._for_replay = envs, runner, critic or runner, for_replay
        architecture = runner.network.architecture
        self._layout, self._feedback = architecture.interface.actions, architecture.feedback
        indices, seed = envs.placement.indices, envs.placement.seed
        self._streams = np.array([derive(seed, "actions", index) for index in indices], np.uint64)
        self._commands = np.zeros((len(indices), self._layout.continuous), np.float32)
        self._clip = bool(envs.source.atari and envs.source.atari.clip_rewards)
        self._totals = EpisodeTotals(len(indices), self._clip)
        self._previous: Batch | None = None
        self._env_seconds = 0.0
        self._rollout = _compiled_rollout(envs, runner, self._critic, for_replay)

    def begin(self, batch: Batch) -> None:
        """Put the environments' first observations in row 0."""
        batch.features[-1] = 0
        self.envs.begin(batch, batch.steps)
        batch.starts[-1] = batch.valid[-1] = True
        batch.continue_from(batch)

    def advance(self, batch: Batch, t: int, stop: int, epsilon: float) -> int:
        """Take one or more of the steps from `t` to `stop`, and return the row that they lead to.

        Under `one_episode`, only the last of them can have ended an episode.
        """
        if not (self._rollout and self._rollout.is_ready(t)):
            self.step(batch, t, epsilon)
            return t + 1
        started = self.envs.clock()
        t, failed = self._rollout.advance(batch, t, stop, self._streams, epsilon, self._commands)
        self._env_seconds += self.envs.clock() - started
        if failed >= 0:
            raise self._cannot_act(batch, t, failed)
        return t

    def step(self, batch: Batch, t: int, epsilon: float) -> None:
        if (failed := self._runner.act(batch, t, self._streams, epsilon, self._commands)) >= 0:
            raise self._cannot_act(batch, t, failed)
        started = perf_counter()
        outcome = self.envs.step(batch, t, batch.actions[t], self._commands)
        self._env_seconds += perf_counter() - started
        if width := self._feedback:
            after = batch.features[t + 1, :, -width:]
            feedback.advance(self._layout, batch.features[t, :, -width:], batch.actions[t], after)
            after[:, feedback.REWARD] = batch.rewards[t].clip(-1, 1) if self._clip else batch.rewards[t]
        if outcome:
            self._require_finite(batch, t + 1)
            if self._for_replay:
                batch.keep_finals(t, batch.truncated[t] | batch.terminated[t])
            elif outcome == TRUNCATED:
                batch.final_values[t] = self._critic.value(batch, t + 1)
                batch.keep_finals(t, batch.truncated[t])
            started = perf_counter()
            self.envs.reset(batch, t)
            self._env_seconds += perf_counter() - started
        if width:
            batch.features[t + 1, batch.starts[t + 1], -width:] = 0

    def collect(
        self, batches: Sequence[Batch], epsilon: float, gamma: float, metrics: Metrics
    ) -> list[tuple[float, float]]:
        (batch,) = batches
        started, self._env_seconds = perf_counter(), 0.0
        self._runner.recheck()
        self._critic.recheck()
        if self._previous is None:
            self.begin(batch)
        else:
            batch.continue_from(self._previous)
        self._previous, batch.keeps_every_final = batch, self._for_replay
        t = 0
        while t < batch.steps:
            t = self.advance(batch, t, batch.steps, epsilon)
        self._require_finite(batch, batch.steps)
        if not self._for_replay:
            self._critic.value(batch, batch.steps)
            self._runner.score(batch)
        if not self._totals.follow(batch, gamma):
            t, n = np.argwhere(~np.isfinite(batch.rewards))[0]
            raise self.envs.fault(
                n, f"the reward is {batch.rewards[t, n]}.", self.envs.steps - batch.steps + t + 1
            )
        if self.envs.failures:
            cut_before_gaps(batch)
        batch.moves[0, 0] = np.count_nonzero(batch.valid[:-1])
        self._report(batch, metrics, perf_counter() - started)
        return []

    def _report(self, batch: Batch, metrics: Metrics, seconds: float) -> None:
        envs = self.envs
        metrics.totals["time_env"] += self._env_seconds
        metrics.totals["time_act"] += seconds - self._env_seconds
        metrics.totals[AGENT_EPISODES] += np.count_nonzero(batch.episode_lengths)
        for name, mean, episodes in envs.take_measures():
            metrics.log_info(name, mean, episodes)
        if envs.failures:
            metrics.failures += envs.failures
            envs.failures.clear()

    def _require_finite(self, batch: Batch, t: int) -> None:
        finite = np.isfinite(batch.features[t])
        if np.count_nonzero(finite) < finite.size:
            raise self._cannot_act(batch, t, int(finite.all(1).argmin()))

    def _cannot_act(self, batch: Batch, t: int, n: int) -> SounderError:
        return cannot_act(batch, t, n, lambda problem: self.envs.fault(n, problem))


def cannot_act(batch: Batch, t: int, n: int, blame: Callable[[str], SounderError]) -> SounderError:
    """`blame` makes the error for a fault of the environment."""
    if problem := diagnose(batch, t, n):
        return blame(f"{problem}.")
    return SounderError(
        "The network's output is not finite, although its input is. Lower lr, or look for a division by "
        "zero, the log of zero or an index out of range in your module."
    )


def _compiled_rollout(
    envs: Envs, runner: Runner, critic: Runner, for_replay: bool
) -> "CompiledRollout | None":
    """None if Python must look in after every step, to time it or to replace an environment that raised."""
    if not envs.compiled or envs.placement.watched or envs.placement.restart:
        return None
    from sounder._rollout.rollout import CompiledRollout  # Other runs need not compile its kernels.

    return CompiledRollout(cast("CompiledEnvs", envs), runner, critic, for_replay)


def cut_before_gaps(batch: Batch) -> None:
    """Where an episode's next step is missing, as when an environment raised, the step before is like a time limit."""
    cut = batch.valid[:-2] & ~batch.valid[1:-1] & ~batch.starts[1:-1]
    batch.truncated[:-1] |= cut
    np.copyto(batch.final_values[:-1], batch.values[1:-1], where=cut)
