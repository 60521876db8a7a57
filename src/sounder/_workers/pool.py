"""What every backend offers: start a worker, call its methods, hear back."""

import contextlib
import io
import marshal
import pkgutil
import traceback
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import cloudpickle

from sounder import errors
from sounder._workers.block import Block, Fields

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
"""Set to 1 in workers: each has one core's worth of work."""


class Reply(NamedTuple):
    """The result of a worker's oldest unanswered call."""

    rank: int
    value: Any


class Lost(NamedTuple):
    """A worker died or hung. It is gone, with its unanswered calls, until `start` replaces it."""

    rank: int
    reason: str


class Dismissed(BaseException):
    """Raised in a worker's main thread, wherever it is, when the pool closes or the caller is gone."""


class Pool(ABC):
    """Workers numbered from 0. Each is an object, made by a factory, whose `close()` is called at the end."""

    shares_memory = True
    in_process = False

    def block(self, fields: Fields) -> Block:
        """Arrays that a factory or call may capture. See `submit` for when each side sees the other's writes."""
        return Block(fields)

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """A lock among workers that share memory, released if its holder dies."""
        return contextlib.nullcontext()

    def keep_in_step(self) -> None:  # noqa: B027
        """Say that from now on the workers are woken together, for short calls that should run side by side."""

    def put_caller_first(self) -> None:  # noqa: B027
        """Say, before they start, that workers should give way to the caller where they compete for a core."""

    @abstractmethod
    def start(self, rank: int, factory: Callable[[], Any]) -> bool:
        """Begin making a worker, or replacing a lost one. False if there is no longer room for it."""

    @abstractmethod
    def submit(
        self, rank: int, method: str, *args: Any, send: Sequence[Block] = (), fetch: Sequence[Block] = ()
    ) -> None:
        """Queue a call. Keep `args` small; arrays go in blocks.

        The worker sees `send` at least as new as now, and the caller sees `fetch` as the call left it once
        the reply is received. A call to a worker whose loss has not been received yet is dropped.
        """

    @abstractmethod
    def receive(self, timeout: float) -> Reply | Lost | None:
        """The next event, or None after `timeout` seconds. Raises what a factory or a call raised."""

    @abstractmethod
    def close(self) -> None:
        """Close every worker, by force after about a second."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load_ahead(names: Sequence[str]) -> None:
    """Import each `package.module`, and call each `package.module:function`."""
    for name in names:
        if callable(found := pkgutil.resolve_name(name)):
            found()


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names in code, which cloudpickle drops, so that a worker's traceback shows the user's lines."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, types.CodeType):
            return marshal.loads, (marshal.dumps(obj),)
        return super().reducer_override(obj)


def pack_factory(factory: Callable[[], Any]) -> bytes:
    """A factory as bytes, lambdas and classes from scripts and notebooks included."""
    try:
        _Pickler(packed := io.BytesIO()).dump(factory)
        return packed.getvalue()
    except Exception as error:
        raise errors.ConfigError(
            f"Your code cannot be sent to a worker: {type(error).__name__}: {error}. Create open files, "
            "locks and connections inside the function that needs them, or use workers=1."
        ) from error


def portable_error(error: BaseException, rank: int) -> errors.SounderError:
    """An error from a worker in a form that any process can unpickle, with the user's traceback in it."""
    if isinstance(error, errors.SounderError) and type(error).__module__ == errors.__name__:
        return type(error)(str(error))
    return errors.WorkerError(f"Worker {rank} raised:\n\n{''.join(traceback.format_exception(error))}")
