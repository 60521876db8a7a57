"""Where workers live. A backend carries opaque calls and arrays, and knows no reinforcement learning."""

from collections.abc import Sequence

from sounder._workers.pool import Pool
from sounder.errors import ConfigError, _import_extra, _unknown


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

    `timeout` limits each stretch of code that a worker runs inside `with watch:`. Workers import the
    `preload` modules at once, so that they start up while the caller prepares their jobs.
    """
    if backend == "ray":
        _import_extra("ray", "ray")
        from sounder._workers.ray.pool import RayPool

        return RayPool(
            size, timeout=timeout, address=address, cpus_per_worker=cpus_per_worker, preload=preload
        )
    if backend != "local":
        raise _unknown("backend", backend, ["local", "ray"])
    if address is not None:
        raise ConfigError("address names a Ray cluster, so it needs backend='ray'.")
    if size == 1 and timeout is None:
        from sounder._workers.inline import InlinePool

        return InlinePool()
    from sounder._workers.local.pool import LocalPool

    return LocalPool(size, timeout=timeout, preload=preload)
