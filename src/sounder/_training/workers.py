"""Opening the pool of workers that a plan calls for."""

from sounder._schemes.registry import WORKER_MODULES
from sounder._training.config import NO_ENV
from sounder._training.plan import Plan
from sounder._workers import open_pool
from sounder._workers.machine import require_memory
from sounder._workers.pool import Pool

_WORKER_BYTES, _ENV_BYTES = 70e6, 4e3
"""Lower bounds on the private memory of a worker and of an environment."""


def open_workers(plan: Plan) -> Pool:
    options = plan.options
    if options.steps == 0 or plan.config.source is NO_ENV:
        return open_pool("local", 1)
    workers, envs = options.workers or 1, options.envs or 1
    if options.backend == "local":
        size = int(workers * _WORKER_BYTES + (0 if plan.source.vectorized else envs * _ENV_BYTES))
        require_memory(size, f"{workers:,} workers with {envs:,} environments", "Use fewer.")
    return open_pool(
        options.backend,
        workers,
        timeout=options.step_timeout,
        address=options.address,
        cpus_per_worker=options.cpus_per_worker,
        preload=WORKER_MODULES,
    )
