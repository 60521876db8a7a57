"""What compiled environments and compiled games share: their rows, the checks on them, and the way back to Python."""

import contextlib
import functools
import time
import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from sounder._envs.base import EnvInstances, Raised
from sounder._envs.compiled import compiler, interrupts, overlaps
from sounder._envs.compiled.constants import Constants, remember
from sounder._envs.compiled.custody import Custody
from sounder._envs.compiled.journal import MEMBER, Journal
from sounder._envs.compiled.machine_code import MachineCode
from sounder._envs.compiled.refusal import Uncompilable
from sounder._envs.compiled.state import Saved
from sounder._envs.compiled.twin import Twin
from sounder._envs.compiled.wrapping import limit_of
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._envs.compiled.rules import Rules

_FIRST_STEPS, _FIRST_SECONDS = 128, 0.02
"""How long a twin plays at random before a run."""
_AUDITED_STEPS, _AUDIT_SECONDS, _AUDIT_SHARE = 64, 0.005, 0.01
"""How long a twin follows the policy's actions at a time, and what share of a run it may take."""
_FREE_DOUBTS, _STEPS_FOR_A_DOUBT = 8, 10_000
"""If compiled code leaves more steps than this to Python, replaying costs more than compiling saves."""


class CompiledInstances(EnvInstances):
    """Takes over environments that have been `opened`, or raises `Uncompilable` and leaves them as they were.

    Making them and their seeded resets stay in Python. So does any step in which compiled code raises: a `Twin`
    replays the `Journal` up to it. If compiled code cannot go on, this becomes an object of their class again.
    `width` and `is_small` are the journal's.
    """

    compiled = True

    def __init__(self, opened: EnvInstances, width: int, is_small: bool) -> None:
        self.__dict__ = vars(opened)  # Some of its members are bound to it.
        self._plain: type = type(opened)
        first, count = self.instance(0), len(self.envs)
        self._limit = limit_of(self.envs[0])
        self._code = MachineCode(first)
        self._custody = Custody(type(first), self._code, count)
        self._journal = Journal(self._custody.states, width, is_small)
        self._has_shared_values = any(field.shared for field in self._code.fields.values())
        self._watch_defaults()
        if self.placement.role == "probe":
            remember(self.source, self._code.watched, self._defaults)
        self._doubts, self._refused = 0, Uncompilable()
        self._stepped_in_python: set[int] = set()
        self._audited: int | None = None
        self._audits, self._next_audit = 0, 0.0 if self.placement.role == "train" else np.inf
        try:
            self._send_all()
            if self.placement.role != "train":  # The probe has spoken for those.
                self.compare_at_random(_FIRST_STEPS, self.placement.seed, _FIRST_SECONDS)
        except BaseException:
            self._leave()
            raise

    @property
    def states(self) -> np.ndarray:
        """`[env, word]`: the rows, which are up to date after `prepare`."""
        return self._custody.states.words

    def rules(self) -> "Rules":
        """Return the rules by which copies of the `states` can be played."""
        from sounder._envs.compiled.rules import Rules  # Other runs need not compile its kernel.

        return Rules(self._code, self._custody.recall(0), self._limit)

    @property
    def room(self) -> int:
        """The steps that may be taken before the next `prepare`."""
        return self._journal.room

    def compare_at_random(self, steps: int, seed: int, seconds: float = np.inf) -> None:
        """Play a twin of the first environment from its reset. Raise `Uncompilable` if it does not agree."""
        with self._twin(0, self._journal.since_mark(0)[0]) as twin:
            self._watched(twin.compare)(twin.random_moves(self.interfaces[0].actions, steps, seed), seconds)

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

    def close(self) -> None:
        self._leave()
        super().close()

    def _leave(self) -> None:
        """Leave nothing in the rows, and nothing of a signal that may have ended a step."""
        self._custody.recall_all()
        interrupts.take_interruption()
        compiler.take_site()

    @abstractmethod
    def _hand_over(self) -> None:
        """Put all that kernels have kept where the plain class keeps it."""

    def _last_action(self, n: int) -> Any:
        """Return the action that compiled code was last given, as Python takes it."""
        return self._journal.since_mark(n)[1][-1].taken_by(self._custody.recall(n))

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
            if limit_of(self.envs[n]) != self._limit:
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
            n = int(self._journal.progress[MEMBER])
            try:
                self._rewind(n, error, starting)
                in_python(n)
                self._doubts += 1
            except (Raised, Malformed) as fault:
                self._custody.recall(n)
                self._discard(n, fault)
                failed.append(n)
            try:
                from_on(n + 1)
                return failed
            except Exception as later:
                error = later

    def _rewind(self, n: int, error: Exception, starting: bool) -> None:
        """Put in an instance the state that it had before the call in which its compiled code raised."""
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
        """Go on as the plain environments that these were."""
        name = self.source.name
        if self.source.compiled:
            raise ConfigError(f"compiled=True, but {name} cannot stay compiled: {refusal}.") from None
        self.refusal = (
            f"{name} is no longer compiled, from step {self.steps}: {refusal}. It now runs as Python."
        )
        if self.placement.role != "probe":
            warnings.warn(self.refusal, stacklevel=1)
        self._custody.recall_all()
        self._hand_over()
        self.__class__ = self._plain
