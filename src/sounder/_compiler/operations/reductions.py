"""Operations on each group of `size` neighbouring columns, and the sum over steps."""

from typing import Any

import numpy as np

from sounder._compiler.sizes import Size
from sounder._compiler.values import OPERATIONS, Cursor, Operation, Value
from sounder._kernels.jit import ZERO, inlined, inner
from sounder._kernels.linear import add_rows
from sounder._kernels.views import matrix


def _with_pairs(loops: Any) -> Any:
    """Return a kernel that has a copy of the loops for groups of two, which vectorises across the groups."""
    compute = inlined(loops)

    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, size: int) -> None:
        if size == 2:
            compute(out, x, np.int64(2))
        else:
            compute(out, x, size)

    return kernel


class _OnGroups(Operation):
    def __call__(self, x: Value, size: int | None = None) -> Value:
        """The whole row is one group, unless a `size` is given."""
        size = size or x.width
        return x if size == 1 else self.node((x,), (size,))

    def shape(self, x: Value, size: int) -> int:
        self.require(size > 0 and x.width % size == 0)
        return x.width // size

    def cost(self, y: Value) -> int:
        return y.width * y.settings[0]


class Sum(_OnGroups):
    @staticmethod
    @_with_pairs
    def kernel(out: np.ndarray, x: np.ndarray, size: int) -> None:
        sums, groups = matrix(out, 0, 1, out.size), matrix(x, 0, out.size, size)
        for i in range(out.size):
            total = ZERO
            for j in range(size):
                total += groups[i, j]
            sums[0, i] = total

    def reference(self, at: Any, x: Any, size: int) -> Any:
        return x.unflatten(1, (-1, size)).sum(2)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, size: int) -> Value:
        return spread(dy, size)


class Largest(_OnGroups):
    @staticmethod
    @_with_pairs
    def kernel(out: np.ndarray, x: np.ndarray, size: int) -> None:
        peaks, groups = matrix(out, 0, 1, out.size), matrix(x, 0, out.size, size)
        for i in range(out.size):
            peak, poisoned = groups[i, 0], False
            for j in range(size):
                peak = groups[i, j] if groups[i, j] > peak else peak
                poisoned |= groups[i, j] != groups[i, j]
            peaks[0, i] = np.float32(np.nan) if poisoned else peak

    def reference(self, at: Any, x: Any, size: int) -> Any:
        return x.unflatten(1, (-1, size)).amax(2)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, size: int) -> Value:
        """Equals share it."""
        chosen = OPERATIONS["equal"](x, spread(y, size))
        return chosen * spread(dy / add_up(chosen, size), size)


class Spread(_OnGroups):
    """Each column becomes a group."""

    def __call__(self, x: Value, size: int | None = None) -> Value:
        return super().__call__(OPERATIONS["for_each_step"](x) if isinstance(size, Size) else x, size)

    def shape(self, x: Value, size: int) -> int:
        self.require(size > 0)
        return x.width * size

    def cost(self, y: Value) -> int:
        return y.width

    @staticmethod
    @_with_pairs
    def kernel(out: np.ndarray, x: np.ndarray, size: int) -> None:
        groups, numbers = matrix(out, 0, x.size, size), matrix(x, 0, 1, x.size)
        for i in range(x.size):
            number = numbers[0, i]
            for j in range(size):
                groups[i, j] = number

    def reference(self, at: Any, x: Any, size: int) -> Any:
        return x.unsqueeze(2).expand(-1, -1, size).flatten(1)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, size: int) -> Value:
        return add_up(dy, size)


class Total(Operation):
    """The sum over all steps, and over all the runs of `width` columns in each."""

    sums_steps = True

    def shape(self, x: Value, width: int) -> int:
        self.require(width > 0 and x.width % width == 0)
        return width

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, width: int) -> None:
        if width > 1:
            return add_rows(out, matrix(x, 0, x.size // width, width), at.fresh)
        numbers, total = matrix(x, 0, 1, x.size), ZERO if at.fresh else out[0, 0]
        for i in range(x.size):
            total += numbers[0, i]
        out[0, 0] = total

    def reference(self, at: Any, x: Any, width: int) -> Any:
        return x.reshape(-1, width).sum(0, keepdim=True)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, width: int) -> Value:
        if x.width == width:
            return dy
        return OPERATIONS["take"](dy, OPERATIONS["indices"](0, (x.width // width, 0)), width)


add_up, largest, spread, total = Sum("add_up"), Largest("largest"), Spread("spread"), Total("total")
