"""A graph's values as PyTorch tensors, each from its operation's `reference`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sounder._compiler.operations.lists import item_count
from sounder._compiler.operations.rows import recall
from sounder._compiler.order import Stage, reachable, stages
from sounder._compiler.sizes import Size, evaluated
from sounder._compiler.values import Value

_stages = functools.lru_cache(256)(stages)


@functools.lru_cache(256)
def _counts(values: tuple[Value, ...]) -> list[Value]:
    return [value for value in reachable(values) if value.operation is item_count]


def _follows_a_list(value: Value) -> bool:
    return any(isinstance(number, Size) for number in (value.width, *value.settings))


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
        self._lengths: dict[int, int] = {}

    def __call__(self, *values: Value) -> list[Tensor]:
        self._pad_for(_counts(values))
        for stage in _stages(values):
            value = stage.values[0]
            if all(each in self._tensors or each in self._in_time for each in stage.values):
                continue
            if stage.direction:
                self._loop(stage)
            else:
                self._tensors[value] = self._compute(value, map(self._whole, value.inputs))
        return [self._whole(value) for value in values]

    def constant(self, data: bytes) -> Tensor:
        if data not in self._constants:
            self._constants[data] = torch.tensor(np.frombuffer(data, np.float32)[None], device=self._device)
        return self._constants[data]

    def pick(self, table: Tensor) -> Tensor:
        return table if self.picks is None else table.index_select(0, self.picks)

    def _compute(self, value: Value, inputs: Iterable[Any]) -> Tensor:
        settings = (evaluated(each, self._lengths) for each in value.settings)
        return value.operation.reference(self, *inputs, *settings)

    def _pad_for(self, counts: Sequence[Value]) -> None:
        """Pad each list to the longest that is counted, and forget what was computed with less padding."""
        for count in (each for each in counts if each not in self._tensors):
            self._tensors[count] = self._compute(count, [self.argument(count.inputs[0].settings[0])])
            number, longest = count.settings[1], int(self._tensors[count].max()) if self.steps else 0
            if max(longest, 1) > self._lengths.get(number, 0):
                self._lengths[number] = max(longest, 1)
                for known in (self._tensors, self._in_time):
                    for value in [each for each in known if _follows_a_list(each)]:
                        del known[value]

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
                self._in_time[value][time] = self._compute(value, inputs)
        self.picks, self.steps = picks, steps
