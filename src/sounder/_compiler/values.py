"""The nodes of a graph, and what an operation has to say about itself.

Every value is a matrix of float32. It has a row for each step, or is one row that all steps share, as a parameter
is. Any other axes are folded into its columns, and are known only to the settings of the operations that use them.
A width or a setting may be a `Size`, which follows the length of a list, but a shared value's width is fixed.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from sounder._compiler.sizes import Size

_T = TypeVar("_T", bound=Hashable)

WHOLE_IN_FLOAT32 = 2**24
"""Up to here a value can hold every whole number."""
OPERATIONS: dict[str, "Operation"] = {}
_interned: "weakref.WeakValueDictionary[tuple[Any, ...], Value]" = weakref.WeakValueDictionary()


def _operator(name: str, reflected: bool = False) -> Callable[["Value", "Value | float"], "Value"]:
    return lambda value, other: OPERATIONS[name](*((other, value) if reflected else (value, other)))


class Value:
    """An operation on other values. Asking twice for the same one gives the same object."""

    def __init__(
        self, operation: "Operation", inputs: tuple["Value", ...], settings: tuple[Any, ...]
    ) -> None:
        self.operation, self.inputs, self.settings = operation, inputs, settings
        self.width: int = operation.shape(*inputs, *settings)
        self.per_step: bool = operation.is_per_step(*inputs)
        if isinstance(self.width, Size):
            operation.require(self.per_step and self.width > 0)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("less", reflected=True)

    def __neg__(self) -> "Value":
        return OPERATIONS["negate"](self)

    def __repr__(self) -> str:
        return f"<{self.operation.name} [{'step' if self.per_step else 1}, {self.width}]>"


class Placed(NamedTuple):
    """A gradient that is zero but for the columns from `offset` on."""

    offset: int
    gradient: Value


class Cursor(NamedTuple):
    """Where a kernel is in a pass. `picks` has each step's row in the batch, in `length` groups, one for each time.

    A pass takes its steps a chunk at a time, and the first chunk is `fresh`.
    """

    picks: np.ndarray
    time: int
    length: int
    fresh: bool
    scratch: np.ndarray


class Operation:
    """One entry holds all that the engines need. Its methods take the inputs, and then the settings.

    - `shape` gives the result's width, and refuses what the kernel could not safely be given.
    - `kernel(cursor, out, ...)` is compiled, and writes the result. Inputs come as contiguous matrices.
    - `reference(evaluation, ...)` computes the same from PyTorch tensors.
    - `derivative(k, dy, y, ...)` builds the gradient of input `k` from `dy`, that of the result `y`. None is zero.
    """

    kernel: Any
    shape: Callable[..., int]
    reference: Callable[..., Any]
    derivative: Callable[..., "Value | Placed | None"]
    passes_gradient = True
    sums_steps: ClassVar[bool] = False
    """Whether a shared result is a sum over the steps of its inputs. Its kernel adds, unless the cursor is fresh."""

    def __init__(self, name: str) -> None:
        self.name = name
        OPERATIONS[name] = self

    def __call__(self, *arguments: Any) -> Value:
        """Subclasses simplify here, and leave the rest to `node`."""
        inputs = tuple(argument for argument in arguments if isinstance(argument, Value))
        return self.node(inputs, arguments[len(inputs) :])

    def node(self, inputs: tuple[Value, ...], settings: tuple[Any, ...]) -> Value:
        key = self.name, settings, *map(id, inputs)
        if (value := _interned.get(key)) is None:
            value = _interned[key] = Value(self, inputs, settings)
        return value

    def is_per_step(self, *inputs: Value) -> bool:
        return not self.sums_steps and any(value.per_step for value in inputs)

    def cost(self, y: Value) -> int:
        """Multiplications for each step, roughly."""
        return y.width

    def scratch(self, y: Value, steps: int) -> int:
        """Floats that the kernel needs at the cursor."""
        return 0

    def require(self, condition: object) -> None:
        if not condition:
            raise ValueError(f"the inputs and settings of {self.name} do not fit together")


def inputs_first(roots: Iterable[_T], inputs: Callable[[_T], Sequence[_T]]) -> list[_T]:
    """All that the roots depend on, depth first. Graphs are too deep for recursion."""
    order: list[_T] = []
    seen: set[_T] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        item, rest = stack[-1]
        for following in rest:
            if following not in seen:
                seen.add(following)
                stack.append((following, iter(inputs(following))))
                break
        else:
            stack.pop()
            order.append(item)
    return order[:-1]
