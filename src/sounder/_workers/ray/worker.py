"""The Ray actor that holds one worker, and the blocks that it keeps copies of."""

import functools
import os
import pickle
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from sounder._version import __version__
from sounder._workers.block import Block, Fields
from sounder._workers.pool import Dismissed, load_ahead, portable_error
from sounder._workers.ray.code import Importer, ModuleSource
from sounder._workers.ray.internals import Note
from sounder._workers.watch import watch
from sounder.errors import ConfigError, SounderError

INLINE_BYTES = 90_000
"""Past 100 KB, Ray puts an argument or a result in its object store."""
_TICK_SECONDS = 0.25

replicas: dict[str, "ReplicatedBlock"] = {}
"""This process's copy of each block, by identity."""


class ReplicatedBlock(Block):
    """A block that pickles as its identity. A process that has not met it before gets a zeroed copy."""

    def __init__(self, fields: Fields, identity: str | None = None) -> None:
        super().__init__(fields)
        self.identity = identity or uuid.uuid4().hex
        replicas[self.identity] = self
        self.packed = pickle.dumps(self)
        """It stands for the block in a call, as pickling the fields each time would take longer than the data."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _replica, (self.fields, self.identity)


def _replica(fields: Fields, identity: str) -> ReplicatedBlock:
    return replicas.get(identity) or ReplicatedBlock(fields, identity)


_unpacked: Callable[[bytes], Block] = functools.cache(pickle.loads)


class Host:
    """Every answer is a pickled `(error, value)`, then the bytes of each fetched block."""

    def __init__(self, rank: int, timeout: float | None, dismissal: Note, pulse: Note, hang: Note) -> None:
        self._rank = rank
        self._worker: Any = None
        self._failure: SounderError | None = None
        self._busy = self._dismissed = False
        signal.signal(signal.SIGHUP, self._dismiss)
        threading.Thread(target=self._guard, args=(timeout, dismissal, pulse, hang), daemon=True).start()

    def preload(self, modules: Sequence[str], version: str) -> tuple[Any, ...]:
        def run() -> None:
            if version != __version__:
                raise ConfigError(
                    f"Worker {self._rank} is on a node with Sounder {__version__}, and this is {version}. "
                    "Install the same version on every node."
                )
            load_ahead(modules)

        return self._answer(run)

    def make(self, factory: bytes, sources: Mapping[str, ModuleSource]) -> tuple[Any, ...]:
        def run() -> None:
            sys.meta_path.insert(0, Importer(sources))
            self._worker = pickle.loads(factory)()

        return self._answer(run)

    def call(self, message: bytes, *large: np.ndarray) -> tuple[Any, ...] | bytes:
        """`message` lists the blocks sent with their bytes, or with None for the next of `large`.

        A short answer is pickled once more, since Ray passes bytes on with far less work than anything else.
        """
        fetched: list[Block] = []

        def run() -> Any:
            method, args, sent, fetch = pickle.loads(message)
            stored = iter(large)
            for name, version, data in sent:
                block = _unpacked(name)
                block.bytes[:] = next(stored) if data is None else np.frombuffer(data, np.uint8)
                block.version = version
            fetched.extend(map(_unpacked, fetch))
            return getattr(self._worker, method)(*args)

        answer = self._answer(run)
        if sum(block.bytes.size for block in fetched) > INLINE_BYTES:
            return (*answer, *(block.bytes for block in fetched))
        return pickle.dumps((*answer, *(block.bytes.tobytes() for block in fetched)))

    def ping(self) -> tuple[Any, ...]:
        return (pickle.dumps((None, None)),)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
        sys.stdout.flush()
        sys.stderr.flush()

    def _answer(self, run: Callable[[], Any]) -> tuple[Any, ...]:
        error = self._failure
        try:
            try:
                self._busy = True
                if error is None and not self._dismissed:
                    return (pickle.dumps((None, run()), pickle.HIGHEST_PROTOCOL),)
            finally:
                self._busy = False
        except Dismissed:
            pass
        except Exception as raised:
            error = portable_error(raised, self._rank)
            if self._worker is None:  # The calls queued behind a failed start fail for the same reason.
                self._failure = error
        return (pickle.dumps((error, None)),)

    def _dismiss(self, *signal_arguments: object) -> None:
        self._dismissed = True
        if self._busy:
            raise Dismissed

    def _guard(self, timeout: float | None, dismissal: Note, pulse: Note, hang: Note) -> None:
        """Show the caller a pulse, end the process on a hang, and cut the calls short when dismissed."""
        while True:
            time.sleep(_TICK_SECONDS)
            if not self._busy:
                continue
            if dismissal.read():
                return signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)
            if timeout is not None:
                pulse.write(str(time.monotonic()))
                if place := watch.overdue(timeout):
                    hang.write(place)
                    os._exit(1)
