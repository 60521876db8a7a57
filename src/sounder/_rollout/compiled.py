"""The collector's twin: its loop with no Python in it, for compiled environments and a compiled network."""

import inspect
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numba import boolean, float64, int64, uint8, uint64

from sounder._compiler.engines.compiled import interpreter
from sounder._compiler.engines.compiled.interpreter import play
from sounder._data.batch import Batch, as_table
from sounder._envs.base import ENDED, RUNNING
from sounder._envs.compiled import stepping
from sounder._envs.compiled.envs import CompiledEnvs
from sounder._envs.compiled.journal import STARTING, STEPS
from sounder._envs.compiled.stepping import (
    STEP_ROWS,
    VECTOR_ENV_STATE,
    Steps,
    VectorEnvState,
    reset_ended,
    step_all,
)
from sounder._kernels.jit import FLAG_ROWS, INDICES, MATRIX, VECTOR, inner, kernel, record_type
from sounder._kernels.sampling import Choices, choose
from sounder._kernels.views import address, caller, integers_at
from sounder._rollout import compiled_feedback
from sounder._rollout.compiled_feedback import feed_back
from sounder._rollout.runners import PolicyRunner
from sounder._rollout.selectors import PolicySelector
from sounder._rollout.trajectories import TrajectoryBuilder

_CALLED = play, choose, step_all, reset_ended
_play, _choose = (caller(int64(*each.signatures[0])) for each in (play, choose))
_step_all, _reset_ended = (
    caller(int64(*each.signatures[0]), raises=True) for each in (step_all, reset_ended)
)


class Acting(NamedTuple):
    """The addresses of `_CALLED`; the tasks that act and that value; and the rest of a batch, as tables.

    `rows` is room for one of each environment. `feedback` counts the features that are that.
    """

    kernels: np.ndarray
    acting: np.ndarray
    valuing: np.ndarray
    rows: np.ndarray
    values: np.ndarray
    final_values: np.ndarray
    final_features: np.ndarray
    final_pixels: np.ndarray
    final_masks: np.ndarray
    feedback: int
    for_replay: bool


_ACTING = record_type(
    Acting, *[INDICES] * 4, VECTOR, VECTOR, MATRIX, uint8[:, ::1], FLAG_ROWS, int64, boolean
)


@inner
def _copy_row(source: np.ndarray, row: int, target: np.ndarray, place: int) -> None:
    for column in range(source.shape[1]):
        target[place, column] = source[row, column]


@inner
def _feed_back(width: int, choices: Choices, steps: Steps, t: int, envs: int) -> None:
    for row in range(t * envs, (t + 1) * envs):
        feed_back(width, choices, choices.actions, row, row + envs, steps.rewards[row])


