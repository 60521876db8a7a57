"""Operations on each element by itself. A truth is 1 or 0."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from sounder._compiler.operations.reductions import spread
from sounder._compiler.operations.sources import constant
from sounder._compiler.values import Operation, Value

_Partial = Callable[..., Value] | None


class Elementwise(Operation):
    """`formula` is both kernel and reference, as `Lanes` has a tensor's methods.

    Each of the `partials` takes `dy`, `y` and the inputs, and gives one input's gradient; None is zero. An input
    may be a number, or have one column, to stand for all.
    """

    def __init__(self, name: str, formula: Callable[..., Any], *partials: _Partial) -> None:
        super().__init__(name)
        self.formula, self._partials = formula, partials
        self.arity = len(inspect.signature(formula).parameters)
        self.passes_gradient = any(partials)

    def __call__(self, *operands: Value | float) -> Value:
        values = [each if isinstance(each, Value) else constant(each) for each in operands]
        width = max(value.width for value in values)
        return self.node(tuple(spread(v, width) if v.per_step and v.width == 1 else v for v in values), ())

    def shape(self, *inputs: Value) -> int:
        width = max(x.width for x in inputs)
        self.require(len(inputs) == self.arity)
        self.require(all(x.width == width or (x.width == 1 and not x.per_step) for x in inputs))
        return width

    def reference(self, at: Any, *inputs: Any) -> Any:
        return self.formula(*inputs)

    def derivative(self, k: int, dy: Value, y: Value, *inputs: Value) -> Value | None:
        if k >= len(self._partials):
            raise NotImplementedError(f"{self.name} has no derivative for its input {k}.")
        return None if (partial := self._partials[k]) is None else partial(dy, y, *inputs)


class ForEachStep(Elementwise):
    """A shared value, repeated."""

    def __call__(self, x: Value) -> Value:  # type: ignore[override]
        return x if x.per_step else self.node((x,), ())

    def is_per_step(self, *inputs: Value) -> bool:
        return True

    def reference(self, at: Any, *inputs: Any) -> Any:
        return inputs[0].expand(at.steps, -1)


class Detach(Elementwise):
    def reference(self, at: Any, *inputs: Any) -> Any:
        return inputs[0].detach()


def _same(dy: Value, *rest: Value) -> Value:
    return dy


def _activation(
    name: str, formula: Callable[[Any], Any], chain: Callable[[Any, Any], Any], of: str
) -> Elementwise:
    """Its backward pass is one operation too: `chain(dy, x)` or `chain(dy, y)`, as `of` says."""
    backward: Elementwise = Elementwise(f"{name}_backward", chain, lambda g, _, dy, at: backward(g, at))
    return Elementwise(name, formula, lambda dy, y, x: backward(dy, x if of == "x" else y))


def _gelu_backward(dy: Any, y: Any, x: Any) -> Any:
    """The normal distribution's mass below `x` is `y / x`, which is quicker than computing it again."""
    below = (y / x.where(x.abs() > 1e-20, 1)).where(x.abs() > 1e-20, 0.5)
    return dy * (below + x * (-0.5 * x * x).exp() * (2 * math.pi) ** -0.5)


def _larger(dy: Value, a: Value, b: Value) -> Value:
    """Equals get half each."""
    return where(less(a, b), 0, where(equal(a, b), 0.5 * dy, dy))


copy = Elementwise("copy", lambda x: x, _same)
for_each_step = ForEachStep("for_each_step", lambda x: x, _same)
detach = Detach("detach", lambda x: x, None)

negate = Elementwise("negate", lambda x: -x, lambda dy, y, x: -dy)
add = Elementwise("add", lambda a, b: a + b, _same, _same)
subtract = Elementwise("subtract", lambda a, b: a - b, _same, lambda dy, y, a, b: -dy)
multiply = Elementwise("multiply", lambda a, b: a * b, lambda dy, y, a, b: dy * b, lambda dy, y, a, b: dy * a)
divide = Elementwise(
    "divide", lambda a, b: a / b, lambda dy, y, a, b: dy / b, lambda dy, y, a, b: -dy * y / b
)

