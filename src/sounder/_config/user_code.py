"""Importing the user's code from `package.module:name` or `file.py:name`."""

import importlib
import importlib.util
import os
import sys
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from sounder.errors import ConfigError, _unknown


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}.")
    path = path.resolve()
    name = f"sounder_user_{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path) + path.read_bytes()):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None  # noqa: PT018
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # It may import the files beside it.
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        # No worker could import it by this name, and on a cluster the file may not exist.
        cloudpickle.register_pickle_by_value(module)
    return sys.modules[name]


def import_module(place: str) -> ModuleType:
    """A module by its file or its dotted name, which may be in the current folder."""
    if place.endswith(".py"):
        return _import_file(Path(place).expanduser())
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Could not import {place!r}: {error}.") from error


def import_object(reference: str) -> Any:
    """The object that `package.module:name` or `file.py:name` names."""
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise ConfigError(f"Name your code as file.py:name or package.module:name, not {reference!r}.")
    module = import_module(place)
    if not hasattr(module, name):
        raise _unknown(f"name in {place}:", name, (key for key in vars(module) if not key.startswith("_")))
    return getattr(module, name)
