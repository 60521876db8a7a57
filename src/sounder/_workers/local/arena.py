"""Blocks in memory that a caller shares with its workers."""

from typing import Any

from sounder._system import system
from sounder._workers.block import Block, Fields, size_of
from sounder.errors import ConfigError


class SharedBlock(Block):
    """It pickles as its address, which holds in every worker."""

    def __init__(self, fields: Fields, address: Any) -> None:
        super().__init__(fields, system.map_memory(address, size_of(fields)))
        self._address = address

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBlock, (self.fields, self._address)


class Arena:
    def __init__(self) -> None:
        self.memory = system.new_memory()
        self._size = 0

    def allocate(self, fields: Fields) -> SharedBlock:
        self._size += (size := size_of(fields))
        try:
            return SharedBlock(fields, self.memory.add(size))
        except OSError as error:
            raise ConfigError(
                f"Could not get {self._size / 1e6:,.1f} MB of shared memory ({error.strerror}). "
                "Use fewer environments or a shorter rollout."
            ) from error
