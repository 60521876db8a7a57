"""Reading lists from a table, and indices that follow their lengths.

A row of a table has a list's count in one column, and room for `capacity` items side by side. A graph computes on the
first `size_of(number)` of them, which an engine chooses for some steps at a time: at least 1, and at least each count.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sounder._compiler.operations.reductions import spread
from sounder._compiler.operations.sources import argument, constant
from sounder._compiler.sizes import Size, size_of
from sounder._compiler.values import Cursor, Operation, Value
from sounder._kernels import linear
from sounder._kernels.jit import ZERO, inner
from sounder._kernels.views import matrix

_AXES = 3
"""The most that one instruction has room for."""


class ItemCount(Operation):
    """The number of items of the list with this `number`, which is in a `column` of a table."""

    def shape(self, table: Value, column: int, number: int, capacity: int) -> int:
        self.require(table.operation is argument and not table.settings[2])
        self.require(all(isinstance(each, int) for each in (column, number, capacity)))
        self.require(0 <= column < table.width and number >= 0 and capacity > 0)
        return 1

    def is_per_step(self, *inputs: Value) -> bool:
        return True

    @staticmethod
    @inner
    def kernel(
        at: Cursor, out: np.ndarray, table: np.ndarray, column: int, number: int, capacity: int
    ) -> None:
        for n in range(len(out)):
            count = matrix(table, at.picks[n] * table.shape[1], 1, 0)[0, column]
            out[n, 0] = min(count, np.float32(capacity)) if count > 0 else ZERO

    def reference(self, at: Any, table: Any, column: int, number: int, capacity: int) -> Any:
        return at.pick(table[:, column : column + 1]).nan_to_num().clamp(0, capacity)

    def derivative(self, k: int, *rest: Any) -> None:
        return None


def size_for(count: Value) -> Any:
    """Return the `Size` of the list that an `item_count` counts."""
    return size_of(count.settings[1])


def capacities_in(values: Iterable[Value]) -> dict[int, int]:
    """Return the capacity of each list that these values count, by its number."""
    found: dict[int, int] = {}
    for value in values:
        if value.operation is item_count and found.setdefault(*value.settings[1:]) != value.settings[2]:
            raise ValueError("a list has two capacities")
    return found


class Items(Operation):
    """`clip((x - mean) * scale)` of each item's columns, and zeros past the `count`.

    Those of the first item are at `offset` in the count's table, and each next item's lie `stride` further.
    """

    def __call__(
        self, mean: Value, scale: Value, limit: Value, count: Value, offset: int, stride: int
    ) -> Value:
        return self.node((count.inputs[0], mean, scale, limit, count), (offset, stride, size_for(count)))

    def shape(
        self,
        table: Value,
        mean: Value,
        scale: Value,
        limit: Value,
        count: Value,
        offset: int,
        stride: int,
        size: int,
    ) -> int:
        self.require(count.operation is item_count and (table, size) == (count.inputs[0], size_for(count)))
        self.require(not (mean.per_step or scale.per_step or limit.per_step))
        self.require((scale.width, limit.width) == (mean.width, 1) and 0 < mean.width <= stride)
        self.require(0 <= offset <= table.width - mean.width - (count.settings[2] - 1) * stride)
        return size * mean.width

    @staticmethod
    @inner
    def kernel(
        at: Cursor,
        out: np.ndarray,
        table: np.ndarray,
        mean: np.ndarray,
        scale: np.ndarray,
        limit: np.ndarray,
        count: np.ndarray,
        offset: int,
        stride: int,
        size: int,
    ) -> None:
        width, high = mean.shape[1], limit[0, 0]
        linear.clear(out)
        for n in range(len(out)):
            stored = matrix(table, at.picks[n] * table.shape[1] + offset, int(count[n, 0]), stride)
            x = matrix(out, n * out.shape[1], len(stored), width)
            for i in range(len(stored)):
                for j in range(width):
                    x[i, j] = min(max((stored[i, j] - mean[0, j]) * scale[0, j], -high), high)

    def reference(
        self,
        at: Any,
        table: Any,
        mean: Any,
        scale: Any,
        limit: Any,
        count: Any,
        offset: int,
        stride: int,
        size: int,
    ) -> Any:
        width = mean.shape[1]
        stored = at.pick(table[:, offset : offset + (size - 1) * stride + width]).unfold(1, width, stride)
        present = at.torch.arange(size, device=table.device) < count
        return ((stored - mean) * scale).clamp(-limit, limit).where(present.unsqueeze(2), 0).flatten(1)

    def derivative(self, k: int, *rest: Any) -> None:
        return None


class _Repads(Operation):
    """It copies each step's `count` runs of `run` columns, or one run if the list is empty, and the rest is zeros."""

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, count: np.ndarray, run: int, runs: int) -> None:
        linear.clear(out)
        for n in range(len(out)):
            linear.copy_floats(out, n * out.shape[1], x, n * x.shape[1], max(int(count[n, 0]), 1) * run)

    def reference(self, at: Any, x: Any, count: Any, run: int, runs: int) -> Any:
        resized = at.torch.nn.functional.pad(x, (0, runs * run - x.shape[1]))
        return resized.where(at.torch.arange(runs * run, device=x.device) < count.clamp(min=1) * run, 0)


