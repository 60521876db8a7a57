"""Which parts of an observation are stacks of frames, of which a step brings only the last."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sounder._specs.leaf import Leaf
from sounder._specs.observations import ObservationLayout

_COLOURS = 3


class Piece(NamedTuple):
    """Neighbouring columns of a `table`, from `start` on, that are laid out as `[outer, frames, inner]`."""

    table: str
    start: int
    outer: int
    frames: int
    inner: int

    @property
    def stop(self) -> int:
        return self.start + self.outer * self.frames * self.inner

    def of(self, rows: np.ndarray) -> np.ndarray:
        """A view."""
        return rows[..., self.start : self.stop].reshape(
            *rows.shape[:-1], self.outer, self.frames, self.inner
        )

    def shifted(self, before: np.ndarray, after: np.ndarray) -> np.ndarray:
        """For each row, whether its frames have moved along by one."""
        return (self.of(before)[..., 1:, :] == self.of(after)[..., :-1, :]).all((-3, -2, -1))


def _readings(leaf: Leaf) -> Iterator[Piece]:
    """Yield the leaf as a stack whose frames lie along its first axis, and then along its last."""
    table, shape = "pixels" if leaf.in_pixels else "features", leaf.space.shape
    if len(shape) > 1 and not leaf.one_hot:
        first, size = shape[leaf.order[0] if leaf.order else 0], math.prod(shape)
        yield Piece(table, leaf.start, 1, first, size // max(first, 1))
        if not leaf.order:
            yield Piece(table, leaf.start, size // max(shape[-1], 1), shape[-1], 1)


def _is_stack(piece: Piece, leaf: Leaf, rows: np.ndarray) -> bool:
    """Equal frames that never change may as well be a blank board, or a grey picture in colour."""
    moving = bool((piece.of(rows)[0] != piece.of(rows)[-1]).any())
    plausible = moving or (leaf.in_pixels and len(leaf.space.shape) > 2 and piece.frames != _COLOURS)
    return piece.frames > 1 and len(rows) > 1 and plausible and bool(piece.shifted(rows[:-1], rows[1:]).all())


def pieces(layout: ObservationLayout, feedback: int, examples: np.ndarray) -> list[Piece]:
    """They cover both tables. `examples` are an episode's first observations, as rows of features then pixels."""
    tables = {"features": examples[:, : layout.features], "pixels": examples[:, layout.features :]}
    stacks: list[Piece] = []
    # Features with lists are one piece, which can be laid out again when they grow.
    for leaf in (leaf for leaf in layout.leaves if leaf.in_pixels or not layout.lists):
        found = [each for each in _readings(leaf) if _is_stack(each, leaf, tables[each.table])]
        stacks += [each for each in found if not stacks or each.frames == stacks[0].frames][:1]
    result = list(stacks)
    for table, width in (("features", layout.features + feedback), ("pixels", layout.pixels)):
        own = [each for each in stacks if each.table == table]
        gaps = zip([0, *(each.stop for each in own)], [*(each.start for each in own), width], strict=True)
        result += [Piece(table, start, 1, 1, stop - start) for start, stop in gaps if start < stop]
    return result


def fitted_to(pieces: list[Piece], layout: ObservationLayout, feedback: int) -> list[Piece]:
    """Return pieces that were made for other capacities of the same lists."""
    return [
        piece._replace(inner=layout.features + feedback)
        if layout.lists and piece.table == "features"
        else piece
        for piece in pieces
    ]
