"""Every private name of Ray's that Sounder uses. They are why `pyproject.toml` bounds Ray's version."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from ray._private import ray_constants, state
from ray.experimental import internal_kv


@contextlib.contextmanager
def driver_settings(*, loopback: bool = False) -> Iterator[None]:
    """Around `ray.init` and `ray.shutdown`. Ray reads these from the environment only as it is imported."""
    settings = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True}  # Its handler would take SIGTERM for a crash.
    if loopback:  # Or Ray would swap 127.0.0.1 for the machine's own address, and this process listen there.
        settings["ENABLE_RAY_CLUSTER"] = False
    if "RAY_ENABLE_UV_RUN_RUNTIME_ENV" not in os.environ:  # Or `uv run` makes Ray upload the working folder.
        settings["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = False
    previous = {name: getattr(ray_constants, name) for name in settings}
    vars(ray_constants).update(settings)
    try:
        yield
    finally:
        vars(ray_constants).update(previous)


def free_cpus() -> dict[str, float]:
    """The CPUs that no job holds, by node id."""
    return {node: free.get("CPU", 0) for node, free in state.available_resources_per_node().items()}


def when_done(reference: Any, take: Callable[[Any], None]) -> None:
    """Have one of Ray's threads pass on a call's result or error. `ray.wait` takes longer for each call that is out."""
    reference._on_completed(take)


class Note:
    """Text in the cluster's key-value store, which reaches or leaves an actor while a call blocks it."""

    def __init__(self) -> None:
        self._key = f"sounder-{uuid.uuid4().hex}"

    def read(self) -> str:
        return (internal_kv._internal_kv_get(self._key) or b"").decode()

    def write(self, text: str) -> None:
        internal_kv._internal_kv_put(self._key, text.encode(errors="replace"))

    def erase(self) -> None:
        internal_kv._internal_kv_del(self._key)
