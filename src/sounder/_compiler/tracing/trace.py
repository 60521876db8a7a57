"""Values that do what some of the user's code does, for as long as that code goes on doing it."""

import contextlib
import copy
import io
import logging
import pickle
import random
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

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
from sounder._compiler.tracing.codes import Codebook
from sounder._compiler.tracing.guards import Change, Guards
from sounder._compiler.tracing.ranges import Extent
from sounder._compiler.tracing.tracer import Tracer
from sounder._compiler.tracing.unsupported import Unsupported, call_traced, is_users, users_line
from sounder._compiler.values import Value
from sounder._shared_values import SharedValue

_T = TypeVar("_T", bound=Tracer)
_R = TypeVar("_R")
_BATCH, _OTHER_BATCH = 2, 3
_OTHER_SCALES = (-1e9, 1e9, 1e-9)
"""Stand-ins for a shared value have these scales. Code that has a threshold takes its other branch at one."""
_PATIENCE, _TOO_MUCH = 5.0, 0.8
"""Once tracing again has taken so many seconds, and such a share of all the time, PyTorch would be quicker."""


class Pass(NamedTuple):
    values: dict[str, Value]
    tracer: Tracer


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@contextlib.contextmanager
def _without_logging() -> Iterator[None]:
    make, thread = logging.getLogRecordFactory(), threading.get_ident()

    def refuse(name: str, *rest: Any, **named: Any) -> logging.LogRecord:
        if threading.get_ident() == thread and is_users(name):
            raise Unsupported("logs")
        return make(name, *rest, **named)

    logging.setLogRecordFactory(refuse)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make)


def run_traced(run: Callable[[_T], _R], tracer: _T, guards: Guards) -> tuple[_R, list[Change]]:
    """Return the result of some code under a tracer, and what it changed. That is put back."""
    with (
        default_modes(),
        seeded(0),
        _without_logging(),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        generators = _generators()
        try:
            with tracer.watching():
                result = call_traced(run, tracer)
            effects = guards.changes()
        except Exception as error:
            raise Unsupported(f"could not be traced: {error!r:.200}") from error
        finally:
            guards.restore()
        if generators != _generators():
            raise Unsupported("draws random numbers from NumPy or Python")
    if printed.getvalue():
        raise Unsupported("prints")
    return result, effects


def _first_difference(first: Tracer, second: Tracer) -> str | None:
    """The user's line at which two passes part."""
    pairs = zip(first.book.values, second.book.values, strict=False)
    alike = next((n for n, (a, b) in enumerate(pairs) if a is not b), len(first.book.values))
    return next((step.line for step in reversed(first.path) if step.values <= alike and step.line), None)


def require_no_hooks(module: nn.Module) -> None:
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
        book: type[Codebook] = Codebook,
    ) -> None:
        self._observed, self._book = observed, book
        self._run, self._roots, self._module, self._ignored = run, [*roots, module], module, list(ignored)
        self.shared: dict[str, SharedValue] = {}
        self.kept: set[str] = set()
        """The attributes in which the module leaves a tensor for others to look at."""
        self._failure: Unsupported | None = None
        self.is_refuted = False
        self._born, self._spent = time.monotonic(), 0.0
        self._look_around()
        first = self._pass(_BATCH, 1)
        self.values, self._path = first.values, [step[:2] for step in first.tracer.path]
        if self.shared:
            self._vary_shared(first)
        if (other := self._pass(_OTHER_BATCH, 1, strict=False)).values != self.values:
            cause = "depends on the size of the batch, or differs from call to call"
            raise Unsupported(cause, _first_difference(first.tracer, other.tracer))

    def of(self, run: Callable[[Tracer], dict[str, Value]], observed: Mapping[Value, Extent]) -> Pass:
        """Trace the same code once on other inputs. It may note their sizes in an attribute."""
        twin = copy.copy(self)
        twin._run, twin._observed = run, observed
        return twin._pass(_BATCH, 1, strict=False)

    def failure(self) -> Unsupported | None:
        """Return why the values are no longer the code's. It is traced again if anything in its reach has changed."""
        if self._failure is None and (changes := self.guards.changes()):
            try:
                self._trace_again(changes[0].name)
            except Unsupported as failure:
                self._failure = failure
        return self._failure

    def refute(self, failure: Unsupported) -> None:
        """Give the graph up, since it was seen to differ from the code."""
        self._failure, self.is_refuted = failure, True

    def _trace_again(self, changed: str) -> None:
        started, line = time.monotonic(), next((line for _, line in self._path if line), None)
        self._look_around()
        if self._pass(_BATCH, 1).values != self.values:
            raise Unsupported(f"reads {changed}, which has changed", line)
        self._spent += time.monotonic() - started
        if self._spent > max(_PATIENCE, _TOO_MUCH * (time.monotonic() - self._born)):
            raise Unsupported(f"reads {changed}, which keeps changing", line)

    def _look_around(self) -> None:
        try:
            self.guards = Guards(self._roots, self._ignored)
        except Exception as error:
            raise Unsupported(f"reads something that cannot be watched: {error!r:.200}") from error

    def _vary_shared(self, first: Pass) -> None:
        """The graph must read each shared value, and be the same whatever they hold."""
        read = {shared_argument(name, _shared_values.newest(x).size) for name, x in self.shared.items()}
        if not read.issubset(reachable(self.values.values())):
            raise self._outside_pytorch(None)
        for scale in _OTHER_SCALES:
            if (other := self._pass(_BATCH, scale)).values != self.values:
                raise self._outside_pytorch(_first_difference(first.tracer, other.tracer))
        for plain in (self._pass(_BATCH, 0), self._pass(_BATCH, None)):
            if [step[:2] for step in plain.tracer.path] != self._path:
                raise self._outside_pytorch(None)

    def _outside_pytorch(self, line: str | None) -> Unsupported:
        names = " or ".join(map(repr, self.shared))
        return Unsupported(f"works on the shared value {names} outside PyTorch", line or self._read_at)

    def _pass(self, count: int, scale: float | None, strict: bool = True) -> Pass:
        """Shared values read as random numbers of this `scale`, which are known again wherever they turn up.

        With None they are as they are. Unless `strict`, the code may note the batch's size in an attribute.
        """
        tracer, rng = Tracer(count, self._observed, self._book), np.random.default_rng(count)
        arrays: dict[str, np.ndarray] = {}

        def read_shared(value: SharedValue, action: str) -> np.ndarray:
            if value.name not in arrays or action != "get":
                arrays[value.name] = self._stand_in(value, action, scale, tracer, rng)
            return arrays[value.name]

        with _shared_values.listening(read_shared):
            values, changes = run_traced(self._run, tracer, self.guards)
        effects = [change for change in changes if not self._is_kept(change, tracer)]
        require_no_hooks(self._module)
        if effects and strict:
            raise Unsupported(f"changes {effects[0].name}")
        return Pass(values, tracer)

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
        if not (change.slot and any(change.slot.owner is part for part in self._module.modules())):
            return False
        after = pytree.tree_leaves(change.after)
        replaced = {storage_of(x) for x in tensors_in(change.before) if not any(x is y for y in after)}
        if replaced & tracer.read or not all(isinstance(x, Tensor) for x in after):
            return False
        self.kept.add(change.name)
        return True
