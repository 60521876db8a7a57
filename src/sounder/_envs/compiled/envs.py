"""Compiled environments behind the interface that all environments have."""

import contextlib
import functools
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import wrappers

from sounder._compiled_env import CompiledEnv
from sounder._envs import base, dialects, infos
from sounder._envs.base import AgentGroup, Raised
from sounder._envs.compiled import compiler, interrupts, overlaps, stepping
from sounder._envs.compiled.constants import Constants, remember
from sounder._envs.compiled.custody import Custody
from sounder._envs.compiled.journal import Journal
from sounder._envs.compiled.machine_code import MachineCode
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.compiled.state import NO_LIMIT, NUMBERS, OUTCOME, Saved
from sounder._envs.compiled.stepping import EPISODES, MEMBER, STEPS, Steps, VectorEnvState
from sounder._envs.compiled.twin import Twin
from sounder._envs.compiled.vector_state import steps_of, vector_state_of
from sounder._envs.env_list import EnvList
from sounder._specs.interface import Rollout
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError, _unknown

_HARMLESS = wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker
"""What `gymnasium.make` adds."""
_INSTEAD = {"step": "advance", "reset": "start", "action_masks": "legal"}
_FIRST_STEPS, _FIRST_SECONDS = 128, 0.02
"""How long a twin plays at random before a run."""
_AUDITED_STEPS, _AUDIT_SECONDS, _AUDIT_SHARE = 64, 0.005, 0.01
"""How long a twin follows the policy's actions at a time, and what share of a run it may take."""
_FREE_DOUBTS, _STEPS_FOR_A_DOUBT = 8, 10_000
"""If compiled code leaves more steps than this to Python, replaying costs more than compiling saves."""


