"""The replay buffer: a log of observations, each with the step that led to it, of which the oldest are overwritten.

A row is known by its position, which counts all rows ever written. It never changes, so each is saved only once.
Rows of one environment are linked, so the buffer does not depend on how many there are, or on their speeds.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from sounder._data.batch import FIELD, OBSERVED, Batch
from sounder._data.frames import Piece
from sounder._specs.interface import Interface
from sounder._workers.block import Fields

FRAME, START, STEP = range(3)
"""A row's kind: it holds only an older frame of a stack; an episode's first observation; or a step and its result."""
_DTYPES = {"features": np.float32, "pixels": np.uint8}
_MOST_DRAWS = 64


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
        "masks": ((interface.actions.logits if interface.masks else 0,), bool),
        "states": ((state,), np.float32),
        **{f"piece {n}": ((each.outer, each.inner), _DTYPES[each.table]) for n, each in enumerate(pieces)},
        **{FIELD + name: ((width,), np.float32) for name, width in fields.items()},
    }
    return {name: ((capacity, *shape), dtype) for name, (shape, dtype) in row.items()}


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
        self.pieces, self.capacity = list(pieces), capacity
        columns = replay_fields(interface, state, pieces, capacity, fields)
        self.columns = {name: np.zeros(*column) for name, column in columns.items()}
        self.demonstrated = False
        """Whether its actions are a teacher's. Only then may a reward be unknown, which is kept as NaN."""
        self.following = np.zeros(capacity, np.int64)
        """The reverse of `previous`, or -1."""
        self.oldest = self.written = 0
        self._frames = max(piece.frames for piece in pieces)
        self._heads: dict[int, int] = {}
        """Each environment's latest row."""

    def __len__(self) -> int:
        return self.written - self.oldest

    def __getitem__(self, at: tuple[str, np.ndarray]) -> np.ndarray:
        """A column's entries at some positions."""
        return self.columns[at[0]].take(at[1] % self.capacity, axis=0)

    def free(self) -> None:
        """Give up the memory for good, although a traceback or a cycle of references may still hold this object."""
        del self.columns, self.following

    def add(self, batch: Batch, actions: np.ndarray | None = None) -> None:
        """Add a batch's valid steps, with other `actions` if given. It must have kept every final observation."""
        indices = batch.indices[0].tolist()
        heads = np.array([self._heads.get(index, -1) for index in indices])
        opens = batch.starts[:-1].copy()
        opens[0] |= heads < 0
        # Each environment's rows in turn. A step makes one, or two if it is an episode's first.
        n, t, is_step = np.nonzero(np.stack([(opens & batch.valid[:-1]).T, batch.valid[:-1].T], axis=2))
        if not len(n):
            return
        seen = _observations(batch, n, t, is_step)
        shifted = is_step.astype(bool)
        for piece in self.pieces if self._frames > 1 else ():
            if piece.frames > 1:
                shifted &= piece.shifted(batch.block[piece.table][t, n], seen[piece.table])
        places = np.cumsum(np.where(shifted, 1, self._frames)) - 1
        positions = self.written + places
        previous = np.where(np.diff(n, prepend=-1), heads[n], np.roll(positions, 1))
        self._heads.update(zip(batch.indices[0, n].tolist(), positions.tolist(), strict=True))

        rows = {name: np.zeros((places[-1] + 1, *x.shape[1:]), x.dtype) for name, x in self.columns.items()}
        rows["previous"][:], rows["older"][:] = -1, self.written - 1 + np.arange(places[-1] + 1)[:, None]
        rows["kind"][places], rows["previous"][places] = START + is_step, previous
        rows["older"][places[shifted]] = previous[shifted, None]
        rows["actions"][places] = (batch.actions if actions is None else actions)[t, n]
        rows["rewards"][places], rows["terminated"][places] = batch.rewards[t, n], batch.terminated[t, n]
        rows["masks"][places], rows["states"][places] = seen["masks"], batch.states[t + is_step, n]
        for name, field in batch.fields.items():
            rows[FIELD + name][places] = field[t, n].reshape(len(t), -1)
        for k, piece in enumerate(self.pieces):
            frames = piece.of(seen[piece.table])
            rows[f"piece {k}"][places] = frames[:, :, -1]
            for age in range(1, piece.frames):
                rows[f"piece {k}"][places[~shifted] - age] = frames[~shifted, :, -1 - age]
        self.extend(self.written, rows)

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

    def draw(self, rng: np.random.Generator, count: int, length: int, across: bool) -> np.ndarray | None:
        """`[length + 1, count]` positions, along as many steps from a random one; None if it holds no whole step.

        A path stays where it is once its environment has no later row or, unless `across`, its episode has none.
        """
        found = np.zeros(0, np.int64)
        for _ in range(_MOST_DRAWS if len(self) else 0):
            rows = rng.integers(self.oldest, self.written, (count - len(found)) * 9 // 8 + 8)
            whole = self._chain(self["previous", rows]).min(0) >= self.oldest
            found = np.append(found, rows[whole & (self["kind", rows] == STEP)])[:count]
            if len(found) == count:
                path = [self["previous", found], found]
                for _ in range(length - 1):
                    after = self.following[path[-1] % self.capacity]
                    goes_on = (after >= 0) & (across or self["kind", after] == STEP)
                    path.append(np.where(goes_on, after, path[-1]))
                return np.stack(path)
        return None

    def read(self, positions: np.ndarray, into: Mapping[str, np.ndarray]) -> None:
        """Write whole observations, with their masks, into tables that are shaped like the positions."""
        chain = self._chain(positions)
        for k, piece in enumerate(self.pieces):
            for age in range(piece.frames):
                piece.of(into[piece.table])[..., -1 - age, :] = self[f"piece {k}", chain[age]]
        if into["masks"].size:
            into["masks"][:] = self["masks", positions]

    def _chain(self, positions: np.ndarray) -> np.ndarray:
        """The rows that hold their frames, the newest first."""
        chain = [positions]
        for _ in range(self._frames - 1):
            chain.append(self["older", chain[-1]][..., 0])
        return np.stack(chain)


def _observations(batch: Batch, n: np.ndarray, t: np.ndarray, is_step: np.ndarray) -> dict[str, np.ndarray]:
    """What step `t` began with or, where `is_step`, led to, even if a reset has taken its place."""
    replaced = np.flatnonzero(is_step & batch.starts[t + 1, n])
    found = {name: batch.block[name][t + is_step, n] for name in OBSERVED}
    for name, rows in found.items() if len(replaced) else ():
        rows[replaced] = batch.block[f"final_{name}"][t[replaced], n[replaced]]
    return found
