"""Keeping continuous actions in the environment's units, when their bounds or their distribution change."""

import numpy as np

from sounder._agent.transfer.labels import Labels, matches
from sounder._models.heads import MeanConversion

_NO_LIMIT = 1e30


class Units:
    """For each new continuous action, `new = scale * old + shift` on the scales where -1 to 1 spans the bounds."""

    def __init__(self, old: Labels, new: Labels) -> None:
        self._old, self._new, self._count = old.architecture, new.architecture, len(new.numbers)
        self.before, self.after = matches(old.numbers, new.numbers)
        was = self._old.interface.actions.bounds[:, self.before].astype(float)
        now = self._new.interface.actions.bounds[:, self.after].astype(float)
        was[1], now[1] = (np.where(half > 0, half, 1) for half in (was[1], now[1]))
        self.scale, self.shift = self._spread(was[1] / now[1], 1), self._spread((was[0] - now[0]) / now[1], 0)
        self._limits = ((was[2:] - was[0]) / was[1]).clip(-_NO_LIMIT, _NO_LIMIT)
        self._changed = (was != now).any(0)
        narrowed = self.after[(now[2] > was[2]) | (now[3] < was[3])]
        self.narrowed = list(dict.fromkeys(new.numbers[place].part for place in narrowed))
        """The leaves whose new bounds cut off some of the old actions."""

    def conversions(self) -> tuple[MeanConversion, ...]:
        """Return the old network's conversions in the new order of actions, and one more if that is needed."""
        if not len(self.after):
            return ()
        found = [
            self._conversion(each.from_tanh, each.to_tanh, np.array(each[2:])[:, self.before])
            for each in self._old.conversions
        ]
        if self._changed.any() or self._old.squashes != self._new.squashes:
            free = ~self._changed & (not self._new.squashes)  # The environment's own bounds clip these.
            limits = np.where(free, [[-_NO_LIMIT], [_NO_LIMIT]], self._limits)
            rows = np.vstack([limits, self.scale[self.after], self.shift[self.after]])
            found.append(self._conversion(self._old.squashes, self._new.squashes, rows))
        return tuple(found)

    def _conversion(self, from_tanh: bool, to_tanh: bool, rows: np.ndarray) -> MeanConversion:
        neutral = -_NO_LIMIT, _NO_LIMIT, 1, 0
        spread = (tuple(self._spread(*each).tolist()) for each in zip(rows, neutral, strict=True))
        return MeanConversion(from_tanh, to_tanh, *spread)

    def _spread(self, kept: np.ndarray, otherwise: float) -> np.ndarray:
        row = np.full(self._count, otherwise, float)
        row[self.after] = kept
        return row
