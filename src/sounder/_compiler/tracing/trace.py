"""Values that do what some of the user's code does, for as long as that code goes on doing it."""

import contextlib
import io
import pickle
import random
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from sounder import _shared_values
from sounder._compiler.graph import shared_argument
from sounder._compiler.modes import default_modes, seeded
from sounder._compiler.order import reachable
from sounder._compiler.torch_internals import (
    gradient_hooks,
    has_backward_hooks,
    pytree,
    storage_of,
    tensors_in,
)
from sounder._compiler.tracing.ranges import Extent
from sounder._compiler.tracing.surroundings import Change, Surroundings
from sounder._compiler.tracing.tracer import Tracer
from sounder._compiler.tracing.unsupported import Unsupported, call_traced, users_line
from sounder._compiler.tracing.watches import SettingWatch
from sounder._compiler.values import Value
from sounder._shared_values import SharedValue

_BATCH, _OTHER_BATCH = 2, 3
_OTHER_SCALES = (-1e9, 1e9, 1e-9)
"""Stand-ins for a shared value have these scales. Code that has a threshold takes its other branch at one."""
_FIRST_PAUSE, _LONGEST_PAUSE = 25, 400
"""Between traces that nothing has called for, in units of the time that one takes."""
_PATIENCE, _TOO_MUCH = 5.0, 0.8
"""Once tracing again has taken so many seconds, and such a share of all the time, PyTorch would be quicker."""


class _Pass(NamedTuple):
    values: dict[str, Value]
    tracer: Tracer


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _first_difference(first: Tracer, second: Tracer) -> str | None:
    """The user's line at which two passes part."""
    pairs = zip(first.book.values, second.book.values, strict=False)
    alike = next((n for n, (a, b) in enumerate(pairs) if a is not b), len(first.book.values))
    return next((step.line for step in reversed(first.path) if step.values <= alike and step.line), None)


def _require_no_hooks(module: nn.Module) -> None:
    hooked = [name for name, x in module.named_parameters() if any(gradient_hooks(x))]
    hooked += [name or "itself" for name, layer in module.named_modules() if has_backward_hooks(layer)]
    if hooked:
        raise Unsupported(f"has a hook on the gradient of {hooked[0]}")


