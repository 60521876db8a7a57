"""Compiled kernels on disk. A file is named by what went into it, so installs of the same code share it."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_UNUSED_SECONDS = 30 * 86_400
_DIGEST_BYTES = 32
_SPARE = "SOUNDER_SPARE_CACHE"
"""Names the temporary folder that takes new entries where the cache cannot. Workers inherit it."""
_spent = threading.local()


def in_worker() -> bool:
    return "SOUNDER_WORKER" in os.environ


def clock() -> float:
    """Return the seconds on a clock that stands still while this thread compiles, or waits for another to."""
    return time.perf_counter() - getattr(_spent, "seconds", 0.0)


def _root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("SOUNDER_CACHE") or home / "sounder")


def _folders() -> list[Path]:
    return [_root() / "kernels", *([Path(os.environ[_SPARE])] if _SPARE in os.environ else [])]


@functools.cache
def writable_folder() -> Path:
    """Ask for it only when there is something to compile, so that a warm cache may be read-only."""
    for folder in _folders():
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            _prune(folder)
            return folder
    _say(f"cannot write to {_root()}. Set SOUNDER_CACHE to keep compiled kernels.")
    spare = os.environ[_SPARE] = tempfile.mkdtemp(prefix="sounder-")
    atexit.register(shutil.rmtree, spare, ignore_errors=True)
    return Path(spare)


@functools.cache
def _say(what: str) -> None:
    if not in_worker():  # The caller needs the same code, and speaks for all.
        print(f"sounder: {what}", file=sys.stderr)


def _prune(folder: Path) -> None:
    """Delete what has not been used for a month."""
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                entry.unlink()


def read(name: str) -> bytes | None:
    """None if the entry is absent or damaged."""
    for folder in _folders():
        try:
            data = (folder / name).read_bytes()
        except OSError:
            continue
        digest, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if hashlib.sha256(code).digest() == digest:
            with contextlib.suppress(OSError):
                os.utime(folder / name)
            return code
    return None


def write(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the next run compiles again.
        (writable_folder() / name).write_bytes(hashlib.sha256(code).digest() + code)


def has(name: str) -> bool:
    return any(os.path.exists(folder / name) for folder in _folders())


def is_begun(name: str) -> bool:
    """Whether some process seems to be compiling an entry. One that was killed may have left it so."""
    return not has(name) and has(f"{name}.lock")


def spare_core() -> contextlib.AbstractContextManager[object]:
    """Return a lock that leaves one core to the caller, as each process that compiles must first load a compiler."""
    from filelock import FileLock

    return FileLock(writable_folder() / f"core-{os.getpid() % max(1, (os.cpu_count() or 1) - 1)}.lock")


@contextlib.contextmanager
def turn_to_write(name: str, what: str) -> Iterator[None]:
    """Let one process compile an entry while the others wait for it."""
    stopped = clock()
    from filelock import FileLock  # It takes longer to import than a kernel does to load.

    lock = FileLock(writable_folder() / f"{name}.lock")
    _say(f"compiling {what}...")
    try:
        with lock:
            yield
    finally:
        _spent.seconds = time.perf_counter() - stopped
