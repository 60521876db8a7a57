"""Making the functions inside a deep copy refer to that copy. `copy.deepcopy` leaves them reading the original."""

import builtins
import functools
from types import CellType, FunctionType
from typing import Any

from sounder._envs import bytecode


class _Globals(dict[str, Any]):
    """A function's own values for some global names, before those of its module."""

    def __init__(self, own: dict[str, Any], module: dict[str, Any]) -> None:
        super().__init__(
            own, __builtins__=module.get("__builtins__", builtins), __name__=module.get("__name__")
        )
        self._module = module

    def __missing__(self, name: str) -> Any:
        return self._module[name]


def rebind_functions(memo: dict[int, Any]) -> None:
    """Replace each function that the copies in a `deepcopy` memo hold, if it refers to any of their originals."""
    copies = {key: each for key, each in memo.items() if key != id(memo)}
    for each in list(copies.values()):
        holder = each if isinstance(each, dict | list) else getattr(each, "__dict__", None)
        if isinstance(holder, dict | list):
            for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if isinstance(value, FunctionType):
                    holder[key] = _counterpart(value, copies, value.__module__)
        if isinstance(each, functools.partial) and isinstance(each.func, FunctionType):
            function = _counterpart(each.func, copies, each.func.__module__)
            each.__setstate__((function, each.args, each.keywords, vars(each)))  # type: ignore[attr-defined]


def _counterpart(value: Any, copies: dict[int, Any], module: str) -> Any:
    """Return what stands for a value in the copy. Functions are followed only within one `module`."""
    if id(value) not in copies and isinstance(value, FunctionType) and value.__module__ == module:
        copies[id(value)] = value  # For a function that calls itself.
        copies[id(value)] = _rebound(value, copies)
    return copies.get(id(value), value)


def _rebound(function: FunctionType, copies: dict[int, Any]) -> FunctionType:
    def changed(values: dict[Any, Any]) -> dict[Any, Any]:
        found = {key: _counterpart(value, copies, function.__module__) for key, value in values.items()}
        return {key: value for key, value in found.items() if value is not values[key]}

    module, code, held = function.__globals__, function.__code__, bytecode.enclosed_by(function)
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    defaults, named_defaults = dict(enumerate(function.__defaults__ or ())), function.__kwdefaults__ or {}
    used = {name: module[name] for each in bytecode.nested(code) for name in each.co_names if name in module}
    own, own_cells = changed(used), changed(held)
    own_defaults, own_named = changed(defaults), changed(named_defaults)
    if not (own or own_cells or own_defaults or own_named):
        return function
    twin = FunctionType(
        code,
        _Globals(own, module) if own else module,
        function.__name__,
        tuple((defaults | own_defaults).values()),
        tuple(CellType(own_cells[name]) if name in own_cells else cell for name, cell in cells),
    )
    twin.__kwdefaults__, twin.__dict__ = named_defaults | own_named, dict(vars(function))
    return twin
