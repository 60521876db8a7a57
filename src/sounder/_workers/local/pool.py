"""Workers as fresh interpreters on this machine, with sockets for calls and shared memory for arrays."""

import contextlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from sounder._system import system
from sounder._workers.block import Block, Fields
from sounder._workers.local import scheduling
from sounder._workers.local.arena import Arena
from sounder._workers.local.channel import Channel
from sounder._workers.local.worker import ERROR, GRACE_SECONDS, HUNG
from sounder._workers.machine import usable_cores
from sounder._workers.pool import THREAD_VARIABLES, Lost, Pool, Reply, pack_factory

_BOOT = (
    "import json, sys; options = json.loads(sys.argv.pop(1)); sys.path[:] = options.pop('path'); "
    "from sounder._workers.local.worker import main; main(**options)"
)
_DESCRIPTORS_PER_WORKER = 6  # Two sockets, and one for each block that a scheme maps.
_PATROL_SECONDS = 0.25
_FROZEN_MARGIN = 5.0  # Loading a large library holds the interpreter lock for seconds, and stops the pulse.


class _Process:
    """A worker's process. It watches the other direction of `replies`, which closes however the caller ends."""

    def __init__(self, arena: Arena, **options: Any) -> None:
        (calls, their_calls), (replies, their_replies) = socket.socketpair(), socket.socketpair()
        self.calls, self.replies = Channel(calls), Channel(replies)
        with their_calls, their_replies:
            self.process = system.launch_python(
                ["-c", _BOOT, json.dumps(options | {"path": [str(entry) for entry in sys.path]})],
                os.environ | dict.fromkeys((*THREAD_VARIABLES, "SOUNDER_WORKER"), "1"),
                [their_calls, their_replies],
                arena.memory,
            )

    def end(self, wait: float) -> str:
        """Give the process `wait` seconds, kill whatever is left of its family, and say how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(wait)
        system.kill_family(self.process)
        code = self.process.wait()
        self.calls.socket.close()
        self.replies.socket.close()
        return (
            f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )


class LocalPool(Pool):
    def __init__(self, size: int, *, timeout: float | None, preload: Sequence[str]) -> None:
        if sys.platform != "win32":
            system.require_descriptors(_DESCRIPTORS_PER_WORKER * size + 16)
        self._timeout = timeout
        self._preload = list(preload)
        self._arena = Arena()
        self._pulses = self._arena.allocate({"time": ((size,), "f8")})
        self._processes: dict[int, _Process] = {}
        self._selector = selectors.DefaultSelector()
        self._events: deque[Reply | Lost | Exception] = deque()
        self._patrolled = time.monotonic()
        self._size, self._gives_way = size, False
        self._closed = False
        try:
            for rank in range(size):
                self._spawn(rank)
        except BaseException:
            self.close()
            raise

    def block(self, fields: Fields) -> Block:
        return self._arena.allocate(fields)

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        return self._arena.memory.lock

    def keep_in_step(self) -> None:
        scheduling.pin({rank: process.process.pid for rank, process in self._processes.items()})

    def put_caller_first(self) -> None:
        self._gives_way = self._size >= usable_cores()

    def start(self, rank: int, factory: Callable[[], Any]) -> bool:
        packed = pack_factory(factory)
        if rank not in self._processes:
            self._spawn(rank)
        if self._gives_way:  # Before the factory runs, so that the threads which it starts inherit it.
            scheduling.lower_priority(self._processes[rank].process.pid)
        self._processes[rank].calls.send((self._pulses, packed))
        return True

    def submit(
        self, rank: int, method: str, *args: Any, send: Sequence[Block] = (), fetch: Sequence[Block] = ()
    ) -> None:
        if (process := self._processes.get(rank)) is not None:  # One that has died is reported by `receive`.
            process.calls.send((method, args))

    def raise_signal(self, rank: int, number: int) -> None:
        """Have a worker raise a signal in itself, in the middle of a call too. Windows cannot send one."""
        if (process := self._processes.get(rank)) is not None:
            process.replies.send(int(number))

    def receive(self, timeout: float) -> Reply | Lost | None:
        now = time.monotonic()
        deadline = now + timeout
        while not self._events:
            until = min(deadline, now + _PATROL_SECONDS)
            for rank in self._readable(max(until - now, 0)):
                self._read(rank)
            now = time.monotonic()
            if now - self._patrolled >= _PATROL_SECONDS:
                self._patrol(now)
            if not self._events and now >= deadline:
                return None
        event = self._events.popleft()
        if isinstance(event, Exception):
            raise event
        return event

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for process in self._processes.values():
            process.replies.hang_up()
            process.calls.hang_up()
        deadline = time.monotonic() + GRACE_SECONDS
        for process in self._processes.values():
            process.end(max(0.0, deadline - time.monotonic()))
        self._selector.close()
        self._arena.memory.close()

    def _spawn(self, rank: int) -> None:
        self._pulses["time"][rank] = 0
        process = self._processes[rank] = _Process(
            self._arena, rank=rank, timeout=self._timeout, preload=self._preload
        )
        self._selector.register(process.replies.socket, selectors.EVENT_READ, rank)

    def _readable(self, timeout: float) -> list[int]:
        if not self._processes:  # Windows refuses to wait on no sockets.
            time.sleep(timeout)
            return []
        return [key.data for key, _ in self._selector.select(timeout)]

    def _read(self, rank: int) -> None:
        try:
            messages = self._processes[rank].replies.read()
        except EOFError:
            return self._lose(rank)
        for kind, value in messages:
            if kind == HUNG:
                return self._lose(rank, value)
            self._events.append(value if kind == ERROR else Reply(rank, value))

    def _patrol(self, now: float) -> None:
        """Find workers that cannot report on themselves: frozen, or dead while a child holds their socket."""
        self._patrolled = now
        for rank, process in list(self._processes.items()):
            pulse = self._pulses["time"][rank]
            if process.process.poll() is not None:
                if rank not in self._readable(0):
                    self._lose(rank)
            elif self._timeout is not None and pulse and now - pulse > self._timeout + _FROZEN_MARGIN:
                self._lose(rank, f"gave no sign of life for {now - pulse:.0f} s")

    def _lose(self, rank: int, reason: str | None = None) -> None:
        process = self._processes.pop(rank)
        self._selector.unregister(process.replies.socket)
        ending = process.end(0 if reason else GRACE_SECONDS)
        self._events.append(Lost(rank, reason or ending))
