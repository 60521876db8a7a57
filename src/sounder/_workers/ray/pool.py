"""Workers as Ray actors, on any node, with blocks copied to and from them."""

import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from sounder._version import __version__
from sounder._workers.block import Block, Fields
from sounder._workers.local.worker import GRACE_SECONDS
from sounder._workers.pool import THREAD_VARIABLES, Lost, Pool, Reply, pack_factory
from sounder._workers.ray.cluster import Cluster, Reservation
from sounder._workers.ray.code import LocalModules
from sounder._workers.ray.internals import Note, when_done
from sounder._workers.ray.worker import INLINE_BYTES, Host, ReplicatedBlock, replicas

_PATROL_SECONDS = 1.0
_FROZEN_MARGIN = 10.0  # Loading a large library holds the interpreter lock for seconds, and stops the pulse.


class _Call:
    """A call with the blocks that it will `fetch`, or with None if it is the pool's own. Ray fills in its `answer`."""

    def __init__(self, reference: Any, fetch: Sequence[Block] | None) -> None:
        self.reference, self.fetch = reference, fetch
        self.answer: Any = None


class _RemoteWorker:
    """The caller's record of one worker. It joins the `answered` whenever an answer comes."""

    def __init__(self, rank: int, reservation: Reservation, answered: "SimpleQueue[_RemoteWorker]") -> None:
        self.rank, self.reservation, self._answered = rank, reservation, answered
        self.handle: Any = None
        self.pulse, self.hang = Note(), Note()
        self.calls: deque[_Call] = deque()
        self.versions: dict[Block, int] = {}
        self.has_answered = False
        self.last_pulse = ""
        self.last_heard = time.monotonic()

    def expect(self, reference: Any, fetch: Sequence[Block] | None = None) -> None:
        if not self.calls:
            self.last_heard = time.monotonic()
        self.calls.append(call := _Call(reference, fetch))

        def take(answer: Any) -> None:
            call.answer = answer
            self._answered.put(self)

        when_done(reference, take)

    @property
    def has_answer(self) -> bool:
        """Whether the oldest call has. A short answer may overtake a long one."""
        return bool(self.calls) and self.calls[0].answer is not None

    def end(self) -> None:
        if self.handle is not None:
            ray.kill(self.handle)
        self.reservation.release()
        self.pulse.erase()
        self.hang.erase()


def _name(block: Block) -> bytes:
    assert isinstance(block, ReplicatedBlock)
    return block.packed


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
        self._answered: SimpleQueue[_RemoteWorker] = SimpleQueue()
        self._patrolled = time.monotonic()
        self._closed = False
        self._cluster = Cluster(address, size, cpus_per_worker)
        try:
            for rank, reservation in enumerate(self._cluster.reserve(size)):
                self._actors[rank] = _RemoteWorker(rank, reservation, self._answered)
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
            self._actors[rank] = _RemoteWorker(rank, reservation, self._answered)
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
        large = [block for block in changed if block.bytes.size > INLINE_BYTES]
        sent = [(_name(x), x.version, None if x in large else x.bytes.tobytes()) for x in changed]
        message = pickle.dumps((method, args, sent, [*map(_name, fetch)]), pickle.HIGHEST_PROTOCOL)
        actor.expect(actor.handle.call.remote(message, *map(self._store, large)), tuple(fetch))
        actor.versions.update((block, block.version) for block in changed)

    def receive(self, timeout: float) -> Reply | Lost | None:
        deadline = time.monotonic() + timeout
        while True:
            if lost := self._patrol():
                return lost
            try:
                actor = self._answered.get(timeout=min(max(deadline - time.monotonic(), 0), _PATROL_SECONDS))
            except Empty:
                if time.monotonic() >= deadline:
                    return None
                continue
            if self._actors.get(actor.rank) is actor and actor.has_answer and (event := self._read(actor)):
                return event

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

    def _read(self, actor: _RemoteWorker) -> Reply | Lost | None:
        call = actor.calls.popleft()
        if actor.has_answer:
            self._answered.put(actor)
        if isinstance(call.answer, BaseException):
            return self._lose(actor.rank, actor.hang.read() or f"died. Ray says: {call.answer}")
        actor.has_answered, actor.last_heard = True, time.monotonic()
        answer, *fetched = pickle.loads(call.answer) if isinstance(call.answer, bytes) else call.answer
        failure, value = pickle.loads(answer)
        if failure is not None:
            raise failure
        if call.fetch is None:
            return None
        for block, data in zip(call.fetch, fetched, strict=True):
            block.bytes[:] = np.frombuffer(data, np.uint8)
        return Reply(actor.rank, value)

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
                if pulse != actor.last_pulse or actor.has_answer:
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
