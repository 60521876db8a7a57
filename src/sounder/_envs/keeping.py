"""Environments that stay open while a worker lays its batches out again."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


class Keeper:
    """It holds environments that were closed while it was `keeping`, for whoever next opens the same index.

    So an environment keeps what it carries from one episode to the next, such as the level of a curriculum.
    """

    def __init__(self) -> None:
        self._kept: dict[int, Any] = {}
        self._is_keeping = False

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        self._is_keeping = True
        try:
            yield
        finally:
            self._is_keeping = False

    def offer(self, index: int, env: Any) -> bool:
        """Return whether it has taken an environment that would otherwise be closed."""
        if self._is_keeping:
            self._kept[index] = env
        return self._is_keeping

    def take(self, index: int) -> Any:
        """Return the environment that had this index, or None."""
        return self._kept.pop(index, None)

    def close(self, release: Callable[[Any], None]) -> None:
        while self._kept:
            release(self._kept.popitem()[1])
