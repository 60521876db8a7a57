"""Standard streams that are closed, full, or have lost their reader."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any


def occupy_descriptors() -> None:
    """Point any closed standard descriptor at the null device, or the next file opened would get its output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class _Nowhere(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class _Forgiving:
    """A text stream that drops what it cannot write, and tries again with the next text."""

    def __init__(self, stream: Any) -> None:
        self._own = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @property
    def _stream(self) -> Any:
        return _Nowhere() if self._own is None or getattr(self._own, "closed", False) else self._own

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._discard()
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._discard()

    def _discard(self) -> None:
        """Empty the buffer into the null device. Python would fail on it again at exit, with the code 120."""
        with contextlib.suppress(OSError, AttributeError), open(os.devnull, "wb") as null:
            descriptor = self._stream.fileno()
            kept = os.dup(descriptor)
            try:
                os.dup2(null.fileno(), descriptor)
                self._stream.flush()
            finally:
                os.dup2(kept, descriptor)
                os.close(kept)


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """In here no write to `sys.stdout` or `sys.stderr` fails, whether it is Sounder's or the user's."""
    occupy_descriptors()
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr")}
    wrappers = {name: _Forgiving(each) for name, each in streams.items() if not isinstance(each, _Forgiving)}
    vars(sys).update(wrappers)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            wrapper.flush()
            if getattr(sys, name) is wrapper:
                setattr(sys, name, streams[name])
