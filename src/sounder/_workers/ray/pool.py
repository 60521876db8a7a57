"""Workers as Ray actors, on any node, with blocks copied to and from them."""

import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sounder._version import __version__
from sounder._workers.block import Block, Fields
from sounder._workers.local.worker import GRACE_SECONDS
from sounder._workers.pool import THREAD_VARIABLES, Lost, Pool, Reply, pack_factory
from sounder._workers.ray.cluster import Cluster, Reservation
from sounder._workers.ray.code import LocalModules
from sounder._workers.ray.internals import Note
from sounder._workers.ray.worker import Host, ReplicatedBlock, replicas

_INLINE_BYTES = 90_000  # Past 100 KB Ray would itself put an argument in its store, once for every call.
_PATROL_SECONDS = 1.0
_FROZEN_MARGIN = 10.0  # Loading a large library holds the interpreter lock for seconds, and stops the pulse.


class _RemoteWorker:
    """The caller's record of one worker."""

    def __init__(self, reservation: Reservation) -> None:
        self.reservation = reservation
        self.handle: Any = None
        self.pulse, self.hang = Note(), Note()
        # Each unanswered call with the blocks that it fetches; None for the pool's own calls.
        self.calls: deque[tuple[Any, Sequence[Block] | None]] = deque()
        self.versions: dict[Block, int] = {}
        self.has_answered = False
        self.last_pulse = ""
        self.last_heard = time.monotonic()

    def expect(self, reference: Any, fetch: Sequence[Block] | None = None) -> None:
        if not self.calls:
            self.last_heard = time.monotonic()
        self.calls.append((reference, fetch))

    def end(self) -> None:
        if self.handle is not None:
            ray.kill(self.handle)
        self.reservation.release()
        self.pulse.erase()
        self.hang.erase()


