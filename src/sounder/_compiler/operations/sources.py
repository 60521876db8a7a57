"""Values that are in memory already, and so have no kernel."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sounder._compiler.values import Operation, Value


class Parameter(Operation):
    """A named part of the flat vector, in the order in which it is stored."""

    def shape(self, name: str, width: int) -> int:
        self.require(width >= 0)
        return width

    def reference(self, at: Any, name: str, width: int) -> Any:
        return at.parameter(name)


class Constant(Operation):
    def __call__(self, numbers: ArrayLike) -> Value:
        with np.errstate(over="ignore"):
            return self.node((), (np.asarray(numbers, np.float32).tobytes(),))

    def shape(self, data: bytes) -> int:
        return len(np.frombuffer(data, np.float32))

    def reference(self, at: Any, data: bytes) -> Any:
        return at.constant(data)


class Argument(Operation):
    """An array that the caller names: one row of float32, or a table of float32 or bytes for `rows.py` to read."""

    def __call__(self, name: str, width: int, of_bytes: bool = False) -> Value:
        return self.node((), (name, width, of_bytes))

    def shape(self, name: str, width: int, of_bytes: bool) -> int:
        self.require(width >= 0)
        return width

    def reference(self, at: Any, name: str, width: int, of_bytes: bool) -> Any:
        return at.argument(name)


parameter, constant, argument = Parameter("parameter"), Constant("constant"), Argument("argument")
NOTHING = constant(())
"""A value of no columns, for an input that is left out."""
