"""Where workers live. A backend carries opaque calls and arrays, and knows no reinforcement learning."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

from sounder._process import streams
from sounder._workers.machine import usable_cores
from sounder._workers.pool import Pool
from sounder.errors import ConfigError, _import_extra, _unknown


def _require_backend(backend: str, address: str | None) -> None:
    if backend == "ray":
        if sys.platform == "win32":
            raise ConfigError("backend='ray' does not run on Windows. Use local workers, or WSL.")
        _import_extra("ray", "ray")
    elif backend != "local":
        raise _unknown("backend", backend, ["local", "ray"])
    elif address is not None:
        raise ConfigError("address names a Ray cluster, so it needs backend='ray'.")


def capacity(backend: str, address: str | None, cpus_per_worker: float) -> int:
    """How many workers there is room for. At least 1: with less, `open_pool` says what is missing."""
    _require_backend(backend, address)
    if backend == "local":
        return usable_cores()
    from sounder._workers.ray.cluster import room_for_workers

    return max(1, room_for_workers(address, cpus_per_worker))


@contextlib.contextmanager
def staying_connected(
    backend: str, address: str | None, workers: int | None, cpus_per_worker: float
) -> Iterator[None]:
    """Keep Ray connected, and a private cluster running, while one pool after another is opened and closed."""
    _require_backend(backend, address)
    with contextlib.ExitStack() as connection:
        if backend == "ray":
            from sounder._workers.ray.cluster import Cluster

            connection.callback(Cluster(address, workers or usable_cores(), cpus_per_worker).leave)
        yield


def open_pool(
    backend: str,
    size: int,
    *,
    timeout: float | None = None,
    address: str | None = None,
    cpus_per_worker: float = 1.0,
    preload: Sequence[str] = (),
) -> Pool:
    """A pool for `size` workers. One local worker with no `timeout` lives in this process.

    `timeout` limits each stretch of code that a worker runs inside `with watch:`. Workers `load_ahead`
    what `preload` names at once, so that they start up while the caller prepares their jobs.
    """
    _require_backend(backend, address)
    streams.occupy_descriptors()
    if backend == "ray":
        from sounder._workers.ray.pool import RayPool

        return RayPool(
            size, timeout=timeout, address=address, cpus_per_worker=cpus_per_worker, preload=preload
        )
    if size == 1 and timeout is None:
        from sounder._workers.inline import InlinePool

        return InlinePool()
    from sounder._workers.local.pool import LocalPool

    return LocalPool(size, timeout=timeout, preload=preload)