class RayPool(Pool):
    shares_memory = False

    def __init__(
        self,
        size: int,
        *,
        timeout: float | None,
        address: str | None,
        cpus_per_worker: float,
        preload: Sequence[str],
    ) -> None:
        self._timeout = timeout
        self._preload = list(preload)
        self._host = ray.remote(
            num_cpus=cpus_per_worker,
            runtime_env={"env_vars": dict.fromkeys(THREAD_VARIABLES, "1")},
            enable_task_events=False,
        )(Host)
        self._dismissal = Note()
        self._modules = LocalModules()
        self._sources: Any = {}
        self._blocks: list[ReplicatedBlock] = []
        self._stored: dict[Block, tuple[int, Any]] = {}
        self._actors: dict[int, _RemoteWorker] = {}
        self._patrolled = time.monotonic()
        self._closed = False
        self._cluster = Cluster(address, size, cpus_per_worker)
        try:
            self._actors = dict(enumerate(map(_RemoteWorker, self._cluster.reserve(size))))
            for rank in range(size):
                self._spawn(rank)
        except BaseException:
            self.close()
            raise

    def block(self, fields: Fields) -> Block:
        self._blocks.append(ReplicatedBlock(fields))
        return self._blocks[-1]

    def start(self, rank: int, factory: Callable[[], Any]) -> bool:
        packed = pack_factory(factory)
        if rank not in self._actors:
            reservation = self._cluster.reserve_another(len(self._actors))
            if reservation is None:
                return False
            self._actors[rank] = _RemoteWorker(reservation)
            self._spawn(rank)
        if self._modules.extend(packed):
            self._sources = ray.put(self._modules.sources)
        actor = self._actors[rank]
        actor.expect(actor.handle.make.remote(packed, self._sources))
        return True

    def submit(
        self, rank: int, method: str, *args: Any, send: Sequence[Block] = (), fetch: Sequence[Block] = ()
    ) -> None:
        actor = self._actors.get(rank)
        if actor is None:
            return
        changed = [block for block in send if actor.versions.get(block) != block.version]
        large = [block for block in changed if block.bytes.size > _INLINE_BYTES]
        sent = [
            (block, block.version, None if block in large else block.bytes.tobytes()) for block in changed
        ]
        message = pickle.dumps((method, args, sent, list(fetch)), pickle.HIGHEST_PROTOCOL)
        actor.expect(actor.handle.call.remote(message, *map(self._store, large)), tuple(fetch))
        actor.versions.update((block, block.version) for block in changed)

    def receive(self, timeout: float) -> Reply | Lost | None:
        deadline = time.monotonic() + timeout
        while True:
            if lost := self._patrol():
                return lost
            oldest = {actor.calls[0][0]: rank for rank, actor in self._actors.items() if actor.calls}
            wait = min(max(deadline - time.monotonic(), 0), _PATROL_SECONDS)
            if not oldest:
                time.sleep(wait)
            elif ready := ray.wait(list(oldest), timeout=wait)[0]:
                if event := self._read(oldest[ready[0]]):
                    return event
                continue
            if time.monotonic() >= deadline:
                return None

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for block in self._blocks:
            del replicas[block.identity]
        actors, self._actors = list(self._actors.values()), {}
        try:
            self._dismissal.write("closed")
            closing = [actor.handle.close.remote() for actor in actors if actor.handle is not None]
            ray.wait(closing, num_returns=len(closing), timeout=2 * GRACE_SECONDS)
            for actor in actors:
                actor.end()
            self._dismissal.erase()
        finally:
            self._stored.clear()
            self._sources = None
            self._cluster.leave()

    def _spawn(self, rank: int) -> None:
        actor = self._actors[rank]
        host = self._host.options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(actor.reservation.group)
        )
        actor.handle = host.remote(rank, self._timeout, self._dismissal, actor.pulse, actor.hang)
        actor.expect(actor.handle.preload.remote(self._preload, __version__))

    def _store(self, block: Block) -> Any:
        """The block's present version in the object store, where the workers of a node share one copy."""
        if block not in self._stored or self._stored[block][0] != block.version:
            self._stored[block] = (block.version, ray.put(block.bytes))
        return self._stored[block][1]

    def _read(self, rank: int) -> Reply | Lost | None:
        # To the back of the line: Ray names the first that is ready, so the last ranks could starve.
        actor = self._actors[rank] = self._actors.pop(rank)
        reference, fetch = actor.calls.popleft()
        try:
            answer, *fetched = ray.get(reference)
        except RayError as error:
            return self._lose(rank, actor.hang.read() or f"died. Ray says: {error}")
        actor.has_answered, actor.last_heard = True, time.monotonic()
        failure, value = pickle.loads(answer)
        if failure is not None:
            raise failure
        if fetch is None:
            return None
        for block, data in zip(fetch, fetched, strict=True):
            block.bytes[:] = data
        return Reply(rank, value)

    def _patrol(self) -> Lost | None:
        """Find the losses that no call would report: of a worker that is idle, not yet placed, or frozen."""
        now = time.monotonic()
        if now - self._patrolled < _PATROL_SECONDS:
            return None
        starting = not all(actor.has_answered for actor in self._actors.values())
        nodes = self._cluster.nodes() if starting else {}
        for rank, actor in self._actors.items():
            if not actor.has_answered:
                if actor.reservation.node not in nodes:
                    return self._lose(rank, "never started")
            elif now - actor.last_heard < _PATROL_SECONDS:
                continue
            elif not actor.calls:
                actor.expect(actor.handle.ping.remote())
            elif self._timeout is not None:
                pulse = actor.pulse.read()
                if pulse != actor.last_pulse or ray.wait([actor.calls[0][0]], timeout=0)[0]:
                    actor.last_pulse, actor.last_heard = pulse, now
                elif now - actor.last_heard > self._timeout + _FROZEN_MARGIN:
                    return self._lose(rank, f"gave no sign of life for {now - actor.last_heard:.0f} s")
        self._patrolled = now
        return None

    def _lose(self, rank: int, reason: str) -> Lost:
        actor = self._actors.pop(rank)
        node_lives = self._cluster.probe(actor.reservation.node)
        actor.end()
        return Lost(rank, reason if node_lives else "was lost with its node")
