"""One worker in the caller's process, where a debugger works."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from sounder._workers.block import Block
from sounder._workers.pool import Pool, Reply


class InlinePool(Pool):
    """Runs each call when its reply is asked for."""

    in_process = True

    def __init__(self) -> None:
        self._worker: Any = None
        self._calls: deque[tuple[str, tuple[Any, ...]]] = deque()

    def start(self, rank: int, factory: Callable[[], Any]) -> bool:
        self._worker = factory()
        return True

    def submit(
        self, rank: int, method: str, *args: Any, send: Sequence[Block] = (), fetch: Sequence[Block] = ()
    ) -> None:
        self._calls.append((method, args))

    def receive(self, timeout: float) -> Reply | None:
        if not self._calls:
            return None
        method, args = self._calls.popleft()
        return Reply(0, getattr(self._worker, method)(*args))

    def close(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()
