"""How kernels are declared, and compiled or loaded when they are first needed."""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Sequence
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
_KERNELS = "kernels for this machine (once, about half a minute)"
_declared: list["Kernel"] = []


@functools.cache
def _digest(source: Path) -> bytes:
    files = sorted(source.glob("*.py")) if source.is_dir() else [source]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def cache_key(sources: Sequence[Path], more: bytes = b"") -> str:
    """Return the key of what is compiled here from these files and folders, this folder, and anything `more`."""
    processor = binding.get_process_triple(), numba.config.CPU_NAME or binding.get_host_cpu_name()
    machine = f"{sys.version}{numba.__version__}{processor}{CPU_FEATURES}".encode()
    code = b"".join(map(_digest, (Path(__file__).parent, *sources)))
    return hashlib.sha256(machine + code + more).hexdigest()[:16]


class Kernel:
    """A compiled function that Python calls, with the argument types of its `signatures` only."""

    def __init__(
        self, function: Callable[..., Any], signatures: Sequence[Any], calls: Sequence[Path]
    ) -> None:
        self._function, self.signatures = function, signatures
        self._sources = Path(inspect.getfile(function)), *calls
        _declared.append(self)

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    @property
    def cache_entry(self) -> str:
        return f"{self._function.__name__}-{cache_key(self._sources)}"

    @functools.cached_property
    def compiled(self) -> Any:
        if numba.config.DISABLE_JIT:
            raise SounderError("Sounder's kernels cannot run as plain Python. Unset NUMBA_DISABLE_JIT.")
        dispatcher = numba.njit(pipeline_class=KernelCompiler, **_OPTIONS)(self._function)
        entry = self.cache_entry
        if (code := cache.read(entry)) is None:
            with cache.turn_to_write(entry, _KERNELS), without_collection():
                if (code := cache.read(entry)) is None:
                    for signature in self.signatures:
                        dispatcher.compile(signature)
                    cache.write(entry, numba_internals.machine_code(dispatcher))
        if code:
            numba_internals.install(dispatcher, code)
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


def kernel(*signatures: Any, calls: Sequence[Path] = ()) -> Callable[[Callable[..., Any]], Kernel]:
    """`calls` lists the files and folders, other than this one, that hold code which is compiled into the kernel."""
    return lambda function: Kernel(function, signatures, calls)


def load_kernels() -> None:
    """Make ready every kernel that has been imported, so that none is compiled while a run is being timed.

    Workers begin at the other end, and so compile some while the caller compiles the others.
    """
    for declared in reversed(_declared) if cache.in_worker() else _declared:
        declared.compiled  # noqa: B018


def inner(function: _F, **options: Any) -> _F:
    """A function that only kernels call. Other Numba code could link to a kernel's copy of it, and crash."""
    return numba.njit(no_cpython_wrapper=True, pipeline_class=InnerCompiler, **_OPTIONS, **options)(function)


def inlined(function: _F) -> _F:
    """An `inner` function that is called for every step. A call copies each array's description."""
    return inner(function, forceinline=True)


def record_type(kind: Any, *members: Any) -> Any:
    """The Numba type of a NamedTuple with these member types."""
    return numba.types.BaseTuple.from_types(members, kind)
