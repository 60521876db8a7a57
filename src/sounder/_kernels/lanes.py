"""Formulas on a register of floats, emitted as LLVM vector code. The C library's functions do not vectorise."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from sounder._kernels import simd
from sounder._kernels.numba_internals import call_named, for_range, stack_slot
from sounder._kernels.simd import LANES

_FLOATS, _INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_INT64 = ir.IntType(64)
# tanh(x) as x·p(x²)/q(x²): a minimax fit on [0, 8], within 1e-6 everywhere after rounding.
_TANH_ABOVE = (1, 0.134437402, 0.00357069483, 2.18796479e-05, 1.52091015e-08)
_TANH_BELOW = (1, 0.46777068, 0.0261610144, 0.000340980933, 8.51384683e-07)
_TANH_END = 8.203125  # Here it rounds to 1, with or without fused products, so a saturated gradient is zero.
# erf(x) in the same form: a fit on [0, 3.92], within 4e-7 after rounding. From there to its end it is above 1.
_ERF_ABOVE = (1.12837902, 0.192765183, 0.0530606319, 0.00386837668, 0.000287480702, 2.03472875e-06)
_ERF_BELOW = (1, 0.504165361, 0.115085086, 0.0151723937, 0.00118812751, 3.80706458e-05)
_ERF_END = 4.5
# Abramowitz and Stegun's 4.4.49: atan(x) / x in powers of x², within 2e-8 on [0, 1].
_ATAN = (1, -0.3333314528, 0.1999355085, -0.1420889944, 0.1065626393)
_ATAN += (-0.07528964, 0.0429096138, -0.0161657367, 0.0028662257)  # type: ignore[assignment]
_LOG_2_HIGH = 0.693359375  # Short enough for its multiples to be exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
_ROOT_HALF_BITS, _MANTISSA_BITS, _EXPONENT_BIAS = 0x3F3504F3, 23, 127


def _arithmetic(name: str, reflected: bool = False) -> Callable[["Lanes", Any], "Lanes"]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        operands = [self.code, self._like(other).code]
        emit = getattr(self.builder, name)
        return Lanes(self.builder, emit(*operands[:: -1 if reflected else 1], flags=["contract"]))

    return method


def _comparison(symbol: str) -> Callable[["Lanes", Any], Any]:
    def method(self: "Lanes", other: Any) -> "Lanes":
        emit = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        return Lanes(self.builder, emit(symbol, self.code, self._like(other).code))

    return method


def _library(name: str) -> Callable[..., "Lanes"]:
    def method(self: "Lanes", *others: "Lanes") -> "Lanes":
        operands = (each.code for each in (self, *others))
        return Lanes(self.builder, call_named(self.builder, f"llvm.{name}.v{LANES}f32", _FLOATS, *operands))

    return method


class Lanes:
    """A register, with the methods of a PyTorch tensor, so that one formula serves both. NaNs propagate."""

    def __init__(self, builder: Any, code: Any) -> None:
        self.builder, self.code = builder, code

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__, __rsub__ = _arithmetic("fsub"), _arithmetic("fsub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv"), _arithmetic("fdiv", reflected=True)
    __lt__, __le__, __gt__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", "==", "!="))
    abs, sqrt, floor, sin, cos, pow = map(_library, ("fabs", "sqrt", "floor", "sin", "cos", "pow"))

    def __neg__(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fneg(self.code))

    def rounded(self) -> "Lanes":
        """Keep it from being merged with what follows, as a product may be with a sum."""
        if isinstance(self.code, ir.Instruction):
            self.code.flags.clear()
        return self

    def float(self) -> "Lanes":
        """A comparison's result as 0 or 1."""
        return self._like(1).where(self, 0)

    def where(self, condition: "Lanes", other: Any) -> "Lanes":
        return Lanes(self.builder, self.builder.select(condition.code, self.code, self._like(other).code))

    def clamp(self, low: Any, high: Any) -> "Lanes":
        raised = self._like(low).where(self < low, self)
        result = self._like(high).where(raised > high, raised)
        for bound in (low, high):
            if isinstance(bound, Lanes):
                result = result.where(bound == bound, bound)
        return result

    def fmod(self, other: "Lanes") -> "Lanes":
        return Lanes(self.builder, self.builder.frem(self.code, other.code))

    def maximum(self, other: "Lanes") -> "Lanes":
        return self.where(self != self, self.where(self > other, other))

    def minimum(self, other: "Lanes") -> "Lanes":
        return self.where(self != self, self.where(self < other, other))

    def relu(self) -> "Lanes":
        return self._like(0).where(self < 0, self)

    def exp(self) -> "Lanes":
        """Compute it as `2ⁿ exp(r)` with a small `r`. What would be denormal, and so slow, is zero."""
        x, builder = self.clamp(-87, 89), self.builder
        rounded = x * math.log2(math.e) + _ROUNDER
        n = rounded - _ROUNDER
        r = x - n * _LOG_2_HIGH - n * (math.log(2) - _LOG_2_HIGH)
        power = builder.shl(
            builder.add(rounded._bits(), _INTEGERS(_EXPONENT_BIAS)), _INTEGERS(_MANTISSA_BITS)
        )
        result = r._polynomial([1 / math.factorial(k) for k in range(8)]) * self._of_bits(power)
        return self._like(0).where(self < -87, result)

    def log(self) -> "Lanes":
        """Compute it as `n log 2 + 2 atanh(s)`, from a mantissa `(1 + s) / (1 - s)` near 1."""
        builder, shift = self.builder, _INTEGERS(_MANTISSA_BITS)
        n = builder.ashr(builder.sub(self._bits(), _INTEGERS(_ROOT_HALF_BITS)), shift)
        mantissa = self._of_bits(builder.sub(self._bits(), builder.shl(n, shift)))
        s = (mantissa - 1) / (mantissa + 1)
        result = s * (s * s)._polynomial([2 / k for k in range(1, 11, 2)])
        result += Lanes(builder, builder.sitofp(n, _FLOATS)) * math.log(2)
        outside = self._like(-math.inf).where(self == 0, math.nan)
        return result.where(self < math.inf, self).where(self > 0, outside)

    def log1p(self) -> "Lanes":
        """The logarithm of the rounded sum, corrected by what the rounding lost."""
        total = self + 1
        return self.where(total == 1, total.log() * (self / (total - 1)).where(self < 1, 1))

    def tanh(self) -> "Lanes":
        x = self.clamp(-_TANH_END, _TANH_END)
        return x * (x * x)._polynomial(_TANH_ABOVE) / (x * x)._polynomial(_TANH_BELOW)

    def sigmoid(self) -> "Lanes":
        return 1 / (1 + (-self).exp())

    def erf(self) -> "Lanes":
        x = self.clamp(-_ERF_END, _ERF_END)
        return (x * (x * x)._polynomial(_ERF_ABOVE) / (x * x)._polynomial(_ERF_BELOW)).clamp(-1, 1)

    def atan(self) -> "Lanes":
        x = (1 / self).where(self.abs() > 1, self)
        small = x * (x * x)._polynomial(_ATAN)
        return (self._like(math.pi / 2).where(self > 0, -math.pi / 2) - small).where(self.abs() > 1, small)

    def _like(self, other: Any) -> "Lanes":
        return other if isinstance(other, Lanes) else Lanes(self.builder, _FLOATS([other * 1.0] * LANES))

    def _bits(self) -> Any:
        return self.builder.bitcast(self.code, _INTEGERS)

    def _of_bits(self, bits: Any) -> "Lanes":
        return Lanes(self.builder, self.builder.bitcast(bits, _FLOATS))

    def _polynomial(self, coefficients: Sequence[Any]) -> "Lanes":
        """The lowest power comes first."""
        total = self._like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total * self + coefficient
        return total


