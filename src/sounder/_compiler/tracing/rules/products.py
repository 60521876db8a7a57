"""Matrix products."""

import functools
from typing import Any

import numpy as np

from sounder._compiler.formulas import is_sparse
from sounder._compiler.operations.products import linear, matmul, sparse_linear
from sounder._compiler.operations.sources import NOTHING
from sounder._compiler.tracing.codes import Codebook, Codes, samples_of
from sounder._compiler.tracing.rules.pointwise import add, multiply
from sounder._compiler.tracing.rules.table import rule
from sounder._compiler.values import Value


def shared_value(book: Codebook, codes: Codes) -> Value | None:
    """If these are the same for every step."""
    return None if samples_of(codes).any() or (value := book.value(codes)).per_step else value


def _is_one_matrix(stack: Codes) -> bool:
    return not samples_of(stack).any() and bool((stack == stack[0]).all())


@rule("mm")
def matrix_product(book: Codebook, a: Codes, b: Codes, bias: Codes | None = None) -> Codes:
    """`bias` is a row that all steps share."""
    (height, depth), width = a.shape, b.shape[1]
    if weights := shared_value(book, b):
        first, *others = book.spans(a)
        if others:
            parts = (matrix_product(book, a[:, span], b[span]) for span in others)
            return functools.reduce(
                functools.partial(add, book), parts, matrix_product(book, a[:, first], b[first], bias)
            )
        start = NOTHING if bias is None else book.value(bias)
        return book.apply(
            lambda x: (sparse_linear if is_sparse(x) else linear)(x, weights, start, depth, width), a
        )
    if shared_value(book, a):
        result = matrix_product(book, b.T, a.T).T
    else:
        result = _each_product(book, a[None], b[None]).reshape(height, width)
    return result if bias is None else add(book, result, bias)


def _each_product(book: Codebook, a: Codes, b: Codes) -> Codes:
    (count, height, depth), width = a.shape, b.shape[2]
    products = book.apply(
        lambda a, b: matmul(a, b, height, depth, width), a.reshape(count, -1), b.reshape(count, -1)
    )
    return products.reshape(count, height, width)


@rule("bmm")
def _batched_product(book: Codebook, a: Codes, b: Codes) -> Codes:
    if _is_one_matrix(b):
        return matrix_product(book, a.reshape(-1, a.shape[2]), b[0]).reshape(*a.shape[:2], -1)
    if _is_one_matrix(a):
        return _batched_product(book, b.swapaxes(1, 2), a.swapaxes(1, 2)).swapaxes(1, 2)
    # With weights of its own for each matrix, as in an ensemble, the batch is among the other's rows or columns.
    if not (samples_of(a).any() and samples_of(b).any()) and any(np.ptp(samples_of(x[0])) for x in (a, b)):
        return np.stack([matrix_product(book, *pair) for pair in zip(a, b, strict=True)])
    return _each_product(book, a, b)


def _sum_with(book: Codebook, start: Codes, product: Codes, beta: float, alpha: float) -> Codes:
    if beta == 0:
        return multiply(book, product, alpha)
    return add(book, start if beta == 1 else multiply(book, start, beta), product, alpha)


@rule("addmm")
def _affine(book: Codebook, start: Codes, a: Codes, b: Codes, beta: float = 1, alpha: float = 1) -> Codes:
    if beta == alpha == 1 and start.shape == b.shape[1:] and shared_value(book, start):
        return matrix_product(book, a, b, start)
    return _sum_with(book, start, matrix_product(book, a, b), beta, alpha)


@rule("baddbmm")
def _batched_affine(
    book: Codebook, start: Codes, a: Codes, b: Codes, beta: float = 1, alpha: float = 1
) -> Codes:
    return _sum_with(book, start, _batched_product(book, a, b), beta, alpha)


@rule("mv")
def _matrix_vector(book: Codebook, a: Codes, b: Codes) -> Codes:
    return matrix_product(book, a, b[:, None])[:, 0]


@rule("_trilinear")
def _bilinear(book: Codebook, a: Codes, weight: Codes, b: Codes, *axes: Any) -> Codes:
    """This rule takes its arguments as `nn.Bilinear` gives them."""
    half = matrix_product(book, a, weight.swapaxes(0, 1).reshape(a.shape[1], -1))
    return _each_product(book, half.reshape(len(a), len(weight), -1), b[..., None])[..., 0]
