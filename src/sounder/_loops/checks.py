"""Comparing a program with the user's function, on one real call."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.agreement import ROUNDING, differing_gradient, numbers_differ
from sounder._loops.nests import flatten
from sounder._loops.program import Program
from sounder._loops.tracer import span_of

_Found = dict[str, np.ndarray]


def _memory_of(x: Tensor) -> Tensor:
    """Return a copy of a tensor's memory, from its first element to its last."""
    return x.detach().as_strided([span_of(x) if x.numel() else 0], [1]).clone()


@contextlib.contextmanager
def _private(tensors: Sequence[Tensor], written: Sequence[Tensor]) -> Iterator[None]:
    """Keep other processes from changing these tensors for a while."""
    shared = [(x, x.data) for x in tensors if x.is_shared()]
    try:
        for x, data in shared:
            x.data = _memory_of(data).as_strided(data.shape, data.stride())
        yield
    finally:
        for x, data in shared:
            if any(x is each for each in written):
                data.copy_(x.data)
            x.data = data


class Check:
    """It runs both from one state, and only the function takes effect. `difference` then says how they differed."""

    def __init__(self, program: Program, tensors: list[Tensor]) -> None:
        self._program, self._tensors, traced = program, tensors, program.recording.traced
        self._written = [[*tensors, *program.externals][place] for place in traced.writes]
        self._generators = list(
            {torch.default_generator, *(x.generator for x in traced.draws if x.generator)}
        )
        self.difference: str | None = None
        self.norm = 0.0
        """What the program's `compute` gave."""

    def run(self, function: Callable[[], Any]) -> Any:
        """Return the result of the `function`, which leaves its gradients unclipped."""
        program = self._program
        with _private(program.externals, self._written):
            before = [each.get_state() for each in self._generators]
            program.draw()
            drawn = [each.get_state() for each in self._generators]
            for generator, state in zip(self._generators, before, strict=True):
                generator.set_state(state)
            given = [
                *map(Tensor.contiguous, self._tensors),
                *program.externals,
                *program.noise,
                *program.numbers,
            ]
            self._inputs = [*map(_memory_of, given)]
            result = function()
            self.norm = program.compute_from(self._inputs)
            if not all(map(torch.equal, drawn, (each.get_state() for each in self._generators))):
                self.difference = "draws other random numbers than its graph does"
            elif self.norm >= 0:
                with np.errstate(invalid="ignore", over="ignore"):
                    self.difference = self._compare(result)
        return result

    def _compare(self, result: Any) -> str | None:
        program, traced = self._program, self._program.recording.traced
        results, constants = list[Tensor](), list[float]()
        whole = [result, *(slot.get() for slot in program.recording.assigned)]
        if (flatten(whole, results, constants), constants) != (traced.structure, program.constants):
            return "returns something else than its graph does"
        theirs = {str(n): x.numpy(force=True) for n, x in enumerate([*results, *self._written])}
        if [(x.shape, x.dtype) for x in theirs.values()] != [
            (x.shape, x.dtype) for x in program.outputs[:-1]
        ]:
            return "returns other shapes than its graph does"
        slopes = {}
        for n, (parameter, _) in enumerate(program.stepper.gradients if program.stepper else ()):
            slope = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            slopes[f"gradient {n}"] = slope.numpy(force=True)
        ours = self._found()
        if not self._differs(ours, theirs, slopes, dict.fromkeys(ours, 0)):
            return None
        return self._differs(ours, theirs, slopes, self._slack(ours))

    def _differs(self, ours: _Found, theirs: _Found, slopes: _Found, slack: dict[str, Any]) -> str | None:
        if any(numbers_differ(ours[name], x.astype(float), slack[name]) for name, x in theirs.items()):
            return "gives other numbers than its graph does"
        return differing_gradient(ours, slopes, slack) and "gives another gradient than its graph does"

    def _found(self) -> _Found:
        program = self._program
        gradients = program.stepper.gradients if program.stepper else ()
        outputs = {str(n): x.astype(float) for n, x in enumerate(program.outputs)}
        return outputs | {f"gradient {n}": x.numpy().copy() for n, (_, x) in enumerate(gradients)}

    def _slack(self, plain: _Found) -> _Found:
        """Return how far each result moves when the inputs move in their last digits. Whole numbers stay."""
        slack, rng = {name: np.zeros_like(x) for name, x in plain.items()}, torch.Generator().manual_seed(0)
        for _ in range(2):
            nudges = [
                x * (x % 1 != 0) * ROUNDING * torch.randn(x.shape, generator=rng)
                if x.is_floating_point()
                else x ^ x
                for x in self._inputs
            ]
            for sign in (1, -1):
                moved = [
                    (x + sign * nudge.nan_to_num()).to(x.dtype)
                    for x, nudge in zip(self._inputs, nudges, strict=True)
                ]
                self._program.compute_from(moved)
                for name, found in self._found().items():
                    np.fmax(slack[name], 2 * np.abs(found - plain[name]), out=slack[name])
        return slack
