"""Operations on each element. Those that PyTorch could decompose are here where that would overflow in the gradient."""

import math
from collections.abc import Callable
from typing import Any

from sounder._compiler.formulas import truncate
from sounder._compiler.operations import elementwise as ops
from sounder._compiler.operations.elementwise import absolute, equal, exp, floor, log, sqrt, tanh, where
from sounder._compiler.operations.sources import constant
from sounder._compiler.tracing.codes import Codebook, Codes
from sounder._compiler.tracing.rules.table import RULES, rule
from sounder._compiler.values import Value

_LARGEST_PRODUCT = 8
"""The highest whole power that is multiplied out."""
_SHIFT = 6


def truth(x: Value) -> Value:
    return 1 - equal(x, 0)


def _round(x: Value) -> Value:
    """Halves go to the even side."""
    down = floor(x)
    return ops.detach(down + where(equal(x - down, 0.5), down - 2 * floor(0.5 * down), x - down > 0.5))


def with_slope(y: Value, *parts: tuple[Value, Value]) -> Value:
    """Return `y`, with the given derivative with respect to each input. Its own may not be finite."""
    result = ops.detach(y)
    for x, slope in parts:
        change = (x - ops.detach(x)) * ops.detach(slope)
        result += where(equal(change, 0), change, 0)  # It is NaN beside an infinity.
    return result


def _wraps(rest: Value, divisor: Value) -> Value:
    """Whether what `fmod` left has the other sign than the divisor."""
    return where(divisor < 0, rest > 0, rest < 0)


def _remainder(a: Value, b: Value) -> Value:
    y = where(_wraps(rest := ops.fmod(a, b), b), rest + b, rest)
    return y if b.operation is constant else with_slope(y, (a, constant(1)), (b, -_floor_divide(a, b)))


def _floor_divide(a: Value, b: Value) -> Value:
    """The remainder is exact, as in Python. So `1 // 0.1` is 9, although `1 / 0.1` rounds to 10."""
    quotient = (a - (rest := ops.fmod(a, b))) / b - _wraps(rest, b)
    return ops.detach(where(b, floor(quotient) + (quotient - floor(quotient) > 0.5), a / b))


def _logarithm(base: int) -> Callable[[Value], Value]:
    """It is exact at whole powers, which are often rounded down to an index."""

    def formula(x: Value) -> Value:
        y = log(x) * (1 / math.log(base))
        whole = floor(y + 0.5)
        return y + ops.detach(where(equal(ops.power(base, whole) / x, 1), whole - y, 0))

    return formula


def _softplus(x: Value) -> Value:
    return ops.maximum(x, 0) + ops.log1p(exp(-absolute(x)))


def _relu6(x: Value) -> Value:
    return where(x > 6, 6, where(equal(x, 6), 6, ops.relu(x)))


def _angle(y: Value, x: Value) -> Value:
    """From the smaller over the larger, so that neither it nor its gradient overflows."""
    steep, turn = absolute(y) > absolute(x), where(y < 0, -math.pi, math.pi)
    small = ops.atan(where(steep, x, where(x, y, 0)) / where(steep, y, where(x, x, 1)))
    return where(steep, 0.5 * turn - small, where(x < 0, small + turn, small))


def _expm1(x: Value) -> Value:
    small = where(absolute(x) < 0.01, x, 0)
    return where(equal(small, x), small + small * small * (0.5 + small / 6), exp(x) - 1)


def _sinc(x: Value) -> Value:
    angle = math.pi * where(x, x, 1)
    return where(x, ops.sin(angle) / angle, 1)


def _xlogy(x: Value, y: Value) -> Value:
    slope = where(equal(x, 0) > (y > 0), 0, log(y))
    return with_slope(where(equal(x, 0) * equal(y, y), 0, x * log(y)), (x, slope), (y, x / y))


def _asinh(x: Value) -> Value:
    size = absolute(x)
    y = where(size > 1e9, log(size) + math.log(2), ops.log1p(size + x * x / (1 + sqrt(x * x + 1))))
    return with_slope(where(x < 0, -y, y), (x, 1 / sqrt(x * x + 1)))


def _digamma(x: Value) -> Value:
    """Use the asymptotic series a little further on, the recurrence from there, and the reflection below zero."""
    y, angle = where(x < 0, 1 - x, x), math.pi * where(x < 0, x - floor(x), 0.5)
    r = 1 / (z := y + _SHIFT)
    series = log(z) - r * (1 / 2 + r * (1 / 12 - r * r * (1 / 120 - r * r / 252)))
    reflection = where(x < 0, where(angle, math.pi * ops.cos(angle) / ops.sin(angle), math.nan), 0)
    return series - sum((1 / (y + k) for k in range(1, _SHIFT)), 1 / y) - reflection


