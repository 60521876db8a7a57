"""Compiled environments behind the interface that all environments have."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import wrappers

from sounder._compiled_env import CompiledEnv
from sounder._envs import base, dialects
from sounder._envs.base import Raised
from sounder._envs.compiled import stepping
from sounder._envs.compiled.fleet import fleet_of, steps_of
from sounder._envs.compiled.machine_code import MachineCode
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.compiled.state import NO_LIMIT, OUTCOME, States
from sounder._envs.compiled.stepping import EPISODES, MEMBER, STEPS, Fleet, Steps
from sounder._envs.env_list import EnvList
from sounder._envs.interface import Rollout
from sounder._envs.structure import Malformed

_HARMLESS = wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker
"""What `gymnasium.make` adds."""
_INSTEAD = {"step": "advance", "reset": "start", "action_masks": "legal"}


class CompiledEnvs(EnvList):
    """Takes over a list of `CompiledEnv`s, or raises `Uncompilable` and leaves it as it was.

    Making them and their seeded resets stay in Python. After each, the instance's fields move into `States`.
    """

    compiled = True

    def __init__(self, opened: EnvList) -> None:
        vars(self).update(vars(opened))
        first = self._bare(0)
        self._limit = _limit_of(self.envs[0])
        self._code = MachineCode(first)
        self._states = States(self._code.fields, self._code.words, len(self.envs))
        self._views: weakref.WeakKeyDictionary[Rollout, Steps] = weakref.WeakKeyDictionary()
        self._logged = first.logged
        for n in range(len(self.envs)):
            self._push(n)
        self._step_all, self._reset_ended = (
            self._watched(kernel.unchecked) for kernel in (stepping.step_all, stepping.reset_ended)
        )

    def clock(self) -> float:
        """A call from Python takes far longer than a step, and is no part of one in a compiled rollout."""
        return self._fleet.seconds.item()

    def begin(self, rollout: Rollout, row: int) -> None:
        super().begin(rollout, row)
        restarts = not self.placement.one_episode
        self._fleet = fleet_of(
            self._bare(0), self._code, self._states.words, rollout.interface, self._limit, restarts
        )

    def step(self, rollout: Rollout, t: int, actions: np.ndarray, commands: np.ndarray) -> int:
        self.steps += 1
        chosen = np.ascontiguousarray(actions, np.float32), 0, np.ascontiguousarray(commands, np.float32)
        outcome = self._for_each(self._step_all, rollout, t, *chosen)
        if not self._ended:
            return outcome
        rollout.rewards[t, self._ended], rollout.valid[t, self._ended] = 0.0, False
        return base.TRUNCATED if rollout.truncated[t].any() else base.ENDED

    def reset(self, rollout: Rollout, t: int) -> None:
        self._for_each(self._reset_ended, rollout, t)
        replaced = list(self._ended)
        super().reset(rollout, t)
        self._push_again(replaced)

    @contextlib.contextmanager
    def lent(self, rollout: Rollout) -> Iterator[tuple[Fleet, Steps]]:
        """For a kernel that calls `stepping`'s by itself, and counts its steps in `progress`."""
        progress, arguments = self._fleet.progress, self._arguments(rollout)
        progress[STEPS] = self.steps
        try:
            try:
                yield arguments
            finally:
                self.steps = int(progress[STEPS])
        except Exception as error:
            raise self._blame(*self._fault_of(error)) from None

    def reseed(self, seed: int) -> None:
        for n in range(len(self.envs)):
            self._pulled(n)
        super().reseed(seed)
        self._push_again(range(len(self.envs)))

    def latest_observation(self, n: int) -> Any:
        return self._pulled(n)._observation()

    def latest_info(self, n: int) -> Mapping[Any, Any]:
        outcome = self._states.words[n, OUTCOME]
        return self._pulled(n)._info(terminated=outcome == base.ENDED, ended=outcome != base.RUNNING)

    def fields(self, n: int) -> dict[str, Any]:
        """Those of the `n`th environment that its methods can change."""
        return self._states.fields(n)

    def set_fields(self, n: int, fields: Mapping[str, Any]) -> None:
        vars(self._pulled(n)).update(fields)
        self._push_again([n])

    def take_measures(self) -> Iterator[tuple[str, float, int]]:
        totals, progress = self._fleet.totals, self._fleet.progress
        if episodes := int(progress[EPISODES]):
            for name, total in zip(self._logged, totals.tolist(), strict=True):
                yield name, total / episodes, episodes
            totals[:] = progress[EPISODES] = 0

    def close(self) -> None:
        for n, env in enumerate(self.envs):
            if env is not None:
                self._pulled(n)
            self._states.clear(n)
        super().close()

    def _bare(self, n: int) -> CompiledEnv:
        return dialects.layers(self.envs[n])[-1]

    def _push(self, n: int) -> None:
        if _limit_of(self.envs[n]) != self._limit:
            raise Uncompilable("its copies are wrapped in different time limits. Set max_steps instead")
        self._code.require_alike(self._bare(n))
        self._states.push(n, self._bare(n))

    def _push_again(self, members: Iterable[int]) -> None:
        for n in members:
            try:
                self._push(n)
            except Uncompilable as refusal:
                raise self.fault(n, f"it can no longer run compiled: {refusal}.") from None

    def _pulled(self, n: int) -> CompiledEnv:
        self._states.pull(n, env := self._bare(n))
        return env

    def _arguments(self, rollout: Rollout) -> tuple[Fleet, Steps]:
        self._states.follow_shared_values()
        if (steps := self._views.get(rollout)) is None:
            steps = self._views[rollout] = steps_of(rollout)
        return self._fleet, steps

    def _for_each(self, kernel: Any, rollout: Rollout, t: int, *more: Any) -> int:
        """Run a kernel on all environments. Those that raise and may be replaced are listed in `_ended`."""
        arguments, first = self._arguments(rollout), 0
        while True:
            try:
                return kernel(*arguments, t, first, *more)
            except Exception as error:
                n, fault = self._fault_of(error)
                self._discard(n, fault)
                self._ended.append(n)
                first = n + 1

    def _fault_of(self, error: Exception) -> tuple[int, Raised | Malformed]:
        n = int(self._fleet.progress[MEMBER])
        if isinstance(error, Malformed):
            space = self.interface.observations.space
            return n, Malformed(f"the observation is {self.latest_observation(n)}, which is outside {space}")
        error.add_note("".join(self._code.frames().format()).rstrip())
        error.add_note("To use a debugger, step an instance yourself, or train with compiled=False.")
        return n, Raised(error.with_traceback(None))


def _limit_of(env: Any) -> int:
    """The time limit of its wrappers. Raises if anything but its methods has a say in its steps."""
    *around, bare = dialects.layers(env)
    for wrapper in around:
        if type(wrapper) not in _HARMLESS:
            raise Uncompilable(
                f"it is inside the wrapper {type(wrapper).__name__}, which is Python. Do its work in a subclass"
            )
    for name, instead in _INSTEAD.items():
        if name in vars(bare) or getattr(type(bare), name, None) is not getattr(CompiledEnv, name, None):
            raise Uncompilable(f"it has its own `{name}`, which compiled code does not call. Use `{instead}`")
    limits = (wrapper._max_episode_steps for wrapper in around if type(wrapper) is wrappers.TimeLimit)
    return min(limits, default=NO_LIMIT)
