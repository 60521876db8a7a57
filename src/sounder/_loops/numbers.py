"""Python numbers that may differ from call to call, such as an annealed coefficient.

While a function is traced, each is a `LiveNumber`. Python's arithmetic on it is kept, and is done again for every call
in Python's own precision. The graph gets the results. Wherever else its value matters, that becomes a condition.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Formula = Callable[[Sequence[float]], Any]
"""It computes something from the numbers of a call."""
Conditions = list[tuple[Formula, Any]]
"""A graph holds for the calls in which each formula has the outcome that it had in the trace."""


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: "LiveNumber", *others: Any) -> Any:
        order = -1 if reflected else 1
        if all(isinstance(other, int | float | np.number) for other in others):
            return self._derived(function, (self, *others)[::order])
        if hasattr(others[0], "__torch_function__"):  # The tensor takes over.
            return NotImplemented
        return function(*(self.pinned(), *others)[::order])

    return method


def _decision(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: "LiveNumber", *others: Any) -> Any:
        found = _arithmetic(function)(self, *others)
        return found.pinned() if type(found) is LiveNumber else found

    return method


class LiveNumber:
    def __init__(self, value: Any, formula: Formula, conditions: Conditions) -> None:
        self.value, self.formula, self._conditions = value, formula, conditions

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, reflected=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = (
        _arithmetic(operator.floordiv),
        _arithmetic(operator.floordiv, reflected=True),
    )
    __neg__, __pos__, __abs__ = _arithmetic(operator.neg), _arithmetic(operator.pos), _arithmetic(abs)
    __lt__, __le__, __gt__, __ge__ = map(_decision, (operator.lt, operator.le, operator.gt, operator.ge))
    __eq__, __ne__, __hash__ = _decision(operator.eq), _decision(operator.ne), _decision(hash)
    __bool__, __int__, __float__ = _decision(bool), _decision(int), _decision(float)
    __index__, __round__ = _decision(operator.index), _decision(round)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So `isinstance` takes it for the number."""
        return type(self.value)

    @classmethod
    def __torch_function__(cls, *call: Any) -> Any:
        """Having this lets it into PyTorch's functions, where the tracer replaces it."""
        return NotImplemented

    def __array__(self, *arguments: Any, **named: Any) -> np.ndarray:
        return np.array(self.pinned(), *arguments, **named)

    def __format__(self, form: str) -> str:
        return format(self.pinned(), form)

    def __repr__(self) -> str:
        return repr(self.pinned())

    def pinned(self) -> Any:
        """Return the plain number, on the condition that it stays the same."""
        self._conditions.append((self.formula, self.value))
        return self.value

    def _derived(self, function: Callable[..., Any], operands: Sequence[Any]) -> "LiveNumber":
        formulas = [x.formula if type(x) is LiveNumber else (lambda _, x=x: x) for x in operands]
        value = function(*(x.value if type(x) is LiveNumber else x for x in operands))
        return LiveNumber(value, lambda numbers: function(*[f(numbers) for f in formulas]), self._conditions)
