"""Finding or starting a Ray cluster, and reserving room on it."""

import contextlib
import faulthandler
import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.util import placement_group, placement_group_table, remove_placement_group

from sounder._process import streams
from sounder._workers.machine import usable_cores
from sounder._workers.ray import internals
from sounder._workers.ray.head import Head
from sounder.errors import ConfigError

_START_SECONDS = 10.0
_REPLACE_SECONDS = 3.0
_CONNECT_SECONDS = 3.0
_SETTLE_SECONDS = 1.0


@contextlib.contextmanager
def _signals_kept() -> Iterator[None]:
    """Undo what connecting to Ray and leaving it do to signal handlers."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    dumps_faults = faulthandler.is_enabled()
    try:
        yield
    finally:
        if not dumps_faults:
            faulthandler.disable()
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None:
                    signal.signal(number, handler)


def _answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


def _named_address(address: str | None) -> str | None:
    return address or os.environ.get("RAY_ADDRESS")


def _check_address(address: str) -> None:
    """Refuse at once what Ray would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise ConfigError(
            f"address must be 'auto' or the head's HOST:PORT, not {address!r}. Run Sounder on a node of the "
            "cluster; Ray Client (ray://) is not supported."
        )
    if not _answers(host, port):
        raise ConfigError(f"Nothing answers at {address}. Start the cluster's head with `ray start --head`.")


class Reservation:
    """One worker's CPUs. Unlike an actor, it is granted by a live node before any process has to start."""

    def __init__(self, cpus: float, avoid: set[str]) -> None:
        selector = [{"ray.io/node-id": f"!in({','.join(avoid)})"}] if avoid else None
        self.group = placement_group([{"CPU": cpus}], bundle_label_selector=selector)
        self.node = ""

    def wait(self, deadline: float) -> bool:
        while (table := placement_group_table(self.group))["state"] != "CREATED":
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        self.node = table["bundles_to_node_id"][0]
        return True

    def release(self) -> None:
        remove_placement_group(self.group)


class Cluster:
    """The Ray that this process is connected to, the one at `address`, or else a private one."""

    def __init__(self, address: str | None, workers: int, cpus_per_worker: float) -> None:
        self._cpus = cpus_per_worker
        self._unreachable: set[str] = set()
        self._head: Head | None = None
        self._connected_here = not ray.is_initialized()
        if not self._connected_here:
            if address not in (None, "auto", current := ray.get_runtime_context().gcs_address):
                raise ConfigError(
                    f"This process is already connected to the Ray cluster at {current}, not {address}. "
                    "Leave address out, or call ray.shutdown() first."
                )
        elif address := _named_address(address):
            if address != "auto":
                _check_address(address)
            self._join(address)
        else:
            self._head = Head(math.ceil(workers * cpus_per_worker))
            self._join(self._head.address)

    def reserve(self, count: int) -> list[Reservation]:
        """Room for every worker, or an error that says how much is missing."""
        reservations = []
        if (room := self._capacity()) >= count:
            reservations = [Reservation(self._cpus, self._unreachable) for _ in range(count)]
            room, deadline = 0, time.monotonic() + _START_SECONDS
            try:
                for reservation in reservations:
                    if reservation.wait(deadline):
                        room, deadline = room + 1, time.monotonic() + _START_SECONDS
            finally:
                if room < count:
                    for reservation in reservations:
                        reservation.release()
        if room < count:
            raise ConfigError(
                f"{count} workers need {count * self._cpus:g} CPUs, and the Ray cluster has room for {room}: "
                f"{(count - room) * self._cpus:g} CPUs short. It has "
                f"{ray.cluster_resources().get('CPU', 0):g} in all, counting any that other jobs hold. "
                "Add nodes, or lower workers or cpus_per_worker."
            )
        return reservations

    def reserve_another(self, held: int) -> Reservation | None:
        """Room for one worker beside the `held` ones, if there is any."""
        if self._capacity() <= held:
            return None
        reservation = Reservation(self._cpus, self._unreachable)
        if reservation.wait(time.monotonic() + _REPLACE_SECONDS):
            return reservation
        reservation.release()
        return None

    def free_room(self) -> int:
        """How many workers fit beside the other jobs."""
        # CPUs that a pool has just given back are listed as held for a moment longer.
        whole, deadline = self._capacity(), time.monotonic() + _SETTLE_SECONDS
        while (
            room := self._workers_in(internals.free_cpus().values())
        ) < whole and time.monotonic() < deadline:
            time.sleep(0.05)
        return min(room, whole)

    def nodes(self) -> dict[str, Any]:
        """The nodes that are alive, by id."""
        alive = (node for node in ray.nodes() if node["Alive"])
        return {node["NodeID"]: node for node in alive if node["NodeID"] not in self._unreachable}

    def probe(self, node_id: str) -> bool:
        """Ask a node itself whether it is there. Ray lists a dead one as alive for many seconds."""
        node = self.nodes().get(node_id)
        if node is None or not _answers(node["NodeManagerAddress"], node["NodeManagerPort"]):
            self._unreachable.add(node_id)
        return node_id not in self._unreachable

    def leave(self) -> None:
        """Disconnect, unless the caller had connected, and stop the Ray that was started here, if any."""
        try:
            if self._connected_here:
                with _signals_kept(), internals.driver_settings():
                    ray.shutdown()
        finally:
            if self._head is not None:
                self._head.stop()

    def _capacity(self) -> int:
        return self._workers_in(node["Resources"].get("CPU", 0) for node in self.nodes().values())

    def _workers_in(self, cpus_by_node: Iterable[float]) -> int:
        return sum(int(cpus / self._cpus + 1e-9) for cpus in cpus_by_node)

    @streams.forgiving()
    def _join(self, address: str) -> None:
        try:
            with _signals_kept(), internals.driver_settings(loopback=self._head is not None):
                ray.init(address, logging_level=logging.ERROR)
        except BaseException as error:
            self.leave()
            if isinstance(error, Exception):
                raise ConfigError(f"Could not join the Ray cluster at {address!r}: {error}") from error
            raise


def room_for_workers(address: str | None, cpus_per_worker: float) -> int:
    """On the cluster that a pool would use. A private one is not started to ask: it has this machine's cores."""
    if not ray.is_initialized() and not _named_address(address):
        return usable_cores()
    cluster = Cluster(address, 0, cpus_per_worker)
    try:
        return cluster.free_room()
    finally:
        cluster.leave()
