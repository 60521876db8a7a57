"""Carries the source of the user's own modules to nodes that lack the files.

Ray's `runtime_env` does not do this job. It takes local files only in `ray.init`, which the user may have called
already; it uploads whole folders; and its copy would hide a node's own, with the data and extensions beside it.
"""

import ast
import importlib.abc
import importlib.util
import pickletools
import pkgutil
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

_REFERENCE = re.compile(r"([^\W\d][\w.]*)(:[\w.]+)?")
"""A module's name, or an entry point such as `package.module:Env`."""

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class ModuleSource(NamedTuple):
    """A module as the caller has it. A namespace package has no `file`, and a plain module no `folders`."""

    file: str | None
    text: bytes
    folders: list[str] | None


def _find(name: str) -> ModuleSpec | None:
    """Where a module is, without running it or its packages."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package, _, last = name.rpartition(".")
    if not package:
        return importlib.util.find_spec(name)
    parent = _find(package)
    if parent is None or parent.submodule_search_locations is None:
        return None
    # By its last name alone, or a namespace package would look for its parent among the imported modules.
    finders = map(pkgutil.get_importer, parent.submodule_search_locations)
    return next(filter(None, (finder.find_spec(last) for finder in finders if finder)), None)


def _is_installed(place: str) -> bool:
    return place.startswith(_STANDARD_LIBRARY) or "site-packages" in place or "dist-packages" in place


def _read(name: str) -> ModuleSource | None:
    """The source of a module that is neither installed nor part of Sounder."""
    top = name.partition(".")[0]
    if top in ("sounder", "__main__", "__mp_main__") or not all(name.split(".")):
        return None
    spec = _find(name)
    if spec is None:
        return None
    folders = None if spec.submodule_search_locations is None else list(spec.submodule_search_locations)
    if spec.origin is None:
        return ModuleSource(None, b"", folders) if folders and not all(map(_is_installed, folders)) else None
    if not spec.origin.endswith(".py") or _is_installed(spec.origin):
        return None
    try:
        return ModuleSource(spec.origin, Path(spec.origin).read_bytes(), folders)
    except OSError:
        return None


def _mentioned(name: str, source: ModuleSource) -> Iterator[str]:
    """The modules that this one may import, also from inside a function or through an entry point."""
    package = name if source.folders is not None else name.rpartition(".")[0]
    if "." in name:
        yield name.rpartition(".")[0]
    if source.file is not None and source.folders is not None:
        yield from (module.name for module in pkgutil.iter_modules(source.folders, f"{name}."))
    try:
        tree = ast.parse(source.text)
    except (SyntaxError, ValueError):  # It is reported if a worker imports it.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            base = ".".join(filter(None, [*parents, node.module]))
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            match = _REFERENCE.fullmatch(node.value)
            if match and match[2]:
                yield match[1]


class LocalModules:
    """The user's modules that are imported here, or that those or a pickled factory name."""

    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}
        self._seen: set[str] = set()

    def extend(self, pickled: bytes) -> bool:
        """Add what `pickled` may need. True if there was something new."""
        # Code pickled by value shows the modules it imports only as strings among its other names.
        words = (word for _, word, _ in pickletools.genops(pickled) if isinstance(word, str))
        names = [*sys.modules, *(match[1] for word in words if (match := _REFERENCE.fullmatch(word)))]
        known = len(self.sources)
        while names:
            name = names.pop()
            if name not in self._seen:
                self._seen.add(name)
                if (source := _read(name)) is not None:
                    self.sources[name] = source
                    names.extend(_mentioned(name, source))
        return len(self.sources) > known


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, source: ModuleSource) -> None:
        self._source = source

    def get_filename(self, fullname: str) -> str:
        return self._source.file or fullname

    def get_data(self, path: str) -> bytes:
        return self._source.text if path == self._source.file else Path(path).read_bytes()


class Importer(importlib.abc.MetaPathFinder):
    """First on a worker's `sys.meta_path`, so that an outdated file on its node is never run."""

    def __init__(self, sources: Mapping[str, ModuleSource]) -> None:
        self._sources = sources

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        source = self._sources.get(fullname)
        if source is None:
            return None
        # The node's own copy has its data files and extension modules beside it.
        own = PathFinder.find_spec(fullname, path)
        if own is not None and own.origin and Path(own.origin).read_bytes() == source.text:
            return own
        spec = ModuleSpec(fullname, _Loader(source) if source.file else None, origin=source.file)
        spec.has_location = source.file is not None
        if source.folders is not None:
            spec.submodule_search_locations = [
                *((own and own.submodule_search_locations) or []),
                *source.folders,
            ]
        return spec
