"""Matrix products. Weights `w` are shared, and `depth` × `width`. A row of `x` may hold several vectors of `depth`."""

from typing import Any

import numpy as np

from sounder._compiler.operations.elementwise import for_each_step, where
from sounder._compiler.operations.movement import transpose
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.values import Cursor, Operation, Value
from sounder._kernels import linear as dense
from sounder._kernels import sparse
from sounder._kernels.jit import inner
from sounder._kernels.views import matrix


class _Product(Operation):
    def vectors(self, x: Value, depth: int, width: int) -> int:
        self.require(min(depth, width) > 0 and x.width % depth == 0)
        return x.width // depth

    def cost(self, y: Value) -> int:
        return y.inputs[0].width * y.settings[1]


class Affine(_Product):
    """`start + x @ w`, where `start` is `NOTHING`, a shared bias, or like the result."""

    def shape(self, x: Value, w: Value, start: Value, depth: int, width: int) -> int:
        result = self.vectors(x, depth, width) * width
        self.require(not w.per_step and w.width == depth * width)
        self.require((start.width, start.per_step) in ((0, False), (width, False), (result, x.per_step)))
        return result

    @staticmethod
    @inner
    def kernel(
        at: Cursor, out: np.ndarray, x: np.ndarray, w: np.ndarray, start: np.ndarray, depth: int, width: int
    ) -> None:
        c, bias = matrix(out, 0, out.size // width, width), matrix(start, 0, start.size // width, width)
        dense.affine(c, matrix(x, 0, len(c), depth), matrix(w, 0, depth, width), bias)

    def reference(self, at: Any, x: Any, w: Any, start: Any, depth: int, width: int) -> Any:
        a, b = x.reshape(-1, depth), w.reshape(depth, width)
        c = start.reshape(-1, width).addmm(a, b) if start.shape[1] else a @ b
        return c.reshape(-1, x.shape[1] // depth * width)

    def derivative(
        self, k: int, dy: Value, y: Value, x: Value, w: Value, start: Value, depth: int, width: int
    ) -> Value:
        if k == 0:
            return linear(dy, transpose(w, depth, width), NOTHING, width, depth)
        return outer(x, dy, depth, width) if k == 1 else dy


class Dots(Affine):
    """Only for tapes: `linear` with its weights transposed, as a sum along each row of them."""

    @staticmethod
    @inner
    def kernel(
        at: Cursor, out: np.ndarray, x: np.ndarray, w: np.ndarray, start: np.ndarray, depth: int, width: int
    ) -> None:
        c, bias = matrix(out, 0, out.size // width, width), matrix(start, 0, start.size // width, width)
        dense.dots(c, matrix(x, 0, len(c), depth), matrix(w, 0, width, depth), bias)


class Outer(_Product):
    """`x.T @ z` over all steps: the gradient of a `linear`'s weights."""

    sums_steps = True

    def shape(self, x: Value, z: Value, depth: int, width: int) -> int:
        self.require(z.width == self.vectors(x, depth, width) * width and x.per_step == z.per_step)
        return depth * width

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, z: np.ndarray, depth: int, width: int) -> None:
        a = matrix(x, 0, x.size // depth, depth)
        dense.outer(matrix(out, 0, depth, width), a, matrix(z, 0, len(a), width), at.fresh)

    def reference(self, at: Any, x: Any, z: Any, depth: int, width: int) -> Any:
        return (x.reshape(-1, depth).T @ z.reshape(-1, width)).reshape(1, -1)

    def derivative(self, k: int, dy: Value, y: Value, x: Value, z: Value, depth: int, width: int) -> Value:
        if k == 0:
            return linear(z, transpose(dy, depth, width), NOTHING, width, depth)
        return linear(x, dy, NOTHING, depth, width)


class SparseAffine(Affine):
    """`linear` on what a ReLU gave, mostly zeros. They are skipped, and get no gradient: the ReLU would stop it."""

    @staticmethod
    @inner
    def kernel(
        at: Cursor, out: np.ndarray, x: np.ndarray, w: np.ndarray, start: np.ndarray, depth: int, width: int
    ) -> None:
        c, bias = matrix(out, 0, out.size // width, width), matrix(start, 0, start.size // width, width)
        sparse.sparse_affine(c, matrix(x, 0, len(c), depth), matrix(w, 0, depth, width), bias)

    def reference(self, at: Any, x: Any, w: Any, start: Any, depth: int, width: int) -> Any:
        return super().reference(at, x * (x != 0), w, start, depth, width)

    def derivative(
        self, k: int, dy: Value, y: Value, x: Value, w: Value, start: Value, depth: int, width: int
    ) -> Value:
        if k == 0:
            return product_where(x, dy, w, depth, width)
        return sparse_outer(x, dy, depth, width) if k == 1 else dy


class SparseOuter(Outer):
    def scratch(self, y: Value, steps: int) -> int:
        return steps * y.inputs[0].width

    @staticmethod
    @inner
    def kernel(at: Cursor, out: np.ndarray, x: np.ndarray, z: np.ndarray, depth: int, width: int) -> None:
        c, flipped = matrix(out, 0, depth, width), matrix(at.scratch, 0, depth, x.size // depth)
        dense.transpose(flipped, matrix(x, 0, flipped.shape[1], depth))
        start = matrix(c, 0, 0 if at.fresh else depth, width)
        sparse.sparse_affine(c, flipped, matrix(z, 0, flipped.shape[1], width), start)


class ProductWhere(_Product):
    """`z @ w.T` where `x` is not zero, and zero elsewhere."""

    def shape(self, x: Value, z: Value, w: Value, depth: int, width: int) -> int:
        self.require(outer.shape(x, z, depth, width) == w.width and not w.per_step)
        return x.width

    @staticmethod
    @inner
    def kernel(
        at: Cursor, out: np.ndarray, x: np.ndarray, z: np.ndarray, w: np.ndarray, depth: int, width: int
    ) -> None:
        c = matrix(out, 0, out.size // depth, depth)
        sparse.product_where(c, matrix(z, 0, len(c), width), matrix(w, 0, depth, width), x)

    def reference(self, at: Any, x: Any, z: Any, w: Any, depth: int, width: int) -> Any:
        return (z.reshape(-1, width) @ w.reshape(depth, width).T).reshape(x.shape) * (x != 0)

    def derivative(
        self, k: int, dy: Value, y: Value, x: Value, z: Value, w: Value, depth: int, width: int
    ) -> Value | None:
        if k == 0:
            return None
        passed = where(x, dy, 0)
        return linear(passed, w, NOTHING, depth, width) if k == 1 else outer(passed, z, depth, width)


class Matmul(Operation):
    """Each `height` × `depth` matrix in a row of `a`, times the `depth` × `width` one in that row of `b`."""

    def __call__(self, a: Value, b: Value, height: int, depth: int, width: int) -> Value:
        inputs = (for_each_step(a), for_each_step(b)) if a.per_step or b.per_step else (a, b)
        return self.node(inputs, (height, depth, width))

    def shape(self, a: Value, b: Value, height: int, depth: int, width: int) -> int:
        self.require(all(n > 0 for n in (height, depth, width)) and a.per_step == b.per_step)
        count = a.width // (height * depth)
        self.require((a.width, b.width) == (count * height * depth, count * depth * width))
        return count * height * width

    def cost(self, y: Value) -> int:
        return y.width * y.settings[1]

    @staticmethod
    @inner
    def kernel(
        at: Cursor, out: np.ndarray, a: np.ndarray, b: np.ndarray, height: int, depth: int, width: int
    ) -> None:
        for n in range(out.size // (height * width)):
            left = matrix(a, n * height * depth, height, depth)
            right = matrix(b, n * depth * width, depth, width)
            result, nothing = matrix(out, n * height * width, height, width), matrix(b, 0, 0, 0)
            if width == 1:  # A tile would use one of its lanes.
                dense.dots(result, left, matrix(right, 0, 1, depth), nothing)
            else:
                dense.affine(result, left, right, nothing)

    def reference(self, at: Any, a: Any, b: Any, height: int, depth: int, width: int) -> Any:
        return (a.unflatten(1, (-1, height, depth)) @ b.unflatten(1, (-1, depth, width))).flatten(1)

    def derivative(
        self, k: int, dy: Value, y: Value, a: Value, b: Value, height: int, depth: int, width: int
    ) -> Value:
        if k == 0:
            return matmul(dy, transpose(b, depth, width), height, width, depth)
        return matmul(transpose(a, height, depth), dy, depth, height, width)


linear, outer, matmul = Affine("linear"), Outer("outer"), Matmul("matmul")
sparse_linear, sparse_outer = SparseAffine("sparse_linear"), SparseOuter("sparse_outer")
product_where, dots = ProductWhere("product_where"), Dots("dots")
