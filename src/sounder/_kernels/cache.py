"""Compiled kernels on disk. A file is named by what went into it, so installs of the same code share it."""

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_UNUSED_SECONDS = 30 * 86_400
_DIGEST_BYTES = 32


def in_worker() -> bool:
    return "SOUNDER_WORKER" in os.environ


def _root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("SOUNDER_CACHE") or home / "sounder")


@functools.cache
def _writable_folder() -> Path:
    """Asked for only when there is something to compile, so that a warm cache may be read-only."""
    root = _root()
    try:
        (root / "kernels").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root / "kernels").close()
    except OSError:
        print(
            f"sounder: cannot write to {root}. Set SOUNDER_CACHE to keep compiled kernels.", file=sys.stderr
        )
        os.environ["SOUNDER_CACHE"] = tempfile.mkdtemp(prefix="sounder-")  # Workers inherit it.
        return _writable_folder.__wrapped__()
    _prune(root / "kernels")
    return root / "kernels"


@functools.cache
def _announce(what: str) -> None:
    if not in_worker():  # The caller needs the same code, and speaks for all.
        print(f"sounder: compiling {what}...", file=sys.stderr)


def _prune(folder: Path) -> None:
    """Delete what has not been used for a month."""
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - entry.stat().st_mtime > _UNUSED_SECONDS:
                entry.unlink()


def read(name: str) -> bytes | None:
    """None if the entry is absent or damaged."""
    file = _root() / "kernels" / name
    try:
        data = file.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(file)
    digest, code = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


def write(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the next run compiles again.
        (_writable_folder() / name).write_bytes(hashlib.sha256(code).digest() + code)


@contextlib.contextmanager
def turn_to_write(name: str, what: str) -> Iterator[None]:
    """Let one process compile an entry while the others wait for it."""
    from filelock import FileLock  # It takes longer to import than a kernel does to load.

    lock = FileLock(_writable_folder() / f"{name}.lock")
    _announce(what)
    with lock:
        yield
