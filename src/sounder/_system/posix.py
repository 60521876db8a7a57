"""Linux and macOS. Nothing that processes share here has a name in the file system, so nothing can leak."""

import contextlib
import fcntl
import mmap
import os
import resource
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import reduction
from typing import Any

from sounder.errors import ConfigError

INTERRUPTION = signal.SIGHUP
"""A signal that ends a wait of the main thread, when `signal_main_thread` raises it."""
command_line = shlex.join


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):  # It is not limited by `/dev/shm`.
        return os.memfd_create("sounder")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _FileLock:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __enter__(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def __exit__(self, *exception: object) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


class _HandedLock(_FileLock):
    def __init__(self, duplicate: Any = None) -> None:
        super().__init__(_nameless_file() if duplicate is None else duplicate.detach())
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _HandedLock, (reduction.DupFd(self._descriptor),)


new_lock = _HandedLock
"""A lock that `multiprocessing` can hand to a process, and that is released when its holder dies."""


class _MemoryFile:
    """Memory that grows by a part at a time, and a `lock` among the processes that share it."""

    def __init__(self) -> None:
        self.descriptor, self._size = _nameless_file(), 0
        self.lock = _FileLock(self.descriptor)

    def add(self, size: int) -> tuple[int, int]:
        """The address of `size` more zero bytes, for `map_memory`."""
        offset, size = self._size, -(-size // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        os.ftruncate(self.descriptor, offset + size)
        if hasattr(os, "posix_fallocate"):  # Fail now, not with a bus error at the first write.
            os.posix_fallocate(self.descriptor, offset, size)
        self._size += size
        return self.descriptor, offset

    def close(self) -> None:
        os.close(self.descriptor)


new_memory = _MemoryFile


def map_memory(address: tuple[int, int], size: int) -> mmap.mmap:
    return mmap.mmap(address[0], size, offset=address[1])


def physical_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_descriptors(count: int) -> None:
    """Make room for `count` more open files, or say what the limit must be."""
    needed = len(os.listdir("/dev/fd")) + count
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or needed <= soft:
        return
    if hard != resource.RLIM_INFINITY and needed > hard:
        raise ConfigError(
            f"This many workers need {needed} file descriptors, and the limit is {hard}. "
            "Raise it (ulimit -n) or use fewer workers."
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))


def launch(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a process in a group of its own, so that Ctrl-C does not reach it."""
    return subprocess.Popen(command, process_group=0, **options)


def launch_python(
    arguments: Sequence[str],
    variables: Mapping[str, str],
    sockets: Sequence[socket.socket],
    memory: _MemoryFile,
) -> "subprocess.Popen[bytes]":
    """This interpreter again, with no input. It can map `memory`, and must call `take_sockets`."""
    handed = [memory.descriptor, *(each.fileno() for each in sockets)]
    command = [sys.executable, *arguments, ",".join(map(str, handed))]
    return launch(command, env=variables, stdin=subprocess.DEVNULL, pass_fds=handed)


def take_sockets() -> list[socket.socket]:
    handed = [int(word) for word in sys.argv.pop().split(",")]
    for descriptor in handed:
        os.set_inheritable(descriptor, False)
    return [socket.socket(fileno=descriptor) for descriptor in handed[1:]]


def found_family() -> Callable[[], object]:
    """Call it in a launched process. The result ends that process and all that it has started since."""
    return lambda: os.killpg(0, signal.SIGKILL)


def kill_family(process: "subprocess.Popen[bytes]") -> None:
    """End a launched process, if it still runs, and all that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def signal_main_thread(number: int) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, number)
