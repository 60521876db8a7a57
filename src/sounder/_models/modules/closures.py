"""Deep copies in which lambdas and hooks refer to the copy. `copy.deepcopy` leaves them pointing at the original."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from sounder._compiler.torch_internals import gradient_hooks


def _contents(cell: CellType) -> list[Any]:
    with contextlib.suppress(ValueError):  # It has no value yet.
        return [cell.cell_contents]
    return []


def _captured(function: FunctionType) -> list[Any]:
    cells = [x for cell in function.__closure__ or () for x in _contents(cell)]
    return [*cells, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _members(x: Any) -> Iterable[Any]:
    if isinstance(x, FunctionType):
        return _captured(x)
    if inspect.ismethod(x):
        return x.__func__, x.__self__
    if isinstance(x, functools.partial):
        return x.func, x.args, x.keywords
    if isinstance(x, Tensor):
        return [hook for hooks in gradient_hooks(x) for hook in hooks]
    if isinstance(x, dict | list | tuple):
        return x.values() if isinstance(x, dict) else x
    return vars(x).values() if _is_object(x) else ()


def _is_object(x: Any) -> bool:
    is_code = inspect.isroutine(x) or inspect.isclass(x) or inspect.ismodule(x)
    return hasattr(x, "__dict__") and not (is_code or isinstance(x, functools.partial | Tensor))


def _holders(module: nn.Module, enters: Callable[[Any], bool]) -> dict[int, list[Any]]:
    """Return what holds each thing that the module reaches, by way of the things that it `enters`."""
    holders, waiting = {id(module): list[Any]()}, list[Any]([module])
    while waiting:
        for member in _members(holder := waiting.pop()):
            if id(member) not in holders and enters(member):
                waiting.append(member)
            holders.setdefault(id(member), []).append(holder)
    return holders


def _leading_to(module: nn.Module) -> dict[int, Any]:
    """Return the module's layers and tensors, and whatever of its own leads back to one of them.

    An object that only a closure holds, such as a trainer, is not its own.
    """
    attributes = _holders(module, lambda x: not isinstance(x, FunctionType))
    holders = _holders(module, lambda x: id(x) in attributes or isinstance(x, nn.Module) or not _is_object(x))
    found: dict[int, Any] = {}
    waiting = [*module.modules(), *module.parameters(), *module.buffers()]
    while waiting:
        if id(x := waiting.pop()) not in found:
            found[id(x)] = x
            waiting += holders.get(id(x), [])
    return found


def deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """Return a copy with the hooks of its parameters. Whatever else its functions close over stays shared."""
    own = _leading_to(module)
    functions = [x for x in own.values() if isinstance(x, FunctionType)]
    cells = {
        id(cell): cell
        for function in functions
        for cell in function.__closure__ or ()
        if any(id(x) in own for x in _contents(cell))
    }
    new_cells = {key: CellType() for key in cells}
    for function in functions:
        closure = tuple(new_cells.get(id(cell), cell) for cell in function.__closure__ or ())
        memo[id(function)] = twin = FunctionType(function.__code__, function.__globals__, closure=closure)
        vars(twin).update(vars(function))

    def copied(x: Any) -> Any:
        return copy.deepcopy(x, memo) if id(x) in own else x

    with torch.no_grad():
        result = copied(module)
    for key, cell in cells.items():
        new_cells[key].cell_contents = copied(cell.cell_contents)
    for function in functions:
        twin = memo[id(function)]
        twin.__defaults__ = tuple(map(copied, function.__defaults__ or ()))
        twin.__kwdefaults__ = {name: copied(x) for name, x in (function.__kwdefaults__ or {}).items()}
    for old, new in zip(module.parameters(), result.parameters(), strict=True):
        if old.requires_grad and not new.requires_grad:  # TorchScript's copies lose that.
            new.requires_grad_()
        before, after = gradient_hooks(old) if new.requires_grad else ((), ())
        for hook in before:
            new.register_hook(copied(hook))
        for hook in after:
            new.register_post_accumulate_grad_hook(copied(hook))
    return result