def _log_gamma(x: Value) -> Value:
    """Use Stirling's series in the same way."""
    y, fraction = where(x < 0, 1 - x, x), x - floor(x)
    r = 1 / (z := y + _SHIFT)
    series = r * (1 / 12 - r * r * (1 / 360 - r * r / 1260)) + 0.5 * math.log(2 * math.pi)
    shares = math.prod(((y + k) * r for k in range(1, _SHIFT)), start=y * r)
    plain = (y - 0.5) * log(z) - z + series - log(shares)
    reflected = log(math.pi / ops.sin(math.pi * ops.minimum(fraction, 1 - fraction))) - plain
    result = where(equal(absolute(x), math.inf), math.inf, where(x < 0, reflected, plain))
    return with_slope(result, (x, _digamma(x)))


def _pointwise(formula: Callable[..., Value]) -> Callable[..., Codes]:
    return lambda book, *operands: book.each(formula, *operands)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "abs": absolute,
    "acos": lambda x: _angle(sqrt((1 - x) * (1 + x)), x),
    "asin": lambda x: _angle(x, sqrt((1 - x) * (1 + x))),
    "asinh": _asinh,
    "atan": ops.atan,
    "atan2": _angle,
    "atanh": lambda x: 0.5 * (ops.log1p(x) - ops.log1p(-x)),
    "ceil": lambda x: -floor(-x),
    "cos": ops.cos,
    "cosh": lambda x: 0.5 * (exp(x) + exp(-x)),
    "digamma": _digamma,
    "eq": equal,
    "erf": ops.erf,
    "erfc": lambda x: 1 - ops.erf(x),
    "exp": exp,
    "exp2": lambda x: ops.power(2, x),
    "expm1": _expm1,
    "floor": floor,
    "floor_divide": _floor_divide,
    "fmod": ops.fmod,
    "ge": lambda a, b: (a > b) + equal(a, b),
    "gt": lambda a, b: a > b,
    "hardsigmoid": lambda x: _relu6(x + 3) / 6,
    "hardswish": lambda x: x * _relu6(x + 3) / 6,
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isnan": lambda x: 1 - equal(x, x),
    "le": lambda a, b: (a < b) + equal(a, b),
    "lgamma": _log_gamma,
    "log": log,
    "log10": _logarithm(10),
    "log1p": ops.log1p,
    "log2": _logarithm(2),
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
    "remainder": _remainder,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sgn": lambda x: (x > 0) - (x < 0),
    "sigmoid": ops.sigmoid,
    "sign": lambda x: (x > 0) - (x < 0),
    "silu": ops.silu,
    "sin": ops.sin,
    "sinc": _sinc,
    "sinh": lambda x: 0.5 * (exp(x) - exp(-x)),
    "sqrt": sqrt,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "tanh": tanh,
    "trunc": truncate,
    "where": where,
    "xlogy": _xlogy,
}
RULES.update({name: _pointwise(formula) for name, formula in _FORMULAS.items()})


@rule("add")
def add(book: Codebook, a: Any, b: Any, alpha: float = 1) -> Codes:
    return book.each(ops.add, a, b if alpha == 1 else multiply(book, b, alpha))


@rule("sub")
def subtract(book: Codebook, a: Any, b: Any, alpha: float = 1) -> Codes:
    return book.each(ops.subtract, a, b if alpha == 1 else multiply(book, b, alpha))


@rule("rsub")
def _subtract_from(book: Codebook, a: Any, b: Any, alpha: float = 1) -> Codes:
    return subtract(book, b, a, alpha)


@rule("neg")
def _negate(book: Codebook, x: Codes) -> Codes:
    return book.each(ops.negate, x)


@rule("mul")
def multiply(book: Codebook, a: Any, b: Any) -> Codes:
    return book.each(ops.multiply, a, b)


@rule("div")
def _divide(book: Codebook, a: Any, b: Any, rounding_mode: str | None = None) -> Codes:
    if rounding_mode == "floor":
        return book.each(_floor_divide, a, b)
    quotient = book.each(ops.divide, a, b)
    return book.each(truncate, quotient) if rounding_mode else quotient


@rule("round")
def _round_to(book: Codebook, x: Codes, decimals: int = 0) -> Codes:
    return book.each(lambda x: _round(x * 10.0**decimals) / 10.0**decimals if decimals else _round(x), x)


@rule("pow")
def power(book: Codebook, x: Any, n: Any) -> Codes:
    def multiplied_out(x: Value) -> Value:
        if abs(n) == 0.5:
            return sqrt(x) if n > 0 else 1 / sqrt(x)
        factor = x if n > 0 else 1 / x
        return math.prod([factor] * (int(abs(n)) - 1), start=factor)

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
