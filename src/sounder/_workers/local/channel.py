"""Messages between a caller and a worker. They go by sockets, the only thing that every system can wait on."""

import contextlib
import pickle
import socket
import struct
from typing import Any

_HEADER = struct.Struct("Q")
_BUFFER_BYTES = 1 << 18
"""What can be sent before the other side reads. macOS would hold only 8 kB."""


class Channel:
    """One end of a `socket.socketpair()`."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever the user's `setdefaulttimeout` says.
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        if end.family in (socket.AF_INET, socket.AF_INET6):  # On Windows a pair is connected over loopback.
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.socket = end
        self._data = bytearray()

    def send(self, message: Any) -> None:
        """If the other side is gone, it is `read` that says so."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        try:  # noqa: SIM105  # It is in every round trip, and `suppress` takes three calls.
            self.socket.sendall(_HEADER.pack(len(payload)) + payload)
        except ConnectionError:
            pass

    def read(self) -> list[Any]:
        """The messages completed by one read: the writer of the rest may have stopped. Raises EOFError at the end."""
        try:
            chunk = self.socket.recv(1 << 16)
        except ConnectionError:
            chunk = b""
        if not chunk:
            raise EOFError
        data = self._data
        data += chunk
        messages = []
        while len(data) >= _HEADER.size and len(data) >= (end := _HEADER.size + _HEADER.unpack_from(data)[0]):
            messages.append(pickle.loads(data[_HEADER.size : end]))
            del data[:end]
        return messages

    def hang_up(self) -> None:
        """The other side reads to the end, even if a forked process has a copy of this socket."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
