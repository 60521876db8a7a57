"""Operations that rearrange columns."""

from typing import Any

import numpy as np

from sounder._compiler.operations.elementwise import for_each_step
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.values import Cursor, Operation, Placed, Value
from sounder._kernels import linear
from sounder._kernels.jit import inner
from sounder._kernels.views import matrix


class Columns(Operation):
    """`width` columns from `offset` on. It needs no kernel: a tape reads them where they are, or copies them."""

    def __call__(self, x: Value, offset: int, width: int) -> Value:
        if (offset, width) == (0, x.width):
            return x
        if not width:
            return NOTHING
        if x.operation is self:
            return self(x.inputs[0], x.settings[0] + offset, width)
        if x.operation is join:
            parts = []
            for part in x.inputs:
                begin, end = max(offset, 0), min(offset + width, part.width)
                parts += [self(part, begin, end - begin)] if begin < end else []
                offset -= part.width
            return join(*parts)
        return self.node((x,), (offset, width))

    def shape(self, x: Value, offset: int, width: int) -> int:
        self.require(0 <= offset <= offset + width <= x.width)
        return width

    def reference(self, at: Any, x: Any, offset: int, width: int) -> Any:
        return x[:, offset : offset + width]

    def derivative(self, k: int, dy: Value, y: Value, x: Value, offset: int, width: int) -> Placed:
        return Placed(offset, dy)


class Join(Operation):
    """Values side by side. It needs no kernel: a tape has them written in place, or copies them."""

    def __call__(self, *parts: Value) -> Value:
        parts = tuple(part for part in parts if part.width)
        if any(part.per_step for part in parts):
            parts = tuple(map(for_each_step, parts))
        return self.node(parts, ()) if len(parts) > 1 else parts[0] if parts else NOTHING

    def shape(self, *parts: Value) -> int:
        self.require(len({part.per_step for part in parts}) == 1)
        return sum(part.width for part in parts)

    def reference(self, at: Any, *parts: Any) -> Any:
        return at.torch.cat(parts, dim=1)

    def derivative(self, k: int, dy: Value, y: Value, *parts: Value) -> Value:
        return columns(dy, sum(part.width for part in parts[:k]), parts[k].width)


class Take(Operation):
    """The runs of `run` columns that `index` lists by their numbers. A number that is out of range gives NaNs."""

    def shape(self, x: Value, index: Value, run: int) -> int:
        self.require(run > 0 and x.width % run == 0)
        return index.width * run

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, index: np.ndarray, run: int) -> None:
        runs = x.shape[1] // run
        for n in range(len(out)):
            source = matrix(x, n * x.shape[1] if len(x) > 1 else 0, runs, run)
            numbers = matrix(index, n * index.shape[1] if len(index) > 1 else 0, 1, index.shape[1])
            target = matrix(out, n * out.shape[1], index.shape[1], run)
            for i in range(index.shape[1]):
                if not 0 <= numbers[0, i] < runs:
                    for j in range(run):
                        target[i, j] = np.nan
                elif run == 1:
                    target[i, 0] = source[np.uint64(numbers[0, i]), 0]
                else:
                    linear.copy_floats(target, i * run, source, int(numbers[0, i]) * run, run)

    def reference(self, at: Any, x: Any, index: Any, run: int) -> Any:
        runs, index = x.unflatten(1, (-1, run)), index.long()
        if index.shape[0] == 1:
            return runs.index_select(1, index[0]).flatten(1)
        return (
            runs.expand(index.shape[0], -1, -1).gather(1, index.unsqueeze(2).expand(-1, -1, run)).flatten(1)
        )

    def derivative(self, k: int, dy: Value, y: Value, x: Value, index: Value, run: int) -> Value | None:
        return None if k else (put if x.per_step else put_total)(dy, index, run, x.width)


class Put(Operation):
    """The transpose of `take`: the runs of `x` are added, where `index` says, to `width` columns of zeros."""

    def shape(self, x: Value, index: Value, run: int, width: int) -> int:
        self.require(run > 0 and x.width == index.width * run and width >= 0 and width % run == 0)
        self.require(x.per_step or not index.per_step)
        return width

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, index: np.ndarray, run: int, width: int) -> None:
        linear.clear(out)
        _add_runs(out, x, index, run, width)

    def reference(self, at: Any, x: Any, index: Any, run: int, width: int) -> Any:
        runs = x.unflatten(1, (-1, run))
        zeros = x.new_zeros(x.shape[0], width // run, run)
        return zeros.scatter_add(1, index.long().unsqueeze(2).expand_as(runs), runs).flatten(1)

    def derivative(
        self, k: int, dy: Value, y: Value, x: Value, index: Value, run: int, _: int
    ) -> Value | None:
        return None if k else take(dy, index, run)


class PutTotal(Put):
    """`put`, summed over the steps."""

    sums_steps = True

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, index: np.ndarray, run: int, width: int) -> None:
        if at.fresh:
            linear.clear(out)
        _add_runs(out, x, index, run, np.int64(0))

    def reference(self, at: Any, x: Any, index: Any, run: int, width: int) -> Any:
        return super().reference(at, x, index, run, width).sum(0, keepdim=True)


@inner
def _add_runs(out: np.ndarray, x: np.ndarray, index: np.ndarray, run: int, stride: int | np.int64) -> None:
    runs = out.shape[1] // run
    for n in range(len(x)):
        source, target = matrix(x, n * x.shape[1], index.shape[1], run), matrix(out, n * stride, runs, run)
        numbers = matrix(index, n * index.shape[1] if len(index) > 1 else 0, 1, index.shape[1])
        for i in range(index.shape[1]):
            if 0 <= numbers[0, i] < runs:
                if run == 1:
                    target[np.uint64(numbers[0, i]), 0] += source[i, 0]
                else:
                    linear.add_floats(target, int(numbers[0, i]) * run, source, i * run, run)


class Transpose(Operation):
    """The transpose of each `height` × `width` matrix in a row."""

    def __call__(self, x: Value, height: int, width: int) -> Value:
        if x.operation is self and x.settings == (width, height):
            return x.inputs[0]
        return x if 1 in (height, width) else self.node((x,), (height, width))

    def shape(self, x: Value, height: int, width: int) -> int:
        self.require(height > 0 and width > 0 and x.width % (height * width) == 0)
        return x.width

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, height: int, width: int) -> None:
        for first in range(0, x.size, height * width):
            linear.transpose(matrix(out, first, width, height), matrix(x, first, height, width))

    def reference(self, at: Any, x: Any, height: int, width: int) -> Any:
        return x.unflatten(1, (-1, height, width)).transpose(2, 3).flatten(1)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, height: int, width: int) -> Value:
        return transpose(dy, width, height)


columns, join, transpose = Columns("columns"), Join("join"), Transpose("transpose")
take, put, put_total = Take("take"), Put("put"), PutTotal("put_total")
