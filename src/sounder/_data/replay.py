"""The replay buffer: a log of observations, each with the step that led to it, of which the oldest are overwritten.

A row is known by its position, which counts all rows ever written. It never changes, so each is saved only once.
Rows of one environment are linked, so the buffer does not depend on how many there are, or on their speeds.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from sounder._data.batch import FIELD, Batch, as_table
from sounder._data.frames import Piece
from sounder._data.replay_kernels import STEP, follow_paths, link_rows
from sounder._specs.interface import Interface
from sounder._workers.block import Fields

_DTYPES = {"features": np.float32, "pixels": np.uint8}
_MOST_DRAWS, _ROWS_AT_ONCE = 64, 4096
_STEP_MASKS = "step_masks"
"""The masks that a step's later parts met. Its observation may have been stored before they were known."""


class Drawn(NamedTuple):
    """`[step + 1, sample]` positions, and `[step, sample]` for each move from one to the next."""

    path: np.ndarray
    is_step: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray


def replay_fields(
    interface: Interface, state: int, pieces: Sequence[Piece], capacity: int, fields: Mapping[str, int] = {}
) -> Fields:
    """`previous` is the environment's row before this one, and `older` the row with the frame before its own."""
    stacked = any(piece.frames > 1 for piece in pieces)
    row = {
        "kind": ((), np.uint8),
        "previous": ((), np.int64),
        "older": ((int(stacked),), np.int64),
        "actions": ((interface.actions.width,), np.float32),
        "rewards": ((), np.float32),
        "terminated": ((), bool),
        **({"durations": ((), np.float32)} if interface.duration else {}),
        "masks": ((interface.actions.logits if interface.masks else 0,), bool),
        **({_STEP_MASKS: ((interface.actions.logits,), bool)} if interface.next_masks else {}),
        "states": ((state,), np.float32),
        **{f"piece {n}": ((each.outer, each.inner), _DTYPES[each.table]) for n, each in enumerate(pieces)},
        **{FIELD + name: ((width,), np.float32) for name, width in fields.items()},
    }
    return {name: ((capacity, *shape), dtype) for name, (shape, dtype) in row.items()}


def rows_from_file(
    state: Mapping[str, Any],
    rows: dict[str, np.ndarray],
    pieces: Sequence[Piece],
    interface: Interface,
    fields: Mapping[str, int],
) -> dict[str, np.ndarray]:
    """Return saved rows for this interface. Their file's `state` has the capacities that lists had then."""
    then = state.get("capacities")
    if not then or list(then) == interface.observations.capacities:
        return rows
    return _moved(rows, pieces, interface.resized(then), interface, fields)


def _moved(
    rows: Mapping[str, np.ndarray],
    pieces: Sequence[Piece],
    before: Interface,
    after: Interface,
    fields: Mapping[str, int],
) -> dict[str, np.ndarray]:
    """Return some of a buffer's rows under other capacities. A field that grows with those has the options."""
    name = f"piece {[piece.table for piece in pieces].index('features')}"
    moved = {name: before.observations.moved(rows[name], after.observations)}
    grown = {FIELD + name for name, width in fields.items() if rows[FIELD + name].shape[1] != width}
    for masks in rows.keys() & {"masks", _STEP_MASKS, *grown} if after.actions.picks else ():
        moved[masks] = before.actions.moved(rows[masks], after.actions)
    return {**rows, **moved}


