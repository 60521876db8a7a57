"""What the printers share: the walk over a step, and formulas on each element spelt in a language's few primitives."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from sounder._agent.exports.plain import operands
from sounder._agent.exports.ports import Port
from sounder._agent.exports.step import ActStep
from sounder._compiler.operations.elementwise import Elementwise, for_each_step
from sounder._compiler.values import Value, inputs_first
from sounder._kernels.lanes import Lanes
from sounder.errors import SounderError


def _primitive(name: str, reflected: bool = False) -> Callable[..., Any]:
    """A language that lacks one gets the formula that the compiled engine has for it."""

    def method(self: "Term", *others: Any) -> Any:
        if name not in self.builder.PRIMITIVES:
            return getattr(Lanes, name)(self, *others)
        codes = [self.code, *(self._like(other).code for other in others)]
        return Term(self.builder, self.builder.primitive(name, *codes[:: -1 if reflected else 1]))

    return method


class Term(Lanes):
    """A name in printed code, which a formula can work on. Its `builder` is a `Printer`."""

    __add__ = __radd__ = _primitive("+")
    __mul__ = __rmul__ = _primitive("*")
    __sub__, __rsub__ = _primitive("-"), _primitive("-", reflected=True)
    __truediv__, __rtruediv__ = _primitive("/"), _primitive("/", reflected=True)
    __lt__, __le__, __gt__, __eq__, __ne__ = map(_primitive, ("<", "<=", ">", "==", "!="))
    __neg__, where, round = map(_primitive, ("negate", "where", "round"))
    abs, sqrt, floor, sin, cos, pow = map(_primitive, ("abs", "sqrt", "floor", "sin", "cos", "pow"))
    exp, log, log1p, atan, erf = map(_primitive, ("exp", "log", "log1p", "atan", "erf"))
    clamp, maximum, minimum, fmod = map(_primitive, ("clamp", "maximum", "minimum", "fmod"))
    clip = clamp
    relu, tanh, sigmoid = map(_primitive, ("relu", "tanh", "sigmoid"))

    def _like(self, other: Any) -> "Term":
        return other if isinstance(other, Term) else Term(self.builder, self.builder.number(other))


class Printer(ABC):
    """Prints each value of a `plain` graph by the method of its operation's name, and keeps what that returns.

    A method takes the result `y`, the inputs and the settings. `walk` refuses an operation that has none.
    """

    PRIMITIVES: ClassVar[Mapping[str, str]]
    """The language's spelling of each of `Term`'s methods that it has."""

    def __init__(self, step: ActStep) -> None:
        self.step, self._numbers = step, itertools.count()
        self.order = inputs_first([port.value for port in step.outputs], operands)
        self.printed: dict[Value, Any] = {}

    def walk(self) -> None:
        ports = {port.value: port for port in self.step.inputs}
        for y in self.order:
            operation = y.operation
            if y in ports:
                self.printed[y] = self.read(ports[y])
            elif isinstance(operation, Elementwise) and operation is not for_each_step:
                self.printed[y] = self.elementwise(y, operation)
            elif method := getattr(self, operation.name, None):
                self.printed[y] = method(y, *y.inputs, *y.settings)
            else:
                raise SounderError(f"The network's graph has {operation.name}, which cannot be exported.")

    @abstractmethod
    def manual(self) -> list[str]:
        """A line for each array that the user passes or gets."""

    def of(self, x: Value) -> Any:
        """A constant is printed when it is first wanted."""
        if x not in self.printed:
            self.printed[x] = self.constant(x)
        return self.printed[x]

    def fresh(self, stem: str = "v") -> str:
        return f"{stem}{next(self._numbers)}"

    def spell(self, formula: Callable[..., Any], *codes: str) -> str:
        return formula(*(Term(self, code) for code in codes)).code

    def elementwise(self, y: Value, operation: Elementwise) -> Any:
        return self.spell(operation.formula, *map(self.of, y.inputs))

    @abstractmethod
    def primitive(self, name: str, *codes: str) -> str: ...

    @abstractmethod
    def number(self, number: float) -> str: ...

    @abstractmethod
    def read(self, port: Port) -> Any: ...

    @abstractmethod
    def constant(self, x: Value) -> Any: ...


INFIX = {symbol: f"{{}} {symbol} {{}}" for symbol in ("+", "-", "*", "/", "<", "<=", ">", "==", "!=")}
INFIX["negate"] = "-{}"
"""The primitives that C and Python spell alike."""
MARK = "An agent's policy, exported by Sounder"
"""On the first line of printed code. A source file without it is never replaced."""
PRODUCER = "sounder"
"""The same for an ONNX model, which names its producer in its second field."""
