"""Reading a function's bytecode, and rewriting what Numba cannot read."""

import dis
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

_MOST_NAMES = 128
"""An instruction holds the place of a global's name in seven bits."""


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield the code, and that of every function defined in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def globals_of(code: CodeType) -> list[str]:
    return [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]


def enclosed_by(function: FunctionType) -> dict[str, Any]:
    """Return the variables of the function's closure that have a value."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells if cell != CellType()}


def without_super(code: CodeType) -> tuple[CodeType, dict[str, str]]:
    """Return code in which each `super().method(...)` calls a new global with `self`, and each global's method.

    From Python 3.12 such a call has an instruction of its own, which Numba lacks.
    """
    steps, data, names = list(dis.get_instructions(code)), bytearray(code.co_code), list(code.co_names)
    methods = {}
    for load, owner, _, lookup, after in zip(*(steps[n:] for n in range(5)), strict=False):
        is_call = lookup.opname == "LOAD_SUPER_ATTR" and (lookup.arg or 0) & 1
        if is_call and (load.argval, owner.argval) == ("super", "__class__") and len(names) < _MOST_NAMES:
            data[load.offset + 1] = len(names) << 1
            names.append(f"super().{lookup.argval}")
            methods[names[-1]] = lookup.argval
            for offset in (owner.offset, *range(lookup.offset, after.offset, 2)):
                data[offset : offset + 2] = dis.opmap["NOP"], 0
    return (code.replace(co_code=bytes(data), co_names=tuple(names)) if methods else code), methods
