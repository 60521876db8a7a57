"""Vectors whose size the simulator fixes. Such a simulator often allows only one connection, and only once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from sounder._envs import dialects
from sounder._envs.source import Source, env_context


def always_asking(source: Source, asked: int, size: int) -> Source:
    """Return the source of vectors of `size`, which is what `make(asked)` gave."""
    return dataclasses.replace(source, make=functools.partial(_make, source.make, asked), size=size)


def _make(make: Callable[[int], Any], asked: int, count: int) -> Any:
    return make(asked)


class Handover:
    """Keeps a probed vector of several environments open, for training in this process to go on with.

    A run uses the handover's `source`, and closes it before any other process opens the simulator.
    """

    def __init__(self, source: Source) -> None:
        self._make, self._release = source.make, source.release
        self._kept: Any = None
        self._in_training = False
        may_be_fixed = source.vectorized and not source.atari
        self.source = (
            dataclasses.replace(source, make=self.make, release=self.release) if may_be_fixed else source
        )

    def make(self, count: int) -> Any:
        role = env_context().role
        if self._kept is not None and (role == "probe" or (role == "train" and not self._in_training)):
            self._in_training |= role == "train"
            return self._kept
        env = self._make(count)
        if role == "probe" and (dialects.vector_size(env) or 1) > 1:
            self._kept = env
        return env

    def release(self, env: Any) -> None:
        if env is not self._kept:
            self._release(env)
        elif self._in_training:
            self.close()

    def close(self) -> None:
        kept, self._kept, self._in_training = self._kept, None, False
        if kept is not None:
            self._release(kept)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": None, "source": None}