@inner
def _end_episodes(plan: Acting, steps: Steps, t: int) -> int:
    """Keep and value final observations. Return an environment whose last is not finite, or else -1."""
    envs, count = len(plan.rows), 0
    slot = t * (len(plan.final_features) // envs) // (len(steps.rewards) // envs)
    for n in range(envs):
        row = t * envs + n
        if steps.terminated[row] or steps.truncated[row]:
            for column in range(steps.features.shape[1]):
                if not abs(steps.features[row + envs, column]) < np.inf:
                    return n
            if plan.for_replay or steps.truncated[row]:
                _copy_row(steps.features, row + envs, plan.final_features, slot * envs + n)
                _copy_row(steps.pixels, row + envs, plan.final_pixels, slot * envs + n)
                _copy_row(steps.masks, row + envs, plan.final_masks, slot * envs + n)
                plan.rows[count] = row + envs
                count += 1
    if count and not plan.for_replay:
        _play(plan.kernels[0], plan.valuing, integers_at(address(plan.rows), count), 1, envs)
        for k in range(count):
            plan.final_values[plan.rows[k] - envs] = plan.values[plan.rows[k]]
    return -1


@kernel(
    (
        VECTOR_ENV_STATE,
        STEP_ROWS,
        _ACTING,
        choose.signatures[0][0],
        int64,
        int64,
        uint64[::1],
        float64,
        MATRIX,
        boolean,
    ),
    calls=[*stepping.SOURCES, *compiled_feedback.SOURCES, Path(inspect.getfile(interpreter))],
)
def _roll(
    vector: VectorEnvState,
    steps: Steps,
    plan: Acting,
    choices: Choices,
    first: int,
    stop: int,
    streams: np.ndarray,
    epsilon: float,
    env_actions: np.ndarray,
    is_taken: bool,
) -> tuple[int, int]:
    """If the `first` step `is_taken` already, this only does what comes between that and the resets."""
    kernels, envs, outcome = plan.kernels, len(plan.rows), ENDED
    for t in range(first, stop):
        if not is_taken:
            for n in range(envs):
                plan.rows[n] = t * envs + n
            _play(kernels[0], plan.acting, plan.rows, 1, envs)
            failed = _choose(kernels[1], choices, t, streams, epsilon, env_actions)
            if failed >= 0:
                return t, failed
            vector.progress[STEPS] += 1
            outcome = _step_all(kernels[2], vector, steps, t, 0, choices.actions, t * envs, env_actions)
        if plan.feedback:
            _feed_back(plan.feedback, choices, steps, t, envs)
        if outcome == RUNNING:
            continue
        failed = _end_episodes(plan, steps, t)
        if failed >= 0 or is_taken:
            return t + 1, failed
        _reset_ended(kernels[3], vector, steps, t, 0)
        for row in range((t + 1) * envs, (t + 2) * envs):
            for column in range(plan.feedback * steps.starts[row]):
                steps.features[row, steps.features.shape[1] - 1 - column] = 0
        if not vector.restarts:
            return t + 1, -1
    return stop, -1


class CompiledRollout:
    def __init__(self, envs: CompiledEnvs, player: PolicyRunner, selector: PolicySelector) -> None:
        self._envs, self._player, self._selector = envs, player, selector
        self._runner, self._critic, self._for_replay = selector.runner, selector.runner, False
        if isinstance(player, TrajectoryBuilder):
            self._critic, self._for_replay = player.critic, player.for_replay
        self._kernels = np.array([each.address for each in _CALLED])
        self._roll = _roll.unchecked
        self._plans: weakref.WeakKeyDictionary[Batch, Acting] = weakref.WeakKeyDictionary()

    def is_ready(self, t: int) -> bool:
        """Return whether `advance` can take step `t`. If not, the collector must take it."""
        envs = self._envs
        return self._runner.is_compiled and self._critic.is_compiled and envs.compiled and envs.prepare(t)

    def advance(self, first: int, stop: int) -> int:
        """Do what `Collector.advance` does."""
        t, failed = self._advance(self._player.rollout, first, stop)
        if failed >= 0:
            raise self._player.cannot_act(self._player.rollout, t, failed)
        return t

    def _advance(self, batch: Batch, first: int, stop: int) -> tuple[int, int]:
        """Return the row that it came to, and an environment that cannot act there or else -1."""
        streams, epsilon, env_actions = (
            self._selector.streams,
            self._selector.epsilon,
            self._player.env_actions,
        )
        self._critic.arguments(batch)  # That brings its shared values up to date, as `choices` does.
        choices = self._runner.choices(batch)
        if (plan := self._plans.get(batch)) is None:
            plan = self._plans[batch] = self._plan(batch)
        envs, before = self._envs, self._envs.steps
        with envs.lent(batch) as (vector, steps):
            arguments, stop = (vector, steps, plan, choices), min(stop, first + envs.room)
            try:
                return self._roll(*arguments, first, stop, streams, epsilon, env_actions, False)
            except Exception as error:  # Python takes over from one environment, and then finishes this step.
                envs.steps = int(vector.progress[STEPS])
                t, failure = first + envs.steps - before - 1, error
            if vector.progress[STARTING]:
                envs.finish_reset([self._player], t, failure)
            else:
                envs.finish_step(self._player, t, failure)
                if (failed := self._roll(*arguments, t, t + 1, streams, epsilon, env_actions, True)[1]) >= 0:
                    return t + 1, failed
                envs.reset([self._player], t)
        self._player.restart(t)
        return t + 1, -1

    def _plan(self, batch: Batch) -> Acting:
        features, pixels, masks = (
            as_table(batch.block[f"final_{name}"]) for name in ("features", "pixels", "masks")
        )
        return Acting(
            self._kernels,
            self._runner.task(batch, acting=True),
            self._critic.task(batch, acting=False),
            np.zeros(batch.envs, np.int64),
            batch.values.ravel(),
            batch.final_values.ravel(),
            features,
            pixels,
            masks,
            self._runner.network.architecture.feedback,
            self._for_replay,
        )
