"""How kernels are compiled, and the cache that makes it happen once."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numba
from llvmlite import binding
from numba.core.runtime import rtsys

from sounder._kernels.linking import InnerCompiler, KernelCompiler
from sounder.errors import SounderError

_F = TypeVar("_F", bound=Callable[..., Any])

CPU_FEATURES: str = numba.config.CPU_FEATURES or ""
if not numba.config.CPU_NAME:
    with contextlib.suppress(RuntimeError):
        CPU_FEATURES = binding.get_host_cpu_features().flatten()

_OPTIONS = {
    # Everything in fast-math except the promise that there is no NaN or infinity: kernels look for those.
    "fastmath": {"afn", "arcp", "contract", "nsz", "reassoc"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,  # Without reference counts, a slice costs nothing.
}


def _cache_key() -> str:
    """Numba notices a change in a kernel's own file only, so the key covers all of them."""
    digest = hashlib.sha256(f"{sys.version}{numba.__version__}{CPU_FEATURES}".encode())
    for file in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(f"{file}{file.stat().st_mtime}".encode() + file.read_bytes())
    return digest.hexdigest()[:16]


@functools.cache
def _cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    root = Path(os.environ.get("SOUNDER_CACHE") or home / "sounder")
    folder = root / f"kernels-{_cache_key()}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        return folder
    print(f"sounder: cannot write to {root}. Set SOUNDER_CACHE to keep compiled kernels.", file=sys.stderr)
    os.environ["SOUNDER_CACHE"] = tempfile.mkdtemp(prefix="sounder-")  # Workers inherit it.
    return _cache_folder.__wrapped__()


@functools.cache
def _announce() -> None:
    if "SOUNDER_WORKER" not in os.environ:  # The caller needs the same kernels, and speaks for all.
        print("sounder: compiling kernels for this machine (once, about 20 seconds)...", file=sys.stderr)


@contextlib.contextmanager
def _first_compilation(stamp: Path) -> Iterator[None]:
    """Let one process compile a kernel while the others wait for it to reach the cache."""
    _announce()
    with stamp.with_suffix(".lock").open("ab") as lock:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.lockf(lock, fcntl.LOCK_EX)
        yield
        stamp.touch()


def _load_without_compiler(dispatcher: Any) -> None:
    """Before it reads its cache, Numba imports all that compiling needs: a third of a second in each process.

    If another version of Numba lacks these private names, loading is merely slower.
    """
    with contextlib.suppress(AttributeError):
        rtsys.initialize(dispatcher.targetctx)
        dispatcher._cache.load_overload = dispatcher._cache._load_overload


def kernel(*signatures: Any) -> Callable[[_F], _F]:
    """A function that Python calls, with these argument types only. It is compiled or loaded on import."""

    def decorate(function: _F) -> _F:
        folder = _cache_folder()
        stamp = folder / f"{function.__module__}.{function.__name__}.ready"
        previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            compiled = numba.njit(cache=True, pipeline_class=KernelCompiler, **_OPTIONS)(function)
        finally:
            numba.config.CACHE_DIR = previous
        if numba.config.DISABLE_JIT:
            raise SounderError("Sounder's kernels cannot run as plain Python. Unset NUMBA_DISABLE_JIT.")
        _load_without_compiler(compiled)
        with contextlib.nullcontext() if stamp.exists() else _first_compilation(stamp):
            for signature in signatures:
                compiled.compile(signature)
        compiled.disable_compile()
        return compiled

    return decorate


def direct(compiled: _F) -> _F:
    """A kernel of one signature without the check of argument types, which takes longer than acting does."""
    (overload,) = compiled.overloads.values()  # type: ignore[attr-defined]
    return overload.entry_point


def inner(function: _F, **options: Any) -> _F:
    """A function that only kernels call. Other Numba code could link to a kernel's copy of it, and crash."""
    return numba.njit(no_cpython_wrapper=True, pipeline_class=InnerCompiler, **_OPTIONS, **options)(function)


def inlined(function: _F) -> _F:
    """An `inner` function that is called for every step. A call copies each record that it is passed."""
    return inner(function, forceinline=True)


def record_type(kind: Any, *members: Any) -> Any:
    """The Numba type of a NamedTuple with these member types."""
    return numba.types.BaseTuple.from_types(members, kind)
