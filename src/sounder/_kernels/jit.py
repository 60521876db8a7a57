"""How kernels are declared, and compiled or loaded when they are first needed."""

import contextlib
import functools
import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import binding

from sounder._imports import without_collection
from sounder._kernels import cache, numba_internals
from sounder._kernels.numba_internals import InnerCompiler, KernelCompiler
from sounder.errors import SounderError

_F = TypeVar("_F", bound=Callable[..., Any])
_C = TypeVar("_C", bound="Cached")

FLAGS, FLAG_ROWS = numba.boolean[::1], numba.boolean[:, ::1]
VECTOR, MATRIX = numba.float32[::1], numba.float32[:, ::1]
INDICES, INDEX_ROWS = numba.int64[::1], numba.int64[:, ::1]
DOUBLES = numba.float64[::1]
ZERO, ONE = np.float32(0), np.float32(1)
"""A Python literal would make Numba compute in float64."""

CPU_FEATURES: str = numba.config.CPU_FEATURES or ""
if numba.config.CPU_FEATURES is None:
    with contextlib.suppress(RuntimeError):
        CPU_FEATURES = binding.get_host_cpu_features().flatten()

_OPTIONS = {
    # Everything in fast-math except the promise that there is no NaN or infinity: kernels look for those.
    # They compare with infinity, because `math.isfinite(x)` works out `x - x`, which "reassoc" may make zero.
    "fastmath": {"afn", "arcp", "contract", "nsz", "reassoc"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,  # Without reference counts, a slice costs nothing.
}
_KERNELS = "kernels for this machine, once"
_FOLDER, _COMPILED_FOLDERS = Path(__file__).parent, ("_kernels", "operations")
_declared: list["Cached"] = []


@functools.cache
def _read(file: Path) -> tuple[bytes, list[Path]]:
    """Return a file's digest, and the files that it imports from this folder or from a folder of operations."""
    text = file.read_bytes()
    imports = re.findall(rb"^ *(?:from|import) (sounder\S*)(?: import (\([^)]*\)|.*))?", text, re.MULTILINE)
    found = []
    for module, names in imports:
        path = _FOLDER.parent.joinpath(*module.decode().split(".")[1:])
        if path.name in _COMPILED_FOLDERS:
            found += [path / f"{name}.py" for name in re.findall(r"\w+", names.decode())]
        elif path.parent.name in _COMPILED_FOLDERS:
            found.append(path.with_suffix(".py"))
    return hashlib.sha256(text).digest(), [each for each in found if each.exists()]


@functools.cache
def _machine() -> bytes:
    processor = binding.get_process_triple(), numba.config.CPU_NAME or binding.get_host_cpu_name()
    return f"{sys.version}{numba.__version__}{processor}{CPU_FEATURES}".encode()


def cache_key(sources: Iterable[Path], more: bytes = b"") -> str:
    """Return the key of what is compiled here from these files and folders, the kernels they import, and `more`."""
    files = [file for each in sources for file in (each.glob("*.py") if each.is_dir() else [each])]
    digests: dict[Path, bytes] = {}
    while files:
        if (file := files.pop()) not in digests:
            digests[file], imported = _read(file)
            files += imported
    return hashlib.sha256(b"".join([_machine(), *sorted(digests.values()), more])).hexdigest()[:16]


class Cached:
    """Machine code that is compiled once for a machine, and from then on loaded."""

    def __init__(self, name: str, sources: Sequence[Path], more: bytes = b"") -> None:
        self._name, self._sources, self._more = name, (Path(__file__), *sources), more

    @functools.cached_property
    def cache_entry(self) -> str:
        return f"{self._name}-{cache_key(self._sources, self._more)}"

    @functools.cached_property
    def compiled(self) -> Any:
        if numba.config.DISABLE_JIT:
            raise SounderError("Sounder's kernels cannot run as plain Python. Unset NUMBA_DISABLE_JIT.")
        entry = self.cache_entry
        if (code := cache.read(entry)) is None:
            with cache.turn_to_write(entry, _KERNELS), without_collection():
                if (code := cache.read(entry)) is None:
                    compiled, code = self._compile(entry)
                    cache.write(entry, code)
                    return compiled
        return self._load(code)

    def _compile(self, entry: str) -> tuple[Any, bytes]:
        """Return what is compiled, and the bytes from which `_load` makes the same."""
        raise NotImplementedError

    def _load(self, code: bytes) -> Any:
        raise NotImplementedError


class Routine(Cached):
    """A function that kernels call at the address `compiled`. It returns nothing, and raises nothing.

    `emit(context, builder, *arguments)` writes its body, from the `sources` and whatever `more` describes.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[Any],
        emit: Callable[..., None],
        sources: Sequence[Path],
        more: bytes = b"",
    ) -> None:
        super().__init__(name, sources, more)
        self._parameters, self._emit = parameters, emit

    def _compile(self, entry: str) -> tuple[int, bytes]:
        return numba_internals.compile_routine(entry, self._parameters, self._emit)

    def _load(self, code: bytes) -> int:
        return numba_internals.load_routine(code)


class Kernel(Cached):
    """A compiled function that Python calls, with the argument types of its `signatures` only."""

    def __init__(
        self, function: Callable[..., Any], signatures: Sequence[Any], calls: Sequence[Path], holds_gil: bool
    ) -> None:
        super().__init__(function.__name__, (Path(inspect.getfile(function)), *calls))
        self._function, self.signatures = function, signatures
        self._options = _OPTIONS | {"nogil": not holds_gil}

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    def _dispatcher(self) -> Any:
        return numba.njit(pipeline_class=KernelCompiler, **self._options)(self._function)

    def _compile(self, entry: str) -> tuple[Any, bytes]:
        dispatcher = self._dispatcher()
        for signature in self.signatures:
            dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher, numba_internals.machine_code(dispatcher)

    def _load(self, code: bytes) -> Any:
        numba_internals.install(dispatcher := self._dispatcher(), code)
        dispatcher.disable_compile()
        return dispatcher

    @functools.cached_property
    def unchecked(self) -> Callable[..., Any]:
        """A kernel of one signature without the check of argument types, which takes longer than acting does."""
        return numba_internals.entry_point(self.compiled)

    @functools.cached_property
    def address(self) -> int:
        """The address at which another kernel can call this one. A plain call would compile a copy."""
        return numba_internals.address_of(self.compiled)


def declare(code: _C) -> _C:
    """Have `load_kernels` make this ready. What is not declared is compiled when it is first needed."""
    _declared.append(code)
    return code


def kernel(
    *signatures: Any, calls: Sequence[Path] = (), ahead: bool = True, holds_gil: bool = False
) -> Callable[[Callable[..., Any]], Kernel]:
    """`calls` lists other files with code or constants that are compiled in, unless they are imported kernels.

    Every run that imports the kernel's module compiles it `ahead`. Turn that off if many of them never call it.
    """

    def decorate(function: Callable[..., Any]) -> Kernel:
        made = Kernel(function, signatures, calls, holds_gil)
        return declare(made) if ahead else made

    return decorate


def count_missing() -> int:
    """Return how much of what has been declared no process has begun to compile."""
    entries = [code.cache_entry for code in _declared if "compiled" not in vars(code)]
    return sum(not cache.has(entry) and not cache.is_begun(entry) for entry in entries)


def load_kernels() -> None:
    """Make ready all that has been declared, before a run is timed.

    The caller and its workers share the work: each first passes over what another has begun to compile. They
    start from opposite ends, because neighbours call the same functions, which a process translates only once.
    """
    with cache.spare_core() if cache.in_worker() and count_missing() else contextlib.nullcontext():
        for patient in (False, True):
            for code in _declared[:: -1 if cache.in_worker() else 1]:
                if "compiled" not in vars(code) and (patient or not cache.is_begun(code.cache_entry)):
                    code.compiled  # noqa: B018


def inner(function: _F, **options: Any) -> _F:
    """A function that only kernels call. Other Numba code could link to a kernel's copy of it, and crash."""
    return numba.njit(no_cpython_wrapper=True, pipeline_class=InnerCompiler, **_OPTIONS, **options)(function)


def inlined(function: _F) -> _F:
    """An `inner` function that is called for every step. A call copies each array's description."""
    return inner(function, forceinline=True)


def record_type(kind: Any, *members: Any) -> Any:
    """The Numba type of a NamedTuple with these member types."""
    return numba.types.BaseTuple.from_types(members, kind)
