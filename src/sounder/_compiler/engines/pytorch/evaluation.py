"""A graph's values as PyTorch tensors, each from its operation's `reference`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.operations.rows import recall
from sounder._compiler.order import Stage, stages
from sounder._compiler.values import Value

_stages = functools.lru_cache(256)(stages)


class TensorPass:
    """One pass, over `length` times of `count` sequences. `picks` has their rows in the tables, if not all in order.

    `constants` keeps tensors from one pass to the next.
    """

    torch = torch

    def __init__(
        self,
        parameter: Callable[[str], Tensor],
        argument: Callable[[str], Tensor],
        call_module: Any,
        device: torch.device,
        length: int,
        count: int,
        picks: Tensor | None = None,
        constants: dict[bytes, Tensor] | None = None,
    ) -> None:
        self.parameter = parameter
        self.argument = argument
        self.call_module = call_module
        self._device = device
        self._length, self._count, self.picks = length, count, picks
        self._constants = {} if constants is None else constants
        self.steps = length * count
        self._tensors: dict[Value, Tensor] = {}
        self._in_time: dict[Value, Any] = {}
        """The values that a loop has read or made, as a tensor for each time."""

    def __call__(self, *values: Value) -> list[Tensor]:
        for stage in _stages(values):
            value = stage.values[0]
            if value in self._tensors or value in self._in_time:
                continue
            if stage.direction:
                self._loop(stage)
            else:
                inputs = map(self._whole, value.inputs)
                self._tensors[value] = value.operation.reference(self, *inputs, *value.settings)
        return [self._whole(value) for value in values]

    def constant(self, data: bytes) -> Tensor:
        if data not in self._constants:
            self._constants[data] = torch.tensor(np.frombuffer(data, np.float32)[None], device=self._device)
        return self._constants[data]

    def pick(self, table: Tensor) -> Tensor:
        return table if self.picks is None else table.index_select(0, self.picks)

    def _whole(self, value: Value) -> Tensor:
        if value not in self._tensors:
            self._tensors[value] = (
                torch.cat(self._in_time[value]) if self._length > 1 else self._in_time[value][0]
            )
        return self._tensors[value]

    def _at(self, value: Value, time: int) -> Any:
        if not value.per_step:
            return self._tensors[value]
        if value not in self._in_time:
            self._in_time[value] = self._tensors[value].unflatten(0, (self._length, -1)).unbind()
        return self._in_time[value][time] if 0 <= time < self._length else None

    def _loop(self, stage: Stage) -> None:
        picks, steps = self.picks, self.steps
        self._in_time |= {value: [None] * self._length for value in stage.values}
        self.picks, self.steps = None if picks is None else picks[: self._count], self._count
        for time in range(self._length)[:: stage.direction]:
            for value in stage.values:
                then = time - stage.direction if value.operation is recall else time
                inputs = (self._at(x, then) for x in value.inputs)
                self._in_time[value][time] = value.operation.reference(self, *inputs, *value.settings)
        self.picks, self.steps = picks, steps
