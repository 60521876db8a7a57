"""Operations on each element. Those that PyTorch could decompose are here where that would overflow in the gradient."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._networks.lowering.codes import MEAN, Codebook, Codes, samples_of
from sounder._networks.lowering.rules.table import RULES, rule
from sounder._networks.operations import elementwise as ops
from sounder._networks.operations.elementwise import absolute, equal, exp, floor, log, sqrt, tanh, where
from sounder._networks.values import Value

_LARGEST_PRODUCT = 8
"""The highest whole power that is multiplied out."""


def truth(x: Value) -> Value:
    return 1 - equal(x, 0)


def truncate(x: Value) -> Value:
    return where(x < 0, -floor(-x), floor(x))


def _round(x: Value) -> Value:
    """Halves go to the even side."""
    up = floor(x + 0.5)
    return where(equal(up - x, 0.5), 2 * floor(0.5 * up), up)


def _softplus(x: Value) -> Value:
    return ops.maximum(x, 0) + ops.log1p(exp(-absolute(x)))


def _relu6(x: Value) -> Value:
    return where(x < 6, ops.relu(x), 6)


def _angle(y: Value, x: Value) -> Value:
    """From the smaller over the larger, so that neither it nor its gradient overflows."""
    steep, turn = absolute(y) > absolute(x), where(y < 0, -math.pi, math.pi)
    small = ops.atan(where(steep, x, y) / where(steep, y, where(x, x, 1)))
    return where(steep, 0.5 * turn - small, where(x < 0, small + turn, small))


def _pointwise(formula: Callable[..., Value]) -> Callable[..., Codes]:
    return lambda book, *operands: book.each(formula, *operands)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "abs": absolute,
    "acos": lambda x: _angle(sqrt((1 - x) * (1 + x)), x),
    "asin": lambda x: _angle(x, sqrt((1 - x) * (1 + x))),
    "asinh": lambda x: where(x < 0, -1, 1) * log(where(x < 0, -x, x) + sqrt(x * x + 1)),
    "atan": ops.atan,
    "atan2": _angle,
    "atanh": lambda x: 0.5 * (ops.log1p(x) - ops.log1p(-x)),
    "ceil": lambda x: -floor(-x),
    "cos": ops.cos,
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "eq": equal,
    "erf": ops.erf,
    "erfc": lambda x: 1 - ops.erf(x),
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": lambda x: where(absolute(x) < 1e-3, x + 0.5 * x * x, exp(x) - 1),
    "floor": floor,
    "floor_divide": lambda a, b: floor(a / b),
    "fmod": lambda a, b: a - truncate(a / b) * b,
    "ge": lambda a, b: (a > b) + equal(a, b),
    "gt": lambda a, b: a > b,
    "hardsigmoid": lambda x: _relu6(x + 3) * (1 / 6),
    "hardswish": lambda x: x * _relu6(x + 3) * (1 / 6),
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isnan": lambda x: 1 - equal(x, x),
    "le": lambda a, b: (a < b) + equal(a, b),
    "log": log,
    "log10": lambda x: log(x) * (1 / math.log(10)),
    "log1p": ops.log1p,
    "log2": lambda x: log(x) * (1 / math.log(2)),
    "logical_and": lambda a, b: where(a, truth(b), 0),
    "logical_not": lambda x: equal(x, 0),
    "logical_or": lambda a, b: where(a, 1, truth(b)),
    "logical_xor": lambda a, b: 1 - equal(truth(a), truth(b)),
    "lt": lambda a, b: a < b,
    "masked_fill": lambda x, mask, filling: where(mask, filling, x),
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "mish": lambda x: x * tanh(_softplus(x)),
    "ne": lambda a, b: 1 - equal(a, b),
    "reciprocal": lambda x: 1 / x,
    "relu": ops.relu,
    "remainder": lambda a, b: a - floor(a / b) * b,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sgn": lambda x: (x > 0) - (x < 0),
    "sigmoid": ops.sigmoid,
    "sign": lambda x: (x > 0) - (x < 0),
    "silu": ops.silu,
    "sin": ops.sin,
    "sinh": lambda x: 0.5 * (exp(x) - exp(-x)),
    "sqrt": sqrt,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "tanh": tanh,
    "trunc": truncate,
    "where": where,
}
RULES.update({name: _pointwise(formula) for name, formula in _FORMULAS.items()})


def _is_mean(x: Any) -> bool:
    return isinstance(x, np.ndarray) and bool((samples_of(x) == MEAN).any())


@rule("add")
def add(book: Codebook, a: Any, b: Any, alpha: float = 1) -> Codes:
    return book.each(ops.add, a, b if alpha == 1 else multiply(book, b, alpha), linear=True)


@rule("sub")
def subtract(book: Codebook, a: Any, b: Any, alpha: float = 1) -> Codes:
    return book.each(ops.subtract, a, b if alpha == 1 else multiply(book, b, alpha), linear=True)


@rule("rsub")
def _subtract_from(book: Codebook, a: Any, b: Any, alpha: float = 1) -> Codes:
    return subtract(book, b, a, alpha)


@rule("neg")
def _negate(book: Codebook, x: Codes) -> Codes:
    return book.each(ops.negate, x, linear=True)


@rule("mul")
def multiply(book: Codebook, a: Any, b: Any) -> Codes:
    return book.each(ops.multiply, a, b, linear=not (_is_mean(a) and _is_mean(b)))


@rule("div")
def _divide(book: Codebook, a: Any, b: Any, rounding_mode: str | None = None) -> Codes:
    quotient = book.each(ops.divide, a, b, linear=not _is_mean(b))
    return RULES[rounding_mode](book, quotient) if rounding_mode else quotient


@rule("round")
def _round_to(book: Codebook, x: Codes, decimals: int = 0) -> Codes:
    return book.each(lambda x: _round(x * 10.0**decimals) / 10.0**decimals if decimals else _round(x), x)


@rule("pow")
def power(book: Codebook, x: Any, n: Any) -> Codes:
    def multiplied_out(x: Value) -> Value:
        whole, half = divmod(abs(n), 1)
        result = math.prod([x] * int(whole - 1 + bool(half)), start=sqrt(x) if half else x)
        return result if n > 0 else 1 / result

    if isinstance(n, int | float) and (abs(n) == 0.5 or (n % 1 == 0 and 0 < abs(n) <= _LARGEST_PRODUCT)):
        return book.each(multiplied_out, x)
    return book.each(ops.power, x, n)


@rule("clamp", "clamp_min")
def _clamp(book: Codebook, x: Codes, low: Any = None, high: Any = None) -> Codes:
    return book.each(ops.clamp, x, -math.inf if low is None else low, math.inf if high is None else high)


@rule("clamp_max")
def _clamp_above(book: Codebook, x: Codes, high: Any) -> Codes:
    return _clamp(book, x, None, high)


@rule("hardtanh")
def _hard_tanh(book: Codebook, x: Codes, low: float = -1, high: float = 1) -> Codes:
    """Unlike `clamp`, it has no gradient at its bounds."""
    return book.each(lambda x: where((x > low) * (x < high), x, ops.detach(ops.clamp(x, low, high))), x)


@rule("leaky_relu", "_prelu_kernel")
def _leaky_relu(book: Codebook, x: Codes, slope: Any = 0.01) -> Codes:
    return book.each(lambda x, slope: where(x > 0, x, x * slope), x, slope)


@rule("elu")
def _elu(book: Codebook, x: Codes, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Codes:
    if alpha == scale == input_scale == 1:
        return book.each(ops.elu, x)
    return book.each(lambda x: scale * where(x > 0, x, alpha * ops.elu(x * input_scale)), x)


@rule("celu")
def _celu(book: Codebook, x: Codes, alpha: float = 1) -> Codes:
    return _elu(book, x, alpha, 1, 1 / alpha)


@rule("gelu")
def _gelu(book: Codebook, x: Codes, approximate: str = "none") -> Codes:
    if approximate == "none":
        return book.each(ops.gelu, x)
    return book.each(lambda x: 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))), x)


@rule("softplus")
def _softplus_with(book: Codebook, x: Codes, beta: float = 1, threshold: float = 20) -> Codes:
    return book.each(lambda x: where(x * beta > threshold, x, _softplus(x * beta) * (1 / beta)), x)


@rule("log_sigmoid_forward")
def _log_sigmoid(book: Codebook, x: Codes) -> tuple[Codes]:
    return (book.each(lambda x: -_softplus(-x), x),)
