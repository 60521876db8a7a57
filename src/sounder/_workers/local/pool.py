"""Workers as fresh interpreters on this machine, with pipes for calls and shared memory for arrays."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from sounder._workers.block import Block, Fields
from sounder._workers.local import posix
from sounder._workers.local.pinning import pin
from sounder._workers.local.worker import ERROR, GRACE_SECONDS, HUNG
from sounder._workers.machine import usable_cores
from sounder._workers.pool import THREAD_VARIABLES, Lost, Pool, Reply, pack_factory

_BOOT = (
    "import json, sys; options = json.loads(sys.argv.pop()); sys.path[:] = options.pop('path'); "
    "from sounder._workers.local.worker import main; main(**options)"
)
_DESCRIPTORS_PER_WORKER = 6  # Two pipes, and one for each block that a scheme maps.
_PATROL_SECONDS = 0.25
_NICENESS = 6  # A quarter of the caller's weight. Lower still, they would starve beside other programs.
_FROZEN_MARGIN = 5.0  # Loading a large library holds the interpreter lock for seconds, and stops the pulse.


class _Process:
    """A worker's process, in a group of its own so that Ctrl-C reaches only the caller."""

    def __init__(self, inherited: Sequence[int], **options: Any) -> None:
        calls, self.calls = os.pipe()
        replies, their_replies = os.pipe()
        options |= {"calls": calls, "replies": their_replies, "path": [str(entry) for entry in sys.path]}
        self.process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, json.dumps(options)],
            stdin=subprocess.DEVNULL,
            pass_fds=[calls, their_replies, *inherited],
            env=os.environ | dict.fromkeys((*THREAD_VARIABLES, "SOUNDER_WORKER"), "1"),
            process_group=0,
        )
        os.close(calls)
        os.close(their_replies)
        self.inbox = posix.Inbox(replies)

    def end(self, wait: float) -> str:
        """Give the process `wait` seconds, kill whatever is left of its group, and say how it ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(wait)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        code = self.process.wait()
        os.close(self.calls)
        os.close(self.inbox.descriptor)
        return (
            f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with {code}"
        )


class LocalPool(Pool):
    def __init__(self, size: int, *, timeout: float | None, preload: Sequence[str]) -> None:
        posix.require_descriptors(_DESCRIPTORS_PER_WORKER * size + 16)
        self._timeout = timeout
        self._preload = list(preload)
        self._arena = posix.Arena()
        self._pulses = self._arena.allocate({"time": ((size,), "f8")})
        # Nothing is written to the lifeline. Workers see it close, however this process ends.
        self._their_lifeline, self._lifeline = os.pipe()
        self._processes: dict[int, _Process] = {}
        self._ranks: dict[int, int] = {}
        self._poll = select.poll()
        self._events: deque[Reply | Lost | Exception] = deque()
        self._patrolled = time.monotonic()
        self._size, self._niceness = size, 0
        self._closed = False
        try:
            for rank in range(size):
                self._spawn(rank)
        except BaseException:
            self.close()
            raise

    def block(self, fields: Fields) -> Block:
        return self._arena.allocate(fields)

    def lock(self) -> posix.FileLock:
        return posix.FileLock(self._arena.descriptor)

    def keep_in_step(self) -> None:
        pin({rank: process.process.pid for rank, process in self._processes.items()})

    def put_caller_first(self) -> None:
        self._niceness = _NICENESS if self._size >= usable_cores() else 0

    def start(self, rank: int, factory: Callable[[], Any]) -> bool:
        packed = pack_factory(factory)
        if rank not in self._processes:
            self._spawn(rank)
        if self._niceness:  # Set before the factory runs, so that the threads which it starts inherit it.
            with contextlib.suppress(OSError):
                own = os.getpriority(os.PRIO_PROCESS, 0)
                os.setpriority(os.PRIO_PROCESS, self._processes[rank].process.pid, own + self._niceness)
        self._write(rank, (self._pulses, packed))
        return True

    def submit(
        self, rank: int, method: str, *args: Any, send: Sequence[Block] = (), fetch: Sequence[Block] = ()
    ) -> None:
        self._write(rank, (method, args))

    def receive(self, timeout: float) -> Reply | Lost | None:
        now = time.monotonic()
        deadline = now + timeout
        while not self._events:
            until = min(deadline, now + _PATROL_SECONDS)
            for descriptor, _ in self._poll.poll(1000 * max(until - now, 0)):
                self._read(self._ranks[descriptor])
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
        os.close(self._lifeline)
        deadline = time.monotonic() + GRACE_SECONDS
        for process in self._processes.values():
            process.end(max(0.0, deadline - time.monotonic()))
        os.close(self._their_lifeline)
        self._arena.close()

    def _spawn(self, rank: int) -> None:
        self._pulses["time"][rank] = 0
        process = self._processes[rank] = _Process(
            [self._their_lifeline, self._arena.descriptor],
            rank=rank,
            lifeline=self._their_lifeline,
            timeout=self._timeout,
            preload=self._preload,
        )
        self._ranks[process.inbox.descriptor] = rank
        self._poll.register(process.inbox.descriptor, select.POLLIN)

    def _write(self, rank: int, message: Any) -> None:
        # A worker that has died is reported by `receive`.
        if (process := self._processes.get(rank)) is not None:
            with contextlib.suppress(BrokenPipeError):
                posix.write_message(process.calls, message)

    def _read(self, rank: int) -> None:
        try:
            messages = self._processes[rank].inbox.read()
        except EOFError:
            return self._lose(rank)
        for kind, value in messages:
            if kind == HUNG:
                return self._lose(rank, value)
            self._events.append(value if kind == ERROR else Reply(rank, value))

    def _patrol(self, now: float) -> None:
        """Find workers that cannot report on themselves: frozen, or dead while a child holds their pipe."""
        self._patrolled = now
        for rank, process in list(self._processes.items()):
            pulse = self._pulses["time"][rank]
            if process.process.poll() is not None:
                if process.inbox.descriptor not in dict(self._poll.poll(0)):
                    self._lose(rank)
            elif self._timeout is not None and pulse and now - pulse > self._timeout + _FROZEN_MARGIN:
                self._lose(rank, f"gave no sign of life for {now - pulse:.0f} s")

    def _lose(self, rank: int, reason: str | None = None) -> None:
        process = self._processes.pop(rank)
        self._poll.unregister(process.inbox.descriptor)
        ending = process.end(0 if reason else GRACE_SECONDS)
        self._events.append(Lost(rank, reason or ending))