class Padded(_Repads):
    """From a run of columns for each item of the padded list, to one for each place of its capacity."""

    def __call__(self, x: Value, count: Value) -> Value:
        return self.node((x, count), (x.width // size_for(count), count.settings[2]))

    def shape(self, x: Value, count: Value, run: int, runs: int) -> int:
        self.require(count.operation is item_count and isinstance(run, int) and run > 0)
        self.require((x.width, runs) == (size_for(count) * run, count.settings[2]))
        return runs * run

    def derivative(self, k: int, dy: Value, y: Value, x: Value, count: Value, *_: int) -> Value | None:
        return None if k else trimmed(dy, count)


class Trimmed(_Repads):
    """The transpose of `padded`."""

    def __call__(self, x: Value, count: Value) -> Value:
        return self.node((x, count), (x.width // count.settings[2], size_for(count)))

    def shape(self, x: Value, count: Value, run: int, runs: int) -> int:
        self.require(count.operation is item_count and isinstance(run, int) and run > 0 and x.per_step)
        self.require((x.width, runs) == (count.settings[2] * run, size_for(count)))
        return runs * run

    def derivative(self, k: int, dy: Value, y: Value, x: Value, count: Value, *_: int) -> Value | None:
        return None if k else padded(dy, count)


class Indices(Operation):
    """The places of a strided view: `offset`, plus a multiple of each axis's stride. An axis is a count and a stride.

    The last axis changes fastest. If no `Size` is involved, the result is a constant.
    """

    def __call__(self, offset: int, *axes: tuple[int, int]) -> Value:
        numbers = [number for axis in axes for number in axis]
        if not any(isinstance(number, Size) for number in (offset, *numbers)):
            return constant(_places(offset, *numbers))
        if len(axes) <= _AXES:
            return self.node((), (offset, *(1, 0) * (_AXES - len(axes)), *numbers))
        outer, last = axes[: 1 - _AXES], axes[1 - _AXES :]
        repeats, length = (math.prod(count for count, _ in some) for some in (outer, last))
        return spread(self(offset, *outer), length) + self(0, (repeats, 0), *last)

    def shape(self, offset: int, *numbers: int) -> int:
        self.require(len(numbers) == 2 * _AXES and all(count > 0 for count in numbers[::2]))
        return math.prod(numbers[::2])

    def is_per_step(self, *inputs: Value) -> bool:
        return True

    def reach(self, offset: int, *numbers: int) -> int:
        """Return a bound on the magnitude of the places, given settings that are integers."""
        return abs(offset) + sum(
            abs(stride) * (n - 1) for n, stride in zip(numbers[::2], numbers[1::2], strict=True)
        )

    @staticmethod
    @inner
    def kernel(
        at: Cursor,
        out: np.ndarray,
        offset: int,
        planes: int,
        by_plane: int,
        rows: int,
        by_row: int,
        width: int,
        by: int,
    ) -> None:
        if len(out):
            first = matrix(out, 0, planes * rows, width)
            for i in range(planes * rows):
                start = offset + i // rows * by_plane + i % rows * by_row
                for j in range(width):
                    first[i, j] = start + j * by
        for n in range(1, len(out)):
            linear.copy_floats(out, n * out.shape[1], out, 0, out.shape[1])

    def reference(self, at: Any, *numbers: int) -> Any:
        return at.constant(_places(*numbers).astype(np.float32).tobytes()).expand(at.steps, -1)


def _places(offset: int, *numbers: int) -> np.ndarray:
    places = np.array([offset])
    for count, stride in zip(numbers[::2], numbers[1::2], strict=True):
        places = np.add.outer(places, stride * np.arange(count)).ravel()
    return places


item_count, items, indices = ItemCount("item_count"), Items("items"), Indices("indices")
padded, trimmed = Padded("padded"), Trimmed("trimmed")
