"""Reducing values and functions to digests that are the same in every process."""

import dis
import enum
import functools
import glob
import hashlib
import inspect
import os
import re
import sys
import sysconfig
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

_LIBRARIES = (
    *(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)
INCIDENTAL = re.compile(
    r"(?i)__\w+__|_abc_impl|_?(metadata|(cached_)?spec|close|seed|np_random\w*|render\w*|log(ger|_?dir|_file|_path|_level)?"
    r"|(\w+_)?(port|host|address|pid)|device|verbose|debug)"
)
"""The names of settings and methods that say how an environment is run or shown, and not what its task is."""
_REPORTING = frozenset({"print", "logging", "logger", "log", "warnings"})
_PLUMBING = frozenset({"FOR_ITER", "SEND", "MAKE_CELL", "LOAD_CLOSURE"})
_FILE_BYTES = 2**20
SMALL, _ROOM, DEEPEST = 64, 16_384, 6
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, enum.Enum, os.PathLike, range)


@functools.cache
def is_library(file: str) -> bool:
    """Return whether a file is Python's, Sounder's, or in a package that was installed anywhere."""
    if file.startswith((*_LIBRARIES, "<frozen")) or "site-packages" in file:
        return True
    packages = (folder for folder in Path(file).parents if folder.name and str(folder.parent) in sys.path)
    return any(glob.glob(f"{glob.escape(str(folder))}-*.dist-info") for folder in packages)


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


def is_small(value: Any, room: int = SMALL) -> bool:
    """Return whether a value is a few numbers or words, which are cheap to compare."""
    if isinstance(value, np.ndarray):
        return value.size <= room
    if type(value) in (dict, list, tuple, set):
        parts = list(value.values() if type(value) is dict else value) if len(value) < room else [object()]
        return all(is_small(part, room // (1 + len(parts))) for part in parts)
    return isinstance(value, SCALARS)


def plain(value: Any, room: int = _ROOM, depth: int = 0) -> Any:
    """Return what has the same `repr` in every process. Of a large value, that is about `room` samples."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, SCALARS):
        return repr(int(value) if type(value) is float and value.is_integer() else value)
    if depth > DEEPEST:
        return None
    if isinstance(value, dict):
        pairs = sorted(value.items(), key=lambda item: repr(plain(item[0])))
        return [
            plain([key for key, _ in pairs], room, depth),
            plain([part for _, part in pairs], room, depth),
        ]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=lambda item: repr(plain(item, 1, depth + 1)))
    if isinstance(value, list | tuple):
        samples = value[:: 1 + len(value) // room]
        return [len(value), *(plain(item, max(1, room // len(samples)), depth + 1) for item in samples)]
    if isinstance(value, np.ndarray) or type(value).__name__ in ("Tensor", "DataFrame", "Series"):
        return _plain_array(value, room, depth)
    if isinstance(value, functools.partial):
        return plain([value.func, value.args, value.keywords], room, depth)
    if inspect.isroutine(value) or inspect.isclass(value):
        return getattr(value, "__name__", None)
    own = {name: part for name, part in attributes(value).items() if not INCIDENTAL.fullmatch(name)}
    return [type(value).__name__, plain(own, room, depth)]


def _plain_array(value: Any, room: int, depth: int) -> Any:
    try:
        rows = value[:: 1 + len(value) // room] if len(value.shape) else value
        array = np.asarray(rows.detach().cpu() if hasattr(rows, "detach") else rows)
    except (AttributeError, TypeError, ValueError, RuntimeError):  # Such as a sparse tensor.
        return None
    return [tuple(value.shape), plain(array.flat[:: 1 + array.size // room].tolist(), room, depth)]


def file_sample(path: Any) -> bytes:
    """Return a digest of a file's size, its beginning and its end."""
    with open(path, "rb") as file:
        first, size = file.read(_FILE_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(len(first), size - _FILE_BYTES))
        return hashlib.sha256(b"%d %b%b" % (size, first, file.read())).digest()


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode(errors="replace")).hexdigest()[:16]
