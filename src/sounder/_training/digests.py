"""Reducing values and functions to digests that are the same in every process."""

import dis
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sounder._envs.source import name_of

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
INCIDENTAL = re.compile(
    r"(?i)__\w+__|_abc_impl|metadata|spec|close|steps|seconds|workers|envs|out|resume|_?np_random\w*"
    r"|(\w*_)?(render|seed|port|host|address|pid|device|verbose|debug|log|logger|logdir)(_\w*)?"
)
"""The names of settings and methods that say how an environment is run or shown, and not what its task is."""
_REPORTING = frozenset({"print", "logging", "logger", "log", "warnings"})
_PLUMBING = frozenset({"FOR_ITER", "SEND", "MAKE_CELL", "LOAD_CLOSURE"})
SMALL, _SAMPLES, DEEPEST = 64, 4096, 6
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, enum.Enum, os.PathLike, range)


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES) or "site-packages" in file or file.startswith("<frozen")


def is_users(kind: Any) -> bool:
    """Return whether a class or a module is the user's own, and not a library's."""
    name = kind.__name__ if inspect.ismodule(kind) else str(kind.__module__)
    if name.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not is_library(getattr(sys.modules.get(name), "__file__", None) or "")


def attributes(value: Any) -> dict[str, Any]:
    """Return those of a namespace, or of an object of the user's own class."""
    is_open = type(value).__name__.endswith("Namespace") or is_users(type(value))
    return dict(getattr(value, "__dict__", {})) if is_open and not isinstance(value, enum.Enum | type) else {}


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from names_in(inner)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """Yield those with a name, a constant or an operator, leaving out the lines that only print or log."""
    every = [(each, each.positions) for each in dis.get_instructions(code) if each.positions]
    reports = {
        (at.lineno, at.col_offset)
        for each, at in every
        if each.opname == "LOAD_GLOBAL" and each.argval in _REPORTING and at.col_offset is not None
    }
    calls = (at for each, at in every if each.opname == "POP_TOP" and (at.lineno, at.col_offset) in reports)
    skipped = {line for at in calls for line in range(at.lineno or 0, (at.end_lineno or 0) + 1)}
    for each, at in every:
        if inspect.iscode(each.argval):
            yield from instructions(each.argval)
        elif at.lineno in skipped or each.opname in _PLUMBING:
            continue
        elif "JUMP" in each.opname:  # Its sense counts, and not where it leads.
            yield each._replace(argval=each.opname.rpartition("_")[2])
        elif each.argrepr not in ("", "None") or each.opname.startswith(("UNARY", "CONTAINS", "IS")):
            yield each


def is_small(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= SMALL
    return isinstance(value, SCALARS) or (type(value) in (dict, list, tuple, set) and len(value) <= SMALL)


def plain(value: Any, depth: int = 0, whole: bool = False) -> Any:
    """Return what has the same `repr` in every process. Of a long sequence, that is evenly spaced samples."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, SCALARS):
        return repr(int(value) if type(value) is float and value.is_integer() else value)
    if depth > DEEPEST:
        return None
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: repr(plain(item[0])))
    elif isinstance(value, set | frozenset):
        value = sorted(repr(plain(item, depth + 1)) for item in value)
    if isinstance(value, list | tuple):
        samples = value if whole else value[:: 1 + len(value) // _SAMPLES]
        return [len(value), *(plain(item, depth + 1) for item in samples)]
    if isinstance(value, np.ndarray) or (type(value).__name__ in ("Tensor", "DataFrame", "Series")):
        rows = value[:: 1 + len(value) // _SAMPLES] if len(value.shape) else value
        array = np.asarray(rows.detach().cpu().float() if hasattr(rows, "detach") else rows)
        return [tuple(value.shape), plain(array.flat[:: 1 + array.size // _SAMPLES].tolist(), depth)]
    if isinstance(value, functools.partial):
        return plain([value.func, value.args, value.keywords], depth + 1)
    own = {name: part for name, part in attributes(value).items() if not INCIDENTAL.fullmatch(name)}
    return [name_of(value), plain(own, depth + 1)]


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]
