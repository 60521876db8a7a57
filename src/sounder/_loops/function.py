"""`compile`, and the choice on each call between a program, a check, a new trace and PyTorch."""

import functools
import logging
import math
import operator
import threading
import types
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from sounder._compiler.modes import default_modes
from sounder._compiler.torch_internals import is_dispatching
from sounder._compiler.tracing.guards import Slot
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._config import schema
from sounder._loops.checks import Check
from sounder._loops.descent import Descent
from sounder._loops.kernels import BEYOND_BOUND
from sounder._loops.nests import flatten, flatten_each, leaves_of, objects_in, unflatten
from sounder._loops.program import Layouts, Program
from sounder._loops.recording import (
    Call,
    Changes,
    Recording,
    batch_size,
    is_batched,
    possible_axes,
    reach_of,
    record,
)
from sounder._loops.snapshots import Snapshot
from sounder.errors import ConfigError

_FACTS = operator.attrgetter("shape", "dtype", "requires_grad", "is_cpu", "layout")
_CHECK_EVERY = 8192
"""Calls. Until then, a program is checked each time that its calls have grown eightfold."""
_FREE_TRACES, _CALLS_FOR_A_TRACE = 8, 256
"""After so many traces, each must be earned: by eager calls of its kind, or by ten times as many compiled ones."""
_MOST_VARIANTS, _MOST_KINDS = 8, 512


def compile(
    function: Callable[..., Any],
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    max_grad_norm: float | None = None,
    strict: bool = False,
) -> "CompiledFunction":
    """Compile a function of tensors that uses your own PyTorch modules.

    With an `optimizer`, or several, a call minimises the first tensor that the function returns: it zeroes the
    gradients, goes backward, clips to `max_grad_norm` and steps. Without one, the function runs as under `no_grad`.
    What cannot be compiled runs on PyTorch after one line that says why, which `strict` raises as a `ConfigError`.
    """
    optimizers = (
        list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer] * (optimizer is not None)
    )
    if not callable(function):
        raise ConfigError(
            f"compile takes a function that computes from tensors, not {type(function).__name__}."
        )
    if not all(isinstance(each, Optimizer) for each in optimizers):
        raise ConfigError(
            f"optimizer must be a torch.optim.Optimizer or a list of them, not {optimizer!r:.80}."
        )
    if max_grad_norm is not None:
        max_grad_norm = schema.read("max_grad_norm", _positive, max_grad_norm)
        if not optimizers:
            raise ConfigError("max_grad_norm needs an optimizer, since without one there is no gradient.")
    return CompiledFunction(function, optimizers, max_grad_norm, strict)  # type: ignore[arg-type]