class Trace:
    """`run` gives a tracer's inputs their codes, calls the user's code, and names the values that come of it.

    `roots` are that code. `module` is a copy of the user's that nothing else holds. The `ignored` tensors are inputs.
    `observed` bounds the observations. Raises `Unsupported`. Whatever the code changes on the way is put back.
    """

    def __init__(
        self,
        run: Callable[[Tracer], dict[str, Value]],
        roots: Sequence[Any],
        module: nn.Module,
        ignored: Iterable[Tensor],
        observed: Mapping[Value, Extent],
    ) -> None:
        self._observed = observed
        self._run, self._roots, self._module, self._ignored = run, [*roots, module], module, list(ignored)
        self.shared: dict[str, SharedValue] = {}
        self.kept: set[str] = set()
        """The attributes in which the module leaves a tensor for others to look at."""
        self.failure: Unsupported | None = None
        self.misleads = False
        """Whether the graph has turned out wrong in every process, and not only where some Python state changed."""
        self._born, self._spent = time.monotonic(), 0.0
        self._look_around()
        first = self._pass(_BATCH, 1)
        self._seconds, self._pause = time.monotonic() - self._born, _FIRST_PAUSE
        self.values, self._path = first.values, [step[:2] for step in first.tracer.path]
        if self.shared:
            self._vary_shared(first)
        if (other := self._pass(_OTHER_BATCH, 1, strict=False)).values != self.values:
            cause = "depends on the size of the batch, or differs from call to call"
            raise Unsupported(cause, _first_difference(first.tracer, other.tracer))
        self._due = time.monotonic() + self._pause * self._seconds

    def holds(self, thorough: bool = False) -> bool:
        """It is traced again if anything that it can reach has changed and, if `thorough`, now and then anyway."""
        if self.failure is None:
            is_due = thorough and time.monotonic() > self._due
            if is_due or self._surroundings.have_changed():
                try:
                    self._trace_again()
                except Unsupported as failure:
                    self.failure = failure
        return self.failure is None

    def watches(self) -> list[SettingWatch]:
        return self._surroundings.watches()

    def refute(self, failure: Unsupported) -> None:
        """Give the graph up, since it was seen to differ from the code."""
        self.failure, self.misleads = failure, True

    def _trace_again(self) -> None:
        started, changes = time.monotonic(), self._surroundings.changes()
        line = next((line for _, line in self._path if line), None)
        self._look_around()
        if self._pass(_BATCH, 1).values != self.values:
            reading = changes and f"reads {changes[0].name}, which has changed"
            raise Unsupported(reading or "no longer computes what it did", line)
        if self.shared:
            self._require_path(self._pass(_BATCH, None))
        now, self._pause = time.monotonic(), min(2 * self._pause, _LONGEST_PAUSE)
        self._due, self._spent = now + self._pause * self._seconds, self._spent + now - started
        if changes and self._spent > max(_PATIENCE, _TOO_MUCH * (now - self._born)):
            raise Unsupported(f"reads {changes[0].name}, which keeps changing", line)

    def _look_around(self) -> None:
        try:
            self._surroundings = Surroundings(self._roots, self._ignored)
        except Exception as error:
            raise Unsupported(f"reads something that cannot be watched: {error!r:.200}") from error

    def _vary_shared(self, first: _Pass) -> None:
        """The graph must read each shared value, and be the same whatever they hold."""
        read = {shared_argument(name, _shared_values.newest(x).size) for name, x in self.shared.items()}
        if not read.issubset(reachable(self.values.values())):
            raise self._outside_pytorch(None)
        for scale in _OTHER_SCALES:
            if (other := self._pass(_BATCH, scale)).values != self.values:
                raise self._outside_pytorch(_first_difference(first.tracer, other.tracer))
        self._require_path(self._pass(_BATCH, 0))
        self._require_path(self._pass(_BATCH, None))

    def _outside_pytorch(self, line: str | None) -> Unsupported:
        names = " or ".join(map(repr, self.shared))
        return Unsupported(f"works on the shared value {names} outside PyTorch", line or self._read_at)

    def _require_path(self, other: _Pass) -> None:
        if [step[:2] for step in other.tracer.path] != self._path:
            self.misleads = True
            raise self._outside_pytorch(None)

    def _pass(self, count: int, scale: float | None, strict: bool = True) -> _Pass:
        """Shared values read as random numbers of this `scale`, which are known again wherever they turn up.

        With None they are as they are. Unless `strict`, the code may note the batch's size in an attribute.
        """
        tracer, rng = Tracer(count, self._observed), np.random.default_rng(count)
        arrays: dict[str, np.ndarray] = {}

        def read_shared(value: SharedValue, action: str) -> np.ndarray:
            if value.name not in arrays or action != "get":
                arrays[value.name] = self._stand_in(value, action, scale, tracer, rng)
            return arrays[value.name]

        with (
            default_modes(),
            seeded(0),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            generators = _generators()
            try:
                with _shared_values.listening(read_shared), tracer.watching():
                    values = call_traced(self._run, tracer)
                effects = [
                    change for change in self._surroundings.changes() if not self._is_kept(change, tracer)
                ]
            except Exception as error:
                raise Unsupported(f"could not be traced: {error!r:.200}") from error
            finally:
                self._surroundings.restore()
            if generators != _generators():
                raise Unsupported("draws random numbers")
        _require_no_hooks(self._module)
        if printed.getvalue() or (effects and strict):
            raise Unsupported(f"changes {effects[0].name}" if effects else "prints")
        return _Pass(values, tracer)

    def _stand_in(
        self, value: SharedValue, action: str, scale: float | None, tracer: Tracer, rng: np.random.Generator
    ) -> np.ndarray:
        if action != "get":
            verb = "sets" if action == "set" else "reads the version of"
            raise Unsupported(f"{verb} the shared value {value.name!r}")
        array = _shared_values.newest(value)
        if array.dtype not in (np.float32, np.float64):
            raise Unsupported(f"reads the shared value {value.name!r}, which holds {array.dtype}")
        self.shared[value.name], self._read_at = value, users_line()
        if scale is None:
            return array
        shares = (rng.permutation(array.size) + rng.random()) / max(array.size, 1)
        numbers = (scale * (1 - shares / 2)).astype(np.float32)
        if scale:
            tracer.book.stand_in(numbers, shared_argument(value.name, array.size))
        return _shared_values.Snapshot.of(numbers.astype(array.dtype).reshape(array.shape), 0).array

    def _is_kept(self, change: Change, tracer: Tracer) -> bool:
        """Whether the module only replaced tensors of its own, without reading what was there."""
        if not any(change.owner is part for part in self._module.modules()):
            return False
        after = pytree.tree_leaves(change.after)
        replaced = {storage_of(x) for x in tensors_in(change.before) if not any(x is y for y in after)}
        if replaced & tracer.read or not all(isinstance(x, Tensor) for x in after):
            return False
        self.kept.add(change.name)
        return True
