"""Reading and writing the rows of a batch's tables, and what one step remembers of another."""

from typing import Any

import numpy as np

from sounder._compiler.operations.elementwise import for_each_step
from sounder._compiler.operations.sources import NOTHING, argument
from sounder._compiler.values import Cursor, Operation, Value
from sounder._kernels import linear
from sounder._kernels.jit import ZERO, inner
from sounder._kernels.views import address, bytes_at, doubles_at, matrix


class _Reads(Operation):
    """Its first input is the table."""

    def is_per_step(self, *inputs: Value) -> bool:
        return True

    def require_columns(self, table: Value, offset: int, width: int, of_bytes: bool) -> None:
        self.require(table.operation is argument and table.settings[2] == of_bytes)
        self.require(0 <= offset < offset + width <= table.width)

    def derivative(self, k: int, *rest: Any) -> None:
        return None


class Load(_Reads):
    def __call__(self, name: str, width: int = 1, of_bytes: bool = False) -> Value:
        return self.node((argument(name, width, of_bytes),), (of_bytes,)) if width else NOTHING

    def shape(self, table: Value, of_bytes: bool) -> int:
        self.require_columns(table, 0, table.width, of_bytes)
        return table.width

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, table: np.ndarray, of_bytes: int) -> None:
        width, octets, numbers = out.shape[1], bytes_at(address(table), 0), matrix(table, 0, 1, 0)
        if width == 1:
            for n in range(len(out)):
                row = np.uint64(at.picks[n])
                out[n, 0] = np.float32(octets[row]) if of_bytes else numbers[0, row]
        elif of_bytes:
            for n in range(len(out)):
                flags = bytes_at(address(table) + at.picks[n] * width, width)
                for j in range(width):
                    out[n, j] = flags[j]
        else:
            for n in range(len(out)):
                linear.copy_floats(out, n * width, table, at.picks[n] * width, width)

    def reference(self, at: Any, table: Any, of_bytes: bool) -> Any:
        return at.pick(table).float()


class Observe(_Reads):
    """`clip((x - mean) * scale)` of some columns: the one conversion that an observation goes through.

    An image that is stored in several `planes` comes out with its channels last.
    """

    def shape(
        self, table: Value, mean: Value, scale: Value, limit: Value, offset: int, planes: int, of_bytes: bool
    ) -> int:
        self.require_columns(table, offset, mean.width, of_bytes)
        self.require(
            (scale.width, limit.width) == (mean.width, 1) and planes > 0 and mean.width % planes == 0
        )
        self.require(not (mean.per_step or scale.per_step or limit.per_step))
        return mean.width

    def scratch(self, y: Value, steps: int) -> int:
        return y.width

    @staticmethod
    @inner
    def kernel(
        at: Cursor,
        out: np.ndarray,
        table: np.ndarray,
        mean: np.ndarray,
        scale: np.ndarray,
        limit: np.ndarray,
        offset: int,
        planes: int,
        of_bytes: int,
    ) -> None:
        width, high = out.shape[1], limit[0, 0]
        for n in range(len(out)):
            first, row = at.picks[n] * table.shape[1] + offset, matrix(out, n * width, 1, width)
            x = matrix(at.scratch, 0, 1, width) if planes > 1 else row
            if of_bytes:
                pixels = bytes_at(address(table) + first, width)
                for j in range(width):
                    x[0, j] = min(max((np.float32(pixels[j]) - mean[0, j]) * scale[0, j], -high), high)
            else:
                features = matrix(table, first, 1, width)
                for j in range(width):
                    x[0, j] = min(max((features[0, j] - mean[0, j]) * scale[0, j], -high), high)
            if planes > 1:
                linear.transpose(
                    matrix(row, 0, width // planes, planes), matrix(x, 0, planes, width // planes)
                )

    def reference(
        self, at: Any, table: Any, mean: Any, scale: Any, limit: Any, offset: int, planes: int, of_bytes: bool
    ) -> Any:
        x = ((at.pick(table[:, offset : offset + mean.shape[1]]) - mean) * scale).clamp(-limit, limit)
        return x.unflatten(1, (planes, -1)).transpose(1, 2).flatten(1) if planes > 1 else x


class Recall(_Reads):
    """What another value was at the step before or, if `direction` is -1, will be at the step after.

    The other value usually depends on this one, so it is named later, by `feed`. A sequence's first step reads
    the columns of a table from `offset` on, or zeros if the table is `NOTHING`.
    """

    def node(self, inputs: tuple[Value, ...], settings: tuple[Any, ...]) -> Value:
        return Value(self, inputs, settings)  # Two of them are never the same.

    def shape(self, table: Value, offset: int, width: int, direction: int) -> int:
        if table is not NOTHING:
            self.require_columns(table, offset, width, of_bytes=False)
        self.require(width > 0 and direction in (1, -1))
        return width

    def feed(self, recalled: Value, source: Value) -> None:
        self.require(source.width == recalled.width and len(recalled.inputs) == 1)
        recalled.inputs += (for_each_step(source),)

    @staticmethod
    @inner
    def kernel(
        at: Cursor,
        out: np.ndarray,
        table: np.ndarray,
        source: np.ndarray,
        offset: int,
        width: int,
        direction: int,
    ) -> None:
        if 0 <= at.time - direction < at.length:
            linear.copy_floats(out, np.int64(0), source, -direction * out.size, out.size)
        elif table.size:
            for n in range(len(out)):
                linear.copy_floats(out, n * width, table, at.picks[n] * table.shape[1] + offset, width)
        else:
            linear.clear(out)

    def reference(self, at: Any, table: Any, source: Any, offset: int, width: int, direction: int) -> Any:
        """`source` is of the neighbouring step, and None if there is none."""
        if source is not None:
            return source
        return (
            at.pick(table[:, offset : offset + width]) if table.shape[1] else table.new_zeros(at.steps, width)
        )


class Store(Operation):
    """Only for tapes, which give it a table as `out`."""

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray) -> None:
        width = x.shape[1]
        for n in range(len(x)):
            linear.copy_floats(out, at.picks[n] * width, x, n * width, width)


class Report(Operation):
    """Only for tapes, which give it one float64 as `out`. It adds the sum over the valid steps."""

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, valid: np.ndarray) -> None:
        numbers, flags, total = matrix(x, 0, 1, x.size), matrix(valid, 0, 1, x.size), ZERO
        for n in range(x.size):
            number = numbers[0, n]
            total += number if flags[0, n] else ZERO
        doubles_at(address(out), 1)[0] += total


load, observe, recall = Load("load"), Observe("observe"), Recall("recall")
store, report = Store("store"), Report("report")