def _positive(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not value > 0:
        raise ValueError("a number above 0")
    return float(value)


class _Kind:
    """The calls of one structure, with tensors of the same shapes and types."""

    def __init__(self) -> None:
        self.programs: list[Program] = []
        """The latest comes first. They differ in the Python state, or the numbers, that they hold for."""
        self.refusal: str | None = None
        self.refuted: list[Any] = []
        """The axes with which a graph turned out to differ from the function."""
        self.misses = 0


class CompiledFunction:
    """What `compile` returns. Call it as you would the function."""

    def __init__(
        self, function: Callable[..., Any], optimizers: list[Optimizer], max_norm: float | None, strict: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict, self._settings = (
            function,
            strict,
            (function, optimizers, max_norm, strict),
        )
        self._descent = Descent(optimizers, max_norm) if optimizers else None
        self.compiled = False
        """Whether calls like the latest one run compiled."""
        self._lock = threading.RLock()
        self._kinds: dict[Hashable, _Kind] = {}
        self._batched: dict[Hashable, list[tuple[Recording, Layouts]]] = {}
        """The recordings that hold for any size of batch, by all but that size."""
        self._slots: list[Slot] = []
        """Those that were seen to get other numbers or tensors. They are read on every call, as arguments are."""
        self._latest: Snapshot | None = None
        self._counts: Counter[str] = Counter()
        self._said: set[str] = set()

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if is_dispatching():  # Another function that calls this one is being traced.
            return self._finish(self._run_eagerly(arguments, named))
        with self._lock:
            tensors: list[Tensor] = []
            numbers: list[float] = []
            structure = flatten_each(arguments, tensors, numbers)
            if named or self._slots:
                structure += [flatten((named, [*map(Slot.get, self._slots)]), tensors, numbers), None]
            key = *structure, self._descent and self._descent.refresh(), *map(_FACTS, tensors)
            if kind := self._kinds.get(key):
                for program in kind.programs:
                    if program.applies(numbers):
                        if program.calls >= program.next_check:
                            break
                        program.calls, self.compiled = program.calls + 1, True
                        program.draw()
                        if 0 <= (norm := program.compute(tensors)) < math.inf:
                            return program.commit(tensors, norm)
                        if norm == BEYOND_BOUND:
                            self._forget(kind, program)
                        return self._finish(self._run_eagerly(arguments, named))
            return self._call_slowly(arguments, named, key)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, self._settings

    def _call_slowly(self, arguments: tuple[Any, ...], named: dict[str, Any], key: tuple[Any, ...]) -> Any:
        """Find or make a program, and check it against this call, which PyTorch makes."""
        if self._watch_changed_slots():
            return self(*arguments, **named)
        if len(self._kinds) >= _MOST_KINDS and key not in self._kinds:
            self._kinds = {key: kind for key, kind in self._kinds.items() if kind.programs}
            self._refuse(_Kind(), Unsupported("gets other shapes or objects on nearly every call"))
        kind, call = self._kinds.setdefault(key, _Kind()), self._call_of(arguments, named)
        program, failure, tries_again = None, None, False
        try:
            program = self._program_for(kind, call)
        except Changes:
            tries_again = True
        except Unsupported as unsupported:
            failure = unsupported
            if self._strict:
                self._refuse(kind, failure)
        self.compiled = program is not None
        if program is None:
            result = self._run_eagerly(arguments, named)
        else:
            is_new = not program.next_check
            result, failure = self._check(kind, program, call, lambda: self._run_eagerly(arguments, named))
            tries_again = failure is not None and is_new and is_batched(program.recording.axes)
        result = self._finish(result)
        if tries_again:
            try:
                self.compiled, failure = (
                    self._program_for(kind, self._call_of(arguments, named)) is not None,
                    None,
                )
            except Unsupported as unsupported:
                failure = unsupported
        if failure:
            self._refuse(kind, failure)
        return result

    def _call_of(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Call:
        tensors, numbers, descent = list[Tensor](), list[float](), self._descent
        structure = flatten((arguments, named, [slot.get() for slot in self._slots]), tensors, numbers)
        learning = descent.learning if descent else []
        return Call(self._function, structure, tensors, numbers, self._slots, learning, descent is not None)

    def _watch_changed_slots(self) -> bool:
        """Make live those that have got other numbers or tensors, and return whether the live ones changed."""
        changes = self._latest.changes() if self._latest else []
        slots = [slot for slot in self._slots if _is_data(slot.get())]
        slots += [slot for slot, before in changes if _is_data(before) and _is_data(slot.get())]
        if len(slots) == len(self._slots) and all(map(operator.is_, slots, self._slots)):
            return False
        self._slots, self._latest, self._kinds, self._batched = slots, None, {}, {}
        self._counts["traces"] = min(self._counts["traces"], self._counts["restarts"])
        self._counts["restarts"] += 1
        return True

    def _program_for(self, kind: _Kind, call: Call) -> Program | None:
        """Return None if this call is to run on PyTorch, for a reason that has been given or that may pass."""
        if kind.refusal:
            if self._strict:
                raise ConfigError(kind.refusal)
            return None
        for program in kind.programs:
            if program.applies(call.numbers):
                return program
        ways = [axes for axes in possible_axes(call) if axes not in kind.refuted]
        known = (each for axes in ways for each in self._batched.get(_any_size(call, axes), ()))
        for recording, layouts in known:
            if recording.snapshot.holds() and (added := self._add(kind, call, recording, layouts)):
                return added
        if not self._earns_trace(kind):
            return None
        if any(map(nn.parameter.is_lazy, [*call.learning, *(x for _, x in reach_of(call).tensors.values())])):
            raise Changes("has parameters that it has not made yet")
        self._counts["traces"], kind.misses = self._counts["traces"] + 1, 0
        recording = record(call, ways)
        self._latest, layouts = recording.snapshot, Layouts(recording.traced)
        if is_batched(recording.axes):
            alike = self._batched.setdefault(_any_size(call, recording.axes), [])
            alike[:] = [(recording, layouts), *alike[: _MOST_VARIANTS - 1]]
        if not (added := self._add(kind, call, recording, layouts)):
            raise Unsupported(
                "depends on a number that is not equal to itself, or on state that changes meanwhile"
            )
        return added

    def _add(self, kind: _Kind, call: Call, recording: Recording, layouts: Layouts) -> Program | None:
        with default_modes():
            program = Program(recording, layouts, batch_size(recording.axes, call.tensors), self._descent)
        if not program.applies(call.numbers):
            return None
        self._counts["calls"] += sum(each.calls for each in kind.programs[_MOST_VARIANTS - 1 :])
        kind.programs = [program, *kind.programs[: _MOST_VARIANTS - 1]]
        return program

    def _earns_trace(self, kind: _Kind) -> bool:
        kind.misses += 1
        calls = self._counts["calls"] + sum(x.calls for each in self._kinds.values() for x in each.programs)
        if self._counts["traces"] < _FREE_TRACES + calls // (10 * _CALLS_FOR_A_TRACE):
            return True
        if len(kind.programs) < _MOST_VARIANTS:
            return kind.misses >= _CALLS_FOR_A_TRACE
        if name := kind.programs[0].recording.snapshot.name_of_change():
            raise Unsupported(f"reads {name}, which keeps changing")
        raise Unsupported("needs a number in Python, as `math.exp` and `range` do, and it keeps changing")

    def _check(
        self, kind: _Kind, program: Program, call: Call, eagerly: Callable[[], Any]
    ) -> tuple[Any, Unsupported | None]:
        result = (check := Check(program, call.tensors)).run(eagerly)
        program.calls += 1
        if check.norm >= 0:
            program.next_check = min(8 * program.calls, program.calls + _CHECK_EVERY)
        if check.norm == BEYOND_BOUND:
            self._forget(kind, program)
        if not check.difference:
            return result, None
        kind.programs.remove(program)
        kind.refuted.append(program.recording.axes)
        for other in (each for kind in self._kinds.values() for each in kind.programs):
            other.next_check = min(other.next_check, other.calls)
        return result, Unsupported(check.difference)

    def _forget(self, kind: _Kind, program: Program) -> None:
        """Give up a program whose whole numbers have outgrown their bounds."""
        kind.programs.remove(program)
        for alike in self._batched.values():
            alike[:] = [each for each in alike if each[0] is not program.recording]

    def _refuse(self, kind: _Kind, failure: Unsupported) -> None:
        reason = failure.explain("your function", self._function)
        kind.programs, kind.refusal, self.compiled = [], f"Not compiled: {reason}.", False
        if self._strict:
            raise ConfigError(kind.refusal) from failure.__cause__
        if reason not in self._said:
            self._said.add(reason)
            logging.getLogger("sounder").warning("sounder: %s It runs on PyTorch.", kind.refusal)

    def _run_eagerly(self, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Call the function, and go backward if there is an optimizer."""
        tensors, numbers = list[Tensor](), list[float]()
        if np.ndarray in leaves_of(structure := flatten((arguments, named), tensors, numbers)):
            arguments, named = unflatten(structure, iter(tensors), iter(numbers))
        with default_modes(), torch.set_grad_enabled(self._descent is not None):
            result = self._function(*arguments, **named)
            if self._descent:
                self._descent.refresh()
                self._descent.backward(result)
        return result

    def _finish(self, result: Any) -> Any:
        """Take the step for `_run_eagerly`, and return its result without a gradient."""
        if not self._descent:
            return result
        tensors, numbers = list[Tensor](), list[float]()
        structure = flatten(result, tensors, numbers)
        copies = [x.detach().clone() for x in tensors]
        with default_modes():
            self._descent.clip()
            self._descent.step()
        kinds = (leaf for leaf in leaves_of(structure) if leaf is Tensor or leaf is np.ndarray)
        leaves = (x if leaf is Tensor else x.numpy() for x, leaf in zip(copies, kinds, strict=True))
        return unflatten(structure, leaves, iter(numbers))


def _is_data(value: Any) -> bool:
    """Return whether it is a number, a tensor that is no parameter, or a plain nest of those."""
    tensors, numbers = list[Tensor](), list[float]()
    structure = flatten(value, tensors, numbers)
    is_plain = not objects_in(structure) and np.ndarray not in leaves_of(structure)
    return is_plain and bool(tensors or numbers) and not any(x.requires_grad for x in tensors)


def _any_size(call: Call, axes: Any) -> Hashable:
    """Return all that tells one kind of call from another, but for the size of its batch."""
    shapes = (
        (x.shape if axis is None else x.shape[:axis] + x.shape[axis + 1 :], *_FACTS(x)[1:])
        for x, axis in zip(call.tensors, axes, strict=True)
    )
    return call.structure, axes, *map(id, call.learning), *shapes
