"""Copying weights by their labels, so that the new network is at first the old one's function."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from sounder._agent.transfer.labels import IDENTITY, TAKEN, Label, Labels, matches
from sounder._agent.transfer.units import Units
from sounder._models.joint_actions import option_columns
from sounder.errors import ConfigError

_MARGIN = 1e-3
"""A new option starts this far below the mean of the old ones, so that it is never the greedy choice."""
_Axis = Sequence[Sequence[Label] | None]
"""The labels along one axis of the old and of the new parameter."""


class Weights:
    """Fills new parameters from old ones. `seat` is the old agent that a policy for one agent goes on from."""

    def __init__(self, old: Labels, new: Labels, units: Units, seat: str | None) -> None:
        self._old, self._new, self._units, self._seat = old, new, units, seat

    def carry(
        self, source: dict[str, np.ndarray], target: dict[str, np.ndarray]
    ) -> tuple[list[str], list[str]]:
        """Return the names of the old parameters that were left out, and of the new ones that start afresh."""
        self._require_same_order()
        unused, fresh, shifts = {self._old.role(name): name for name in source}, [], {}
        for name, view in target.items():
            role = self._new.role(name)
            shift = self._copy(unused[role], source[unused[role]], name, view) if role in unused else None
            if shift is None:
                fresh.append(name)
            else:
                del unused[role]
                shifts[name.removesuffix("weight") + "bias"] = shift
        for name, shift in shifts.items():
            if name in target and np.any(shift):
                target[name] += shift
        return list(unused.values()), fresh

    def _copy(self, old_name: str, source: np.ndarray, name: str, target: np.ndarray) -> np.ndarray | None:
        """Return what the layer's bias must gain, or None if the parameter does not fit."""
        rows, columns = self._axes((old_name, name), (source.shape, target.shape))
        if source.ndim != target.ndim or source.shape[2:] != target.shape[2:]:
            return None
        kept: slice | np.ndarray = slice(None)
        if rows[0] and rows[1]:
            if ".joint." in name:
                source, kept = self._combinations(source)
            else:
                source, kept = _rows(source, rows[0], rows[1])
            if not kept.any():
                return None
        elif source.shape[:1] != target.shape[:1]:
            return None
        shift = np.zeros(target.shape[:1])
        if columns[0] and columns[1]:
            if not matches(columns[0], columns[1]).size:
                return None
            source, shift = self._columns(source, columns[0], columns[1])
        if source.shape != target.shape:
            return None
        if target.ndim:
            target[kept] = source[kept]
        else:
            target[...] = source
        return shift

    def _axes(self, names: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> tuple[_Axis, _Axis]:
        sides, own = (self._old, self._new), self._new.architecture.own
        if self._new.architecture.interface.observations.lists:  # Both networks have the same spaces.
            return [None, None], [None, None]
        if own and names[1].startswith(f"{own.role}."):
            acted = [side.logits + side.numbers for side in sides]
            return _guessed(0, acted, shapes), _guessed(1, list(map(_flat_input, sides)), shapes)
        if any(len(shape) not in (1, 2) for shape in shapes):
            return [None, None], [None, None]
        rows = [x.logits if ".joint." in name else x.rows(name) for x, name in zip(sides, names, strict=True)]
        columns = [
            side.columns(name, shape[1]) if len(shape) == 2 else None
            for side, name, shape in zip(sides, names, shapes, strict=True)
        ]
        return rows, columns

    def _columns(
        self, source: np.ndarray, old: Sequence[Label], new: Sequence[Label]
    ) -> tuple[np.ndarray, np.ndarray]:
        """New inputs get weights of zero, so that at first they change nothing."""
        before, after = matches(old, new)
        matrix, shift = np.zeros((len(source), len(new))), np.zeros(len(source))
        matrix[:, after] = source[:, before]
        if (seat := Label(IDENTITY, self._seat)) in old and not self._new.architecture.interface.agents:
            shift += source[:, old.index(seat)]
        actions, places = matches([Label(TAKEN, label) for label in self._new.numbers], new)
        matrix[:, places] /= self._units.scale[actions]
        return matrix, shift - matrix[:, places] @ self._units.shift[actions]

    def _combinations(self, source: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Carry the term of each combination of options, one part after another."""
        old, new = self._old, self._new
        before, after = (option_columns(side.architecture.interface.actions) for side in (old, new))
        mixture = _rows(np.eye(len(old.logits)), old.logits, new.logits, margin=0)[0]
        shares = np.ones((after.shape[1], before.shape[1]))
        for new_part in after:
            for old_part in before:
                if (share := mixture[np.ix_(new_part, old_part)]).any():
                    shares *= share
        # The parts' own values are divided by their number, and this term must keep its size beside them.
        shares *= len(before) / len(after) / shares.sum(1, keepdims=True)
        return shares @ source, np.full(len(shares), mixture.any())

    def _require_same_order(self) -> None:
        """Refuse a mere change of order in the user's module, where no width shows which matrix it concerns."""
        old, new = self._old, self._new
        if not (old.architecture.own and (own := new.architecture.own)):
            return
        orders = [("observation", _flat_input(old), _flat_input(new))]
        if own.role == "network":
            orders.append(("action", old.logits + old.numbers, new.logits + new.numbers))
        for space, before, after in orders:
            if len(before) == len(after) and np.ptp(matches(before, after), axis=0).any():
                raise ConfigError(
                    f"The entries of the {space} have changed places, and Sounder cannot tell which weights of your "
                    f"{own.role} belong to them. Restore the old order in a wrapper."
                )


def _rows(
    source: np.ndarray, old: Sequence[Label], new: Sequence[Label], margin: float = _MARGIN
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in the new order, and which are filled. A new option gets the mean of its part's old ones."""
    before, after = matches(old, new)
    rows, filled = np.zeros((len(new), *source.shape[1:])), np.zeros(len(new), bool)
    rows[after], filled[after] = source[before], True
    options = defaultdict(list)
    for place in after:
        options[new[place][:2]].append(place)
    for place in np.flatnonzero(~filled).tolist():
        if known := options.get(new[place][:2]):
            rows[place], filled[place] = rows[known].mean(0) - margin * (source.ndim == 1), True
    return rows, filled


def _flat_input(side: Labels) -> list[Label]:
    visible = side.architecture.visible
    return side.observed(visible[0]) if len(visible) == 1 and not visible[0].image else []


def _guessed(axis: int, labels: Sequence[Sequence[Label]], shapes: Sequence[tuple[int, ...]]) -> _Axis:
    """In the user's module, a matrix whose width changed just as a flat space did is taken to read or write it."""
    sizes = [shape[axis] for shape in shapes if axis < len(shape) <= 2]
    return labels if sizes == list(map(len, labels)) and sizes[0] != sizes[1] else [None, None]