class CompiledEnvs(EnvList):
    """Takes over a list of `CompiledEnv`s, or raises `Uncompilable` and leaves it as it was.

    Making them and their seeded resets stay in Python. So does any step in which compiled code raises: a `Twin`
    replays the `Journal` up to it. If compiled code cannot go on, this becomes an `EnvList` again.
    """

    compiled = True

    def __init__(self, opened: EnvList) -> None:
        self.__dict__ = vars(opened)  # Some of its members are bound to it.
        first, count = dialects.layers(self.envs[0])[-1], len(self.envs)
        self._limit = _limit_of(self.envs[0])
        self._code = MachineCode(first)
        self._custody = Custody(type(first), self._code, count)
        self._journal = Journal(self._custody.states, self.interface.actions)
        self._views: weakref.WeakKeyDictionary[Rollout, Steps] = weakref.WeakKeyDictionary()
        self._has_shared_values = any(field.shared for field in self._code.fields.values())
        self._watch_defaults()
        if self.placement.role == "probe":
            remember(self.source, self._code.watched, self._defaults)
        self._doubts, self._refused = 0, Uncompilable()
        self._stepped_in_python: set[int] = set()
        self._audited: int | None = None
        self._audits, self._next_audit = 0, 0.0 if self.placement.role == "train" else np.inf
        self._step_all, self._reset_ended = (
            self._watched(kernel.unchecked) for kernel in (stepping.step_all, stepping.reset_ended)
        )
        try:
            self._send_all()
            if self.placement.role != "train":  # The probe has spoken for those.
                self.compare_at_random(_FIRST_STEPS, self.placement.seed, _FIRST_SECONDS)
        except BaseException:
            self._leave()
            raise

    @property
    def room(self) -> int:
        """The steps that may be taken before the next `prepare`."""
        return self._journal.room

    def compare_at_random(self, steps: int, seed: int, seconds: float = np.inf) -> None:
        """Play a twin of the first environment from its reset. Raise `Uncompilable` if it does not agree."""
        with self._twin(0, self._journal.since_mark(0)[0]) as twin:
            self._watched(twin.compare)(twin.random_moves(self.interface.actions, steps, seed), seconds)

    def prepare(self, t: int) -> bool:
        """Get ready for step `t`, and return whether the environments are still compiled."""
        try:
            if t == 0 or self._custody.at_home or not self._journal.room:
                with self._custody.lock:
                    self._look_after()
        except Uncompilable as refusal:
            self._give_back(refusal)
            return False
        if self._has_shared_values:
            self._journal.follow_shared_values()
        return True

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
            action = self._journal.since_mark(n)[1][-1].action
            env = self._custody.recall(n)
            action = action.view(env._action_dtype) if env._action_dtype else action[0]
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
        self._finish(error, from_on, self._ended.append, starting=True)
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
        return self._custody.recall(n)._info(terminated=outcome == base.ENDED, ended=outcome != base.RUNNING)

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

    def close(self) -> None:
        self._leave()
        super().close()

    def _leave(self) -> None:
        """Leave nothing in the rows, and nothing of a signal that may have ended a step."""
        self._custody.recall_all()
        interrupts.take_interruption()
        compiler.take_site()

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

    def _watch_defaults(self) -> None:
        """An instance may read a field from its class, and then sees that change."""
        self._defaults, kind = Constants(), self._custody.kind
        for name in ("max_steps", *self._code.fields):
            if hasattr(kind, name):
                self._defaults.add(name, functools.partial(getattr, kind, name), is_copied=False)

    def _look_after(self) -> None:
        if name := self._code.watched.changed():
            raise Uncompilable(
                f"`{name}` has changed, and compiled code holds it as a constant. Make it a SharedValue in a field"
            )
        if self._doubts > _FREE_DOUBTS + self.steps * len(self.envs) / _STEPS_FOR_A_DOUBT:
            raise self._refused
        if self._defaults.changed():
            self._custody.recall_all()
            self._watch_defaults()
        self._audit()
        self._send_all()
        if not self._journal.room:
            self._journal.begin_again()

    def _send_all(self) -> None:
        for n in sorted(self._custody.at_home):
            if _limit_of(self.envs[n]) != self._limit:
                raise Uncompilable("its copies are wrapped in different time limits. Set max_steps instead")
            self._custody.send(n, self.envs[n])
            self._journal.mark(n)
        self._stepped_in_python.clear()

    def _audit(self) -> None:
        """Now and then, have a twin take the steps that one environment has just taken."""
        started, n, journal = time.perf_counter(), self._audited, self._journal
        if n is None:
            if started >= self._next_audit:
                self._audited = n = self._audits % len(self.envs)
                if n not in self._custody.at_home:
                    journal.mark(n)
        elif journal.steps_since_mark(n) >= _AUDITED_STEPS or not journal.room or n in self._custody.at_home:
            self._audited, self._audits = None, self._audits + 1
            saved, moves = journal.since_mark(n)
            if n not in self._stepped_in_python and self.envs[n] is not None:
                with self._twin(n, saved) as twin:
                    self._watched(twin.compare)(moves, _AUDIT_SECONDS)
            self._next_audit = started + (time.perf_counter() - started) / _AUDIT_SHARE

    def _twin(self, n: int, saved: Saved) -> contextlib.closing[Twin]:
        custody = self._custody
        return contextlib.closing(Twin(self._code, custody.kind, custody.members(n), saved, self._limit))

    def _finish(
        self,
        error: Exception,
        from_on: Callable[[int], Any],
        in_python: Callable[[int], None],
        starting: bool,
    ) -> list[int]:
        """Leave to Python each environment whose compiled code raises, and go on `from_on` the next.

        Return those that are to be replaced.
        """
        failed: list[int] = []
        while True:
            n = int(self._vector.progress[MEMBER])
            try:
                self._rewind(n, error, starting)
                in_python(n)
                self._doubts += 1
            except (Raised, Malformed) as fault:
                self._custody.recall(n)
                self._discard(n, fault)
                self._ended.append(n)
                failed.append(n)
            try:
                from_on(n + 1)
                return failed
            except Exception as later:
                error = later

    def _rewind(self, n: int, error: Exception, starting: bool) -> None:
        """Put in an instance the state that it had before the call in which its compiled code raised."""
        if isinstance(error, Malformed):
            observation, space = self._custody.recall(n)._observation(), self.interface.observations.space
            raise Malformed(f"the observation is {observation}, which is outside {space}")
        self._refused = self._code.explain(error)
        if interrupts.take_interruption():
            raise Raised(error)
        saved, moves = self._journal.since_mark(n)
        with self._twin(n, saved) as twin:
            if not twin.replay(moves, starting, self._custody.states.save(n)):
                error = RuntimeError(
                    f"{self._refused}. Python cannot take this step again: pass compiled=False."
                )
                raise Raised(error)
        env = self._custody.recall(n)
        fields = {name: getattr(twin.python, name) for name in (*self._code.fields, "_elapsed")}
        vars(env).update(overlaps.written_back(fields, vars(env)))
        env.np_random.bit_generator.state = twin.python.np_random.bit_generator.state
        self._custody.set_clocks(n)

    def _give_back(self, refusal: Uncompilable) -> None:
        """Go on as a plain list of environments."""
        name = self.source.name
        if self.source.compiled:
            raise ConfigError(f"compiled=True, but {name} cannot stay compiled: {refusal}.") from None
        self.refusal = (
            f"{name} is no longer compiled, from step {self.steps}: {refusal}. It now runs as Python."
        )
        if self.placement.role != "probe":
            warnings.warn(self.refusal, stacklevel=1)
        self._custody.recall_all()
        self._take_sums()
        for name, mean, episodes in list(self.take_measures()):
            self.infos += [{name: mean}] * episodes
        self.__class__ = EnvList  # type: ignore[assignment]


def _limit_of(env: Any) -> int:
    """Return the time limit of its wrappers. Raises if anything but its methods has a say in its steps."""
    *around, bare = dialects.layers(env)
    for wrapper in around:
        if type(wrapper) not in _HARMLESS:
            raise Uncompilable(
                f"it is inside the wrapper {type(wrapper).__name__}, which is Python. Do its work in a subclass"
            )
    for name, instead in _INSTEAD.items():
        if name in vars(bare) or getattr(type(bare), name, None) is not getattr(CompiledEnv, name, None):
            raise Uncompilable(f"it has its own `{name}`, which compiled code does not call. Use `{instead}`")
    for name in ("__setattr__", "__getattribute__"):
        if getattr(type(bare), name) is not getattr(CompiledEnv, name):
            raise Uncompilable(f"it has its own `{name}`, which compiled code does not call. Use a method")
    if isinstance(getattr(type(bare), "max_steps", None), property):
        raise Uncompilable("its `max_steps` is a property. Set it in `start` instead")
    limits = (wrapper._max_episode_steps for wrapper in around if type(wrapper) is wrappers.TimeLimit)
    return min(limits, default=NO_LIMIT)