class Replay:
    """Values are kept as the environment gave them, so that normalisers may move."""

    def __init__(
        self,
        interface: Interface,
        state: int,
        pieces: Sequence[Piece],
        capacity: int,
        fields: Mapping[str, int] = {},
    ) -> None:
        self.pieces, self.capacity, self._fields = list(pieces), capacity, list(fields)
        columns = replay_fields(interface, state, pieces, capacity, fields)
        self.columns = {name: np.zeros(*column) for name, column in columns.items()}
        self.demonstrated = False
        """Whether its actions are a teacher's. Only then may a reward be unknown, which is kept as NaN."""
        self.following = np.zeros(capacity, np.int64)
        """The reverse of `previous`, or -1."""
        self.oldest = self.written = 0
        self._frames = max(piece.frames for piece in pieces)
        self._heads: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """The latest row of each environment of each stream."""

    def __len__(self) -> int:
        return self.written - self.oldest

    def __getitem__(self, at: tuple[str, np.ndarray]) -> np.ndarray:
        """A column's entries at some positions."""
        return self.columns[at[0]].take(at[1] % self.capacity, axis=0)

    def resize(
        self, pieces: Sequence[Piece], before: Interface, after: Interface, fields: Mapping[str, int]
    ) -> None:
        """Lay the rows out for other capacities. Only those in use are touched, so the rest still takes no memory."""
        self.pieces = list(pieces)
        for first in range(0, min(max(self.written, 1), self.capacity), _ROWS_AT_ONCE):
            part = slice(first, first + _ROWS_AT_ONCE)
            rows = _moved({name: x[part] for name, x in self.columns.items()}, pieces, before, after, fields)
            if not first:
                new = {
                    name: np.zeros((self.capacity, *x.shape[1:]), x.dtype)
                    for name, x in rows.items()
                    if x.shape[1:] != self.columns[name].shape[1:]
                }
            for name, column in new.items():
                column[part] = rows[name]
        self.columns |= new

    def free(self) -> None:
        """Give up the memory for good, although a traceback or a cycle of references may still hold this object."""
        del self.columns, self.following

    def add(self, batch: Batch, actions: np.ndarray | None = None, stream: str = "") -> None:
        """Add a batch's valid steps, with other `actions` if given. It must have kept their final observations.

        The batches of one `stream` follow each other without a gap, until it is interrupted.
        """
        indices = batch.indices[0].tolist()
        heads = np.array([self._heads[stream].get(index, -1) for index in indices])
        made = np.empty((5, 2 * self._frames * batch.rewards.size), np.int64)
        steps = batch.starts, batch.valid, self._shifted(batch)
        count = link_rows(*self._links(), self.written, self._frames, heads, *steps, made)
        self._heads[stream].update(zip(indices, heads.tolist(), strict=True))
        self.written += count
        self.oldest = max(self.oldest, self.written - self.capacity)

        slots, step, seen, frame, replaced = made[:, max(0, count - self.capacity) : count]
        columns, actions = self.columns, batch.actions if actions is None else actions
        columns["actions"][slots] = as_table(actions).take(step, 0)
        columns["rewards"][slots] = batch.rewards.take(step)
        columns["terminated"][slots] = batch.terminated.take(step)
        if (durations := batch.durations) is not None:
            columns["durations"][slots] = durations.take(step)
        if _STEP_MASKS in columns:
            columns[_STEP_MASKS][slots] = as_table(batch.masks)[step]
        if columns["states"].size:
            columns["states"][slots] = as_table(batch.states)[seen]
        for name in self._fields:
            columns[FIELD + name][slots] = as_table(batch[name])[step] if name in batch.fields else 0
        self._keep_observations(batch, "", slots, seen, frame)
        if len(finals := replaced.nonzero()[0]):
            times, envs = np.divmod(step[finals], batch.envs)
            rows = batch.slot_of(times) * batch.envs + envs
            self._keep_observations(batch, "final_", slots[finals], rows, frame[finals])

    def interrupt(self, stream: str) -> None:
        """Note that the stream's next batch does not go on from its last."""
        self._heads.pop(stream, None)

    def extend(self, first: int, rows: Mapping[str, np.ndarray]) -> None:
        """Put rows from position `first` on. If that leaves a gap, all before it is dropped."""
        end = first + len(rows["kind"])
        self.oldest = max(self.oldest if first == self.written else first, end - self.capacity)
        self.written, positions = end, np.arange(max(first, self.oldest), end)
        slots = positions % self.capacity
        for name, column in self.columns.items():
            column[slots] = rows[name][-len(slots) :]
        previous = rows["previous"][-len(slots) :]
        linked = previous >= self.oldest
        self.following[slots] = -1
        self.following[previous[linked] % self.capacity] = positions[linked]

    def since(self, first: int) -> dict[str, np.ndarray]:
        """A copy of the rows from that position on."""
        return {name: self[name, np.arange(first, self.written)] for name in self.columns}

    def of_steps(self, column: str) -> np.ndarray:
        """Return a column's entry for each step that it has stored, in no order."""
        return self.columns[column][self.columns["kind"] == STEP]

    def actions_on(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the actions that were taken on these observations, and whether there was one. If not, it is zero."""
        after, acted = self._steps_from(positions)
        return self["actions", after] * acted, acted

    def draw(self, rng: np.random.Generator, count: int, length: int, across: bool) -> Drawn | None:
        """Return `count` paths of `length` steps, each from a random one, or None if the buffer holds no whole step.

        A path stays where it is once its environment has no later row or, unless `across`, its episode has none.
        """
        moves, found = (length, count), 0
        path, rewards = np.empty((length + 1, count), np.int64), np.empty(moves, np.float32)
        drawn = Drawn(path, np.empty(moves, bool), rewards, np.empty(moves, bool))
        held = *self._links(), self.columns["rewards"], self.columns["terminated"], self.oldest, self._frames
        for _ in range(_MOST_DRAWS if len(self) else 0):
            candidates = rng.integers(self.oldest, self.written, (count - found) * 9 // 8 + 8)
            if (found := follow_paths(*held, across, candidates, found, *drawn)) == count:
                return drawn
        return None

    def durations_of(self, drawn: Drawn) -> np.ndarray | None:
        """Return how long each move along these paths took, if steps have durations."""
        return self["durations", drawn.path[1:]] if "durations" in self.columns else None

    def read(self, positions: np.ndarray, into: Mapping[str, np.ndarray]) -> None:
        """Write whole observations, with their masks, into tables that are shaped like the positions."""
        chain = self._chain(positions)
        for k, piece in enumerate(self.pieces):
            for age in range(piece.frames):
                piece.of(into[piece.table])[..., -1 - age, :] = self[f"piece {k}", chain[age]]
        if into["masks"].size:
            into["masks"][:] = self["masks", positions]
        if _STEP_MASKS in self.columns:
            after, acted = self._steps_from(positions)
            np.copyto(into["masks"], self[_STEP_MASKS, after], where=acted)

    def _steps_from(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that follow these observations, and whether each is a step that was taken on it."""
        after = self.following.take(positions % self.capacity)
        return after, ((after >= 0) & (self["kind", after] == STEP))[..., None]

    def _chain(self, positions: np.ndarray) -> list[np.ndarray]:
        """Return the rows that hold their frames, the newest first."""
        chain = [positions]
        for _ in range(self._frames - 1):
            chain.append(self["older", chain[-1]][..., 0])
        return chain

    def _links(self) -> tuple[np.ndarray, ...]:
        return self.columns["kind"], self.columns["previous"], self.columns["older"], self.following

    def _shifted(self, batch: Batch) -> np.ndarray:
        """Return whether each `[time, env]` step moved all stacks of frames along by one."""
        shifted = np.ones(batch.rewards.shape, bool)
        for piece in self.pieces:
            if piece.frames > 1:
                table, ended = batch.block[piece.table], batch.starts[1:].nonzero()
                own = piece.shifted(table[:-1], table[1:])
                finals = batch.block[f"final_{piece.table}"][batch.slot_of(ended[0]), ended[1]]
                own[ended] = piece.shifted(table[ended], finals)
                shifted &= own
        return shifted

    def _keep_observations(
        self, batch: Batch, prefix: str, slots: np.ndarray, rows: np.ndarray, frame: np.ndarray
    ) -> None:
        """Copy rows of the batch's tables with this prefix into slots. Of a stack, each gets one frame."""
        for k, piece in enumerate(self.pieces):
            frames = piece.of(as_table(batch.block[prefix + piece.table]))
            self.columns[f"piece {k}"][slots] = frames[rows, :, frame if piece.frames > 1 else 0]
        if batch.masks.size:
            self.columns["masks"][slots] = as_table(batch.block[prefix + "masks"])[rows]
