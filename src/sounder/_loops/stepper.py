"""Stepping PyTorch's optimizers on a compiled gradient: by a kernel, in their own state, where it has their rules."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, RMSprop

from sounder._compiler import torch_internals
from sounder._loops import kernels
from sounder._loops.descent import Descent, parameters_of, pulled_by
from sounder.optim import SharedAdam, SharedRMSprop

_Group = Mapping[str, Any]
_COUNTERS = {torch.float32: kernels.FLOAT32, torch.float64: kernels.FLOAT64}
_NO_LOCK = contextlib.nullcontext()


class _Rule(NamedTuple):
    """`moments` names a parameter's state. `numbers` are a group's row for `kernels.descend`."""

    moments: tuple[str, ...]
    numbers: tuple[float, ...]


class _NoKernelError(Exception):
    """The optimizers must take this step themselves."""


def _rates(group: _Group, decoupled: bool = False) -> tuple[float, ...]:
    rate, decay, sign = float(group["lr"]), group["weight_decay"], -1.0 if group.get("maximize") else 1.0
    if decoupled or group.get("decoupled_weight_decay"):
        return rate, sign, 0.0, 1 - rate * decay
    return rate, sign, decay, 1.0


def _adam(group: _Group, decoupled: bool = False) -> _Rule:
    if group.get("amsgrad"):
        raise _NoKernelError
    numbers = kernels.ADAM, *_rates(group, decoupled), *map(float, group["betas"]), group["eps"]
    return _Rule(("exp_avg", "exp_avg_sq"), numbers)


def _rmsprop(group: _Group) -> _Rule:
    if group.get("momentum") or group.get("centered"):
        raise _NoKernelError
    epsilons = (group["eps"], 0.0) if group.get("eps_inside") else (0.0, group["eps"])
    return _Rule(("square_avg",), (kernels.RMSPROP, *_rates(group), group["alpha"], *epsilons))


def _sgd(group: _Group) -> _Rule:
    numbers = *_rates(group), group["momentum"], group["dampening"], group["nesterov"]
    if group["momentum"]:
        return _Rule(("momentum_buffer",), (kernels.MOMENTUM, *numbers))
    return _Rule((), (kernels.SGD, *numbers))


_RULES: dict[type, Callable[[_Group], _Rule]] = {
    Adam: _adam,
    SharedAdam: _adam,
    AdamW: lambda group: _adam(group, decoupled=True),
    RMSprop: _rmsprop,
    SharedRMSprop: _rmsprop,
    SGD: _sgd,
}


class _KernelStep:
    """The tables for `kernels.descend`. `offsets` has the place of each trained parameter's gradient, by its `id`."""

    def __init__(self, descent: Descent, offsets: Mapping[int, int]) -> None:
        optimizers = descent.optimizers
        locks = [x._lock for x in optimizers if not isinstance(getattr(x, "_lock", _NO_LOCK), type(_NO_LOCK))]  # type: ignore[attr-defined]
        if len(locks) > 1 or not all(
            type(x) in _RULES and torch_internals.has_plain_step(x) for x in optimizers
        ):
            raise _NoKernelError
        self._lock, self._descend = next(iter(locks), None), kernels.descend.unchecked
        self._groups = [(_RULES[type(x)], group) for x in optimizers for group in x.param_groups]
        self._rules = [find(group) for find, group in self._groups]
        self._numbers = np.array([rule.numbers for rule in self._rules], np.float64)
        self.stepped: list[Tensor] = []
        self._tensors: list[Tensor] = []
        self._rows = np.array([*self._describe(descent, offsets)], np.int64)
        self._addresses = [*map(Tensor.data_ptr, self._tensors)]
        for optimizer in optimizers:
            torch_internals.note_step(optimizer)

    def refresh(self) -> bool:
        """Take in the groups' present numbers, and return whether nothing else has changed."""
        try:
            rules = [find(group) for find, group in self._groups]
        except _NoKernelError:
            return False
        if rules != self._rules:
            if [rule.moments for rule in rules] != [rule.moments for rule in self._rules]:
                return False
            self._rules, self._numbers[:] = rules, [rule.numbers for rule in rules]
        return [*map(Tensor.data_ptr, self._tensors)] == self._addresses

    def __call__(self, gradient: np.ndarray, clip: float) -> None:
        if self._lock is None:
            self._descend(self._rows, self._numbers, gradient, clip)
        else:
            with self._lock:
                self._descend(self._rows, self._numbers, gradient, clip)
        torch.autograd.graph.increment_version(self.stepped)

    def _describe(self, descent: Descent, offsets: Mapping[int, int]) -> Iterator[tuple[int, ...]]:
        rules = enumerate(self._rules)
        for optimizer in descent.optimizers:
            twins = dict(zip(map(id, parameters_of(optimizer)), pulled_by(optimizer), strict=False))
            for group, (number, rule) in zip(optimizer.param_groups, rules, strict=False):
                for x in group["params"]:
                    source = twins[id(x)] if id(twins.get(id(x))) in offsets else x
                    if id(source) in offsets:
                        state = optimizer.state.get(x, {})
                        moments = [state.get(name) for name in rule.moments]
                        yield (
                            number,
                            offsets[id(source)],
                            *self._row(source, [x, *moments], state.get("step")),
                        )

    def _row(self, source: Tensor, alike: list[Any], counter: Any) -> list[int]:
        """`alike` are a parameter and its moments, which must lie in memory as the `source` of its gradient does."""
        form = True, torch.float32, source.shape, source.stride()
        if not all(isinstance(x, Tensor) and (x.is_cpu, x.dtype, x.shape, x.stride()) == form for x in alike):
            raise _NoKernelError
        if counter is not None and getattr(counter, "dtype", None) not in _COUNTERS:
            raise _NoKernelError
        self.stepped.append(alike[0])
        self._tensors += alike if counter is None else [*alike, counter]
        count = [0, 0] if counter is None else [counter.data_ptr(), _COUNTERS[counter.dtype]]
        return [source.numel(), *[*map(Tensor.data_ptr, alike), 0, 0][:3], *count]


class Stepper:
    """Clips the `gradient`, which holds each of the `trained` parameters' at an offset, and steps the optimizers."""

    def __init__(self, descent: Descent, gradient: np.ndarray, trained: Sequence[tuple[Tensor, int]]) -> None:
        self._descent, self._gradient, self._offsets = descent, gradient, {id(x): at for x, at in trained}
        whole = torch.from_numpy(gradient)
        self.gradients = [(x, whole.as_strided(x.shape, x.stride(), at)) for x, at in trained]
        self._version = -1
        self._kernel: _KernelStep | None = None
        self._left: list[tuple[Tensor, Tensor | None]] = []
        """What each parameter has as its `grad` after a step."""

    def __call__(self, norm: float) -> None:
        if self._version != self._descent.version or (self._kernel and not self._kernel.refresh()):
            self._bind()
        for parameter, gradient in self._left:
            if parameter.grad is not gradient:
                parameter.grad = gradient
        if self._kernel:
            self._kernel(self._gradient, self._descent.share_of(norm))
        else:
            self._gradient *= self._descent.share_of(norm)
            self._descent.step()

    def _bind(self) -> None:
        self._version, given = self._descent.version, {id(x): gradient for x, gradient in self.gradients}
        try:
            self._kernel = _KernelStep(self._descent, self._offsets)
            given = {
                id(x): given[id(x)] for x in self._kernel.stepped if id(x) in given
            }  # A push leaves none.
        except _NoKernelError:
            self._kernel = None
        self._left = [(x, given.get(id(x))) for x in self._descent.parameters]