less = Elementwise("less", lambda a, b: (a < b).float(), None, None)
equal = Elementwise("equal", lambda a, b: (a == b).float(), None, None)
where: Elementwise = Elementwise(
    "where",
    lambda condition, a, b: a.where(condition != 0, b),
    None,
    lambda dy, y, condition, a, b: where(condition, dy, 0),
    lambda dy, y, condition, a, b: where(condition, 0, dy),
)
maximum = Elementwise(
    "maximum",
    lambda a, b: a.maximum(b),
    lambda dy, y, a, b: _larger(dy, a, b),
    lambda dy, y, a, b: _larger(dy, b, a),
)
minimum = Elementwise(
    "minimum",
    lambda a, b: a.minimum(b),
    lambda dy, y, a, b: _larger(dy, b, a),
    lambda dy, y, a, b: _larger(dy, a, b),
)
within = Elementwise(
    "within", lambda x, low, high: (low <= x).float() * (x <= high).float(), None, None, None
)
clamp = Elementwise(
    "clamp",
    lambda x, low, high: x.clamp(low, high),
    lambda dy, y, x, low, high: where(within(x, low, high), dy, 0),
    lambda dy, y, x, low, high: where(less(x, low) * less(low, high), dy, 0),
    lambda dy, y, x, low, high: where(less(high, x) + less(high, low), dy, 0),
)

absolute = Elementwise("absolute", lambda x: x.abs(), lambda dy, y, x: dy * ((x > 0) - (x < 0)))
sqrt = Elementwise("sqrt", lambda x: x.sqrt(), lambda dy, y, x: 0.5 * dy / y)
exp = Elementwise("exp", lambda x: x.exp(), lambda dy, y, x: dy * y)
log = Elementwise("log", lambda x: x.log(), lambda dy, y, x: dy / x)
log1p = Elementwise("log1p", lambda x: x.log1p(), lambda dy, y, x: dy / (1 + x))
erf = Elementwise("erf", lambda x: x.erf(), lambda dy, y, x: dy * exp(-x * x) * (2 / math.sqrt(math.pi)))
atan = Elementwise("atan", lambda x: x.atan(), lambda dy, y, x: dy / (1 + x * x))
floor = Elementwise("floor", lambda x: x.floor(), None)
fmod: Elementwise = Elementwise(
    "fmod",
    lambda a, b: a.fmod(b),
    _same,
    lambda dy, y, a, b: dy * where(a / b < 0, floor(-a / b), -floor(a / b)),
)
sin: Elementwise = Elementwise("sin", lambda x: x.sin(), lambda dy, y, x: dy * cos(x))
cos: Elementwise = Elementwise("cos", lambda x: x.cos(), lambda dy, y, x: -dy * sin(x))
power: Elementwise = Elementwise(
    "power",
    lambda x, n: x.pow(n),
    lambda dy, y, x, n: where(n, dy * n * power(x, n - 1), 0),
    lambda dy, y, x, n: where(x, dy * y * log(x), 0),
)

tanh = _activation("tanh", lambda x: x.tanh(), lambda dy, y: dy * (1 - y * y), of="y")
sigmoid = _activation("sigmoid", lambda x: x.sigmoid(), lambda dy, y: dy * y * (1 - y), of="y")
relu = _activation("relu", lambda x: x.relu(), lambda dy, y: dy.where(y > 0, 0), of="y")
elu = _activation(
    "elu",
    lambda x: x.where(x > 0, x.clamp(-99, 0).exp() - 1),
    lambda dy, y: dy.where(y > 0, dy * (y + 1)),
    of="y",
)
gelu = Elementwise(
    "gelu", lambda x: x * (0.5 + 0.5 * (x * math.sqrt(0.5)).erf()), lambda dy, y, x: gelu_backward(dy, y, x)
)
gelu_backward: Elementwise = Elementwise(
    "gelu_backward", _gelu_backward, lambda g, _, dy, y, x: gelu_backward(g, y, x)
)
silu = _activation(
    "silu", lambda x: x * x.sigmoid(), lambda dy, x: dy * x.sigmoid() * (1 + x * (1 - x.sigmoid())), of="x"
)
