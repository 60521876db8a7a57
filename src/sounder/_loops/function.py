"""`compile`, and the choice on each call between a program, a check and PyTorch."""

import functools
import logging
import math
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from sounder._compiler.modes import default_modes
from sounder._compiler.torch_internals import is_dispatching
from sounder._compiler.tracing.guards import Slot
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._config import schema
from sounder._loops.checks import Check
from sounder._loops.descent import Descent
from sounder._loops.kernels import BEYOND_BOUND
from sounder._loops.nests import flatten, flatten_each, leaves_of, unflatten, write_back
from sounder._loops.program import Program
from sounder._loops.recording import Call, Carries, Changes, is_batched
from sounder._loops.variants import FACTS, Kind, Variants
from sounder.errors import ConfigError

_Given = tuple[tuple[Any, ...], dict[str, Any]]
"""A call's arguments, and its named ones."""
_CHECK_EVERY = 8192
"""Calls. Until then, a program is checked each time that its calls have grown eightfold."""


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

    See docs/own-loop.md.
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


class CompiledFunction:
    """The result of `compile`. Call it as you would the function."""

    def __init__(
        self, function: Callable[..., Any], optimizers: list[Optimizer], max_norm: float | None, strict: bool
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict = function, strict
        self._settings = function, optimizers, max_norm, strict
        self._descent = Descent(optimizers, max_norm) if optimizers else None
        self._variants, self._lock, self._said = Variants(self._descent), threading.RLock(), set[str]()
        self.compiled = False
        """Whether calls like the latest one run compiled."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if is_dispatching():  # Another function that calls this one is being traced.
            return self._eagerly((arguments, named))
        with self._lock:
            tensors: list[Tensor] = []
            numbers: list[float] = []
            variants, structure = self._variants, flatten_each(arguments, tensors, numbers)
            if named or variants.slots:
                structure += [flatten((named, [*map(Slot.get, variants.slots)]), tensors, numbers), None]
            distinct = len({*map(id, tensors)})  # The function may ask whether two arguments are one.
            key = *structure, distinct, self._descent and self._descent.refresh(), *map(FACTS, tensors)
            if kind := variants.kinds.get(key):
                for program in kind.programs:
                    if program.applies(numbers) and program.calls < program.next_check:
                        program.calls, self.compiled = program.calls + 1, True
                        if program.can_write(tensors):
                            program.draw()
                            if 0 <= (norm := program.compute(tensors)) < math.inf:
                                return program.commit(tensors, norm)
                            if norm == BEYOND_BOUND:
                                variants.outgrow(kind, program)
                        return self._eagerly((arguments, named))
            return self._call_slowly((arguments, named), key)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledFunction, self._settings

    def _call_slowly(self, given: _Given, key: Hashable) -> Any:
        """Find or make a program, and check it against this call, which PyTorch makes."""
        variants, kind, self.compiled = self._variants, Kind(), False
        if (known := variants.kinds.get(key)) and known.refusal:
            if self._strict:
                raise ConfigError(known.refusal)
            return self._eagerly(given)
        if variants.follow_changes():
            return self(*given[0], **given[1])
        try:
            kind, call = variants.kind_of(key), self._call_of(given)
            program = variants.program_for(kind, call)
        except Carries as carries:
            variants.restart([*variants.slots, *carries.slots])
            return self(*given[0], **given[1])
        except Changes:
            return self._trace_after(self._eagerly(given), kind, given)
        except Unsupported as failure:
            result = None if self._strict else self._eagerly(given)  # A mistake gets PyTorch's own error.
            self._refuse(kind, failure)
            return result
        self.compiled = program is not None
        if program is None or not program.can_write(call.tensors):
            return self._eagerly(given)
        return self._check(kind, program, call, given)

    def _call_of(self, given: _Given) -> Call:
        tensors, numbers, slots = list[Tensor](), list[float](), self._variants.slots
        structure = flatten((*given, [*map(Slot.get, slots)]), tensors, numbers)
        learning = self._descent.learning if self._descent else []
        return Call(self._function, structure, tensors, numbers, slots, learning, self._descent is not None)

    def _check(self, kind: Kind, program: Program, call: Call, given: _Given) -> Any:
        check, is_new = Check(program, call.tensors), not program.next_check
        same = given
        if np.ndarray in leaves_of(call.structure):  # The check looks at the copies that the call has.
            same = unflatten(call.structure, iter(call.tensors), iter(call.numbers))[:2]
        result = self._step(check.run(lambda: self._go_backward(same)))
        program.calls += 1
        if check.difference:
            self._variants.refute(kind, program)
            if is_new and is_batched(program.recording.axes):  # The function may act otherwise at this size.
                return self._trace_after(result, kind, given)
            self._refuse(kind, Unsupported(check.difference))
        elif check.norm == BEYOND_BOUND:
            self._variants.outgrow(kind, program)
        elif check.norm >= 0:
            program.next_check = min(8 * program.calls, program.calls + _CHECK_EVERY)
        return result

    def _trace_after(self, result: Any, kind: Kind, given: _Given) -> Any:
        """Try again for the next call, and return the result of this one."""
        try:
            self.compiled = self._variants.program_for(kind, self._call_of(given)) is not None
        except Carries:
            self.compiled = False  # The next call makes those slots live.
        except Unsupported as failure:
            self._refuse(kind, failure)
        return result

    def _refuse(self, kind: Kind, failure: Unsupported) -> None:
        reason = failure.explain("your function", self._function)
        kind.programs, kind.refusal, self.compiled = [], f"Not compiled: {reason}.", False
        if self._strict:
            raise ConfigError(kind.refusal) from failure.__cause__
        if reason not in self._said:
            self._said.add(reason)
            logging.getLogger("sounder").warning("sounder: %s It runs on PyTorch.", kind.refusal)

    def _eagerly(self, given: _Given) -> Any:
        return self._step(self._go_backward(given))

    def _go_backward(self, given: _Given) -> Any:
        """Call the function and, if there is an optimizer, leave the gradient in its parameters."""
        tensors, numbers = list[Tensor](), list[float]()
        has_arrays = np.ndarray in leaves_of(structure := flatten(given, tensors, numbers))
        arguments, named = unflatten(structure, iter(tensors), iter(numbers)) if has_arrays else given
        with default_modes(), torch.set_grad_enabled(self._descent is not None):
            try:
                result = self._function(*arguments, **named)
            except (TypeError, AttributeError) as error:
                if has_arrays:
                    error.add_note("sounder.compile gave the function its NumPy arrays as tensors.")
                raise
            if self._descent:
                self._descent.refresh()
                self._descent.backward(result)
        write_back(tensors)
        return result

    def _step(self, result: Any) -> Any:
        """Take the step for `_go_backward`, and return its result without a gradient."""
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