class Strided(NamedTuple):
    """A matrix in emitted code. With a `stride` of 0 all rows are one, and with a `width` of 1 too, all elements."""

    data: Any
    stride: Any
    width: Any


def emit_elementwise(
    builder: Any, formula: Callable[..., Lanes], rows: Any, out: Strided, operands: Sequence[Strided]
) -> None:
    """Emit `out = formula(*operands)`. Matrices without gaps are taken as one long row."""
    starts, steps = [], []
    gapless = builder.icmp_signed("==", out.stride, out.width)
    for data, stride, width in operands:
        scalar = builder.icmp_signed("==", builder.add(stride, width), _INT64(1))
        repeated = stack_slot(builder, simd.splat(builder, builder.load(data), LANES))
        starts.append(builder.select(scalar, builder.bitcast(repeated, data.type), data))
        steps.append(builder.select(scalar, _INT64(0), _INT64(1)))
        gapless = builder.and_(gapless, builder.or_(scalar, builder.icmp_signed("==", stride, out.width)))
    width = builder.select(gapless, builder.mul(rows, out.width), out.width)
    registers = builder.udiv(width, _INT64(LANES))
    whole = builder.mul(registers, _INT64(LANES))

    def compute(row: Any, column: Any, mask: Any) -> None:
        values = []
        for start, step, operand in zip(starts, steps, operands, strict=True):
            offset = builder.add(builder.mul(row, operand.stride), builder.mul(column, step))
            values.append(Lanes(builder, simd.load(builder, builder.gep(start, [offset]), LANES, mask)))
        target = builder.gep(out.data, [builder.add(builder.mul(row, out.stride), column)])
        simd.store(builder, formula(*values).code, target, mask)

    with for_range(builder, builder.select(gapless, _INT64(1), rows)) as row:
        with for_range(builder, registers) as register:
            compute(row.index, builder.mul(register.index, _INT64(LANES)), None)
        with builder.if_then(builder.icmp_signed("<", whole, width)):
            compute(row.index, whole, simd.first_lanes(builder, builder.sub(width, whole), LANES))
