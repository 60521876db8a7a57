"""The system calls behind local workers. Nothing here has a name in the file system, so nothing can leak."""

import fcntl
import mmap
import os
import pickle
import resource
import struct
import tempfile
from typing import Any

from sounder._workers.block import Block, Fields, size_of
from sounder.errors import ConfigError

_HEADER = struct.Struct("Q")


class SharedBlock(Block):
    """A block in an arena. It pickles as its address, which holds in every process that inherited the arena."""

    def __init__(self, fields: Fields, descriptor: int, offset: int) -> None:
        super().__init__(fields, mmap.mmap(descriptor, size_of(fields), offset=offset))
        self._address = (descriptor, offset)

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBlock, (self.fields, *self._address)


class Arena:
    """One anonymous file that grows by a block at a time. On Linux it is not limited by `/dev/shm`."""

    def __init__(self) -> None:
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("sounder")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        self._size = 0

    def allocate(self, fields: Fields) -> SharedBlock:
        offset = self._size
        size = -(-size_of(fields) // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        try:
            os.ftruncate(self.descriptor, offset + size)
            if hasattr(os, "posix_fallocate"):  # Fail now, not with a bus error at the first write.
                os.posix_fallocate(self.descriptor, offset, size)
            block = SharedBlock(fields, self.descriptor, offset)
        except OSError as error:
            raise ConfigError(
                f"Could not get {(offset + size) / 1e6:,.1f} MB of shared memory ({error.strerror}). "
                "Use fewer environments or a shorter rollout."
            ) from error
        self._size += size
        return block

    def close(self) -> None:
        os.close(self.descriptor)


class FileLock:
    """A lock between processes that the kernel releases when its holder dies."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __enter__(self) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_EX)

    def __exit__(self, *exception: object) -> None:
        fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def write_message(descriptor: int, message: Any) -> None:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    data = _HEADER.pack(len(payload)) + payload
    written = os.write(descriptor, data)
    while written < len(data):
        written += os.write(descriptor, memoryview(data)[written:])


class Inbox:
    """The reading end of a pipe. It never waits for the rest of a message, whose writer may have stopped."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._data = bytearray()

    def read(self) -> list[Any]:
        """The messages completed by one read. Raises EOFError once the writer is gone."""
        chunk = os.read(self.descriptor, 1 << 16)
        if not chunk:
            raise EOFError
        data = self._data
        data += chunk
        messages = []
        while len(data) >= _HEADER.size and len(data) >= (end := _HEADER.size + _HEADER.unpack_from(data)[0]):
            messages.append(pickle.loads(data[_HEADER.size : end]))
            del data[:end]
        return messages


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
