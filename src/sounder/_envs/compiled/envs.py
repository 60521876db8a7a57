"""Compiled environments behind the interface that all environments have."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np

from sounder._compiled_env import CompiledEnv
from sounder._envs import base, infos
from sounder._envs.base import AgentGroup
from sounder._envs.compiled import stepping
from sounder._envs.compiled.instances import CompiledInstances
from sounder._envs.compiled.journal import EPISODES, STEPS
from sounder._envs.compiled.state import NUMBERS, OUTCOME
from sounder._envs.compiled.stepping import Steps, VectorEnvState
from sounder._envs.compiled.vector_state import steps_of, vector_state_of
from sounder._envs.compiled.wrapping import limit_of
from sounder._envs.env_list import EnvList
from sounder._specs.interface import Rollout
from sounder._specs.structure import Malformed
from sounder.errors import _unknown


class CompiledEnvs(CompiledInstances, EnvList):
    """A list of `CompiledEnv`s, which kernels step straight into a rollout."""

    def __init__(self, opened: EnvList) -> None:
        first = opened.instance(0)
        limit_of(opened.envs[0])  # It refuses a wrapper, which may have other spaces.
        if capacities := list(first._list_capacities.values()):
            opened.interface = opened.interfaces[0] = opened.interface.resized(capacities)
        layout = opened.interface.actions
        is_small = not layout.continuous and (layout.sizes <= 256).all() and not layout.starts.any()
        super().__init__(opened, layout.width, bool(is_small))
        self._views: weakref.WeakKeyDictionary[Rollout, Steps] = weakref.WeakKeyDictionary()
        self._step_all, self._reset_ended = (
            self._watched(kernel.unchecked) for kernel in (stepping.step_all, stepping.reset_ended)
        )

    def clock(self) -> float:
        """A call from Python takes far longer than a step, and is no part of one in a compiled rollout."""
        return self._vector.seconds.item()

    def begin(self, groups: Sequence[AgentGroup]) -> None:
        super().begin(groups)
        interface, restarts = groups[0].rollout.interface, not self.placement.one_episode
        self._summed = self._step_numbers() if self.placement.role == "eval" else self._costs
        for name in set(self._costs) - set(self._step_numbers()):
            raise _unknown(f"field of {self._custody.kind.__name__}", name, self._step_numbers())
        self._vector = vector_state_of(
            self._code,
            self._custody.states.words,
            interface,
            self._limit,
            restarts,
            self._journal,
            self._summed,
        )

    def step(self, groups: Sequence[AgentGroup], t: int) -> int:
        with self._custody.lock:
            if not self.prepare(t):
                return self.step(groups, t)
            self.steps += 1
            try:
                return self._step_from(groups[0], t, 0)
            except Exception as error:
                failure = error
            return self.finish_step(groups[0], t, failure)

    def finish_step(self, group: AgentGroup, t: int, error: Exception) -> int:
        """Go on with a `step` that an exception has broken off, and return what that returns."""
        rollout = group.rollout

        def in_python(n: int) -> None:
            action = self._last_action(n)
            observation, rollout.rewards[t, n], terminated, truncated, info = self._call(
                self._steps[n], action
            )
            self._stepped_in_python.add(n)
            if self._counts:
                self._count(rollout, t, n, info)
            if terminated or truncated:
                self._end(rollout, t, n, observation, info, terminated)
            else:
                self._write(rollout, t + 1, n, observation, info)

        from_on = functools.partial(self._step_from, group, t)
        for n in self._finish(error, from_on, in_python, starting=False):
            rollout.rewards[t, n], rollout.valid[t, n] = 0.0, False
            self._ended.append(n)
        if rollout.truncated[t].any():
            return base.TRUNCATED
        return base.ENDED if self._ended or rollout.terminated[t].any() else base.RUNNING

    def reset(self, groups: Sequence[AgentGroup], t: int) -> None:
        with self._custody.lock:
            for n in self._custody.at_home:
                words = self._custody.states.words
                if words[n, OUTCOME] != base.RUNNING and not self.placement.one_episode:
                    words[n, OUTCOME] = base.RUNNING
                    self._ended.append(n)
            try:
                self._reset_ended(*self._arguments(groups[0].rollout), t, 0)
            except Exception as error:
                failure = error
            else:
                if self._ended:
                    super().reset(groups, t)
                return
            self.finish_reset(groups, t, failure)

    def finish_reset(self, groups: Sequence[AgentGroup], t: int, error: Exception) -> None:
        """Go on with a `reset` that an exception has broken off."""
        from_on = functools.partial(self._reset_ended, *self._arguments(groups[0].rollout), t)
        failed = self._finish(error, from_on, self._ended.append, starting=True)
        self._ended += failed
        super().reset(groups, t)

    @contextlib.contextmanager
    def lent(self, rollout: Rollout) -> Iterator[tuple[VectorEnvState, Steps]]:
        """Lend the rows, after `prepare`, to a kernel that steps them by itself and counts in `progress`."""
        progress = self._vector.progress
        progress[STEPS] = self.steps
        with self._custody.lock:
            try:
                yield self._arguments(rollout)
            finally:
                self.steps = int(progress[STEPS])

    def reseed(self, seed: int) -> None:
        self._custody.recall_all()
        super().reseed(seed)
        self._custody.states.words[:, OUTCOME] = base.RUNNING

    def latest_observation(self, n: int, agent: int) -> Any:
        return (
            super().latest_observation(n, agent)
            if n in self._stepped_in_python
            else self._custody.recall(n)._observation()
        )

    def latest_info(self, n: int) -> Mapping[Any, Any]:
        if n in self._stepped_in_python:
            return super().latest_info(n)
        outcome = self._custody.states.words[n, OUTCOME]
        env = cast(CompiledEnv, self._custody.recall(n))
        if env._picked_list is not None:
            env._observation()  # It says how long the mask is.
        return env._info(terminated=outcome == base.ENDED, ended=outcome != base.RUNNING)

    def take_measures(self) -> Iterator[tuple[str, float, int]]:
        yield from super().take_measures()
        totals, progress = self._vector.totals, self._vector.progress
        if episodes := int(progress[EPISODES]):
            for name, total in zip(self._code.form.logged, totals.tolist(), strict=True):
                yield name, total / episodes, episodes
            totals[:] = progress[EPISODES] = 0

    def totals(self, n: int) -> dict[str, float]:
        self._take_sums()
        return super().totals(n) | infos.numbers_in(self.latest_info(n))

    def _step_numbers(self) -> list[str]:
        """Return the fields that `costs.fields_of` gives, as far as the methods use them."""
        others = (*self._code.form.logged, "max_steps")
        return [
            name
            for name, field in self._code.fields.items()
            if field.kind in NUMBERS.values() and not name.startswith("_") and name not in others
        ]

    def _take_sums(self) -> None:
        for n, sums in enumerate(self._vector.sums.tolist()):
            self._sums[n].update(dict(zip(self._summed, sums, strict=True)))
        self._vector.sums[:] = 0

    def _step_from(self, group: AgentGroup, t: int, first: int) -> int:
        actions = np.ascontiguousarray(group.rollout.actions[t], np.float32)
        return self._step_all(*self._arguments(group.rollout), t, first, actions, 0, group.env_actions)

    def _arguments(self, rollout: Rollout) -> tuple[VectorEnvState, Steps]:
        if (steps := self._views.get(rollout)) is None:
            steps = self._views[rollout] = steps_of(rollout)
        return self._vector, steps

    def _rewind(self, n: int, error: Exception, starting: bool) -> None:
        if isinstance(error, Malformed):
            observation, space = self._custody.recall(n)._observation(), self.interface.observations.space
            raise Malformed(f"the observation is {observation}, which is outside {space}")
        super()._rewind(n, error, starting)

    def _hand_over(self) -> None:
        self._take_sums()
        for name, mean, episodes in list(self.take_measures()):
            self.infos += [{name: mean}] * episodes
