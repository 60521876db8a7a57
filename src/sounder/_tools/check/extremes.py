"""The least and the greatest of all that an agent has observed, against what its space allows."""

from collections.abc import Iterator

import numpy as np
from gymnasium import spaces

from sounder._health.findings import Finding
from sounder._specs.leaf import Leaf
from sounder._specs.observations import ObservationLayout


class Extremes:
    """It has a lowest and a highest value for each fixed feature, and for each list's count and one item."""

    def __init__(self, layout: ObservationLayout) -> None:
        self._layout = layout
        widths = [layout.fixed_features, *(width for each in layout.lists for width in (1, each.width))]
        self._ranges = [np.repeat([[np.inf], [-np.inf]], width, axis=1) for width in widths]

    def add(self, layout: ObservationLayout, row: np.ndarray) -> None:
        """Take in a row, whose layout may have other capacities than the first."""
        lowest, highest = self._ranges[0]
        np.minimum(lowest, row[: len(lowest)], out=lowest)
        np.maximum(highest, row[: len(highest)], out=highest)
        tables = (table for each in layout.lists for table in (row[each.count, None, None], each.items(row)))
        for (lowest, highest), table in zip(self._ranges[1:], tables, strict=True):
            np.minimum(lowest, table.min(0, initial=np.inf), out=lowest)
            np.maximum(highest, table.max(0, initial=-np.inf), out=highest)

    def sizes(self) -> list[str]:
        """Return a phrase on the lengths that each list has had."""
        return [
            f"{each.name} had {low:,.0f}{'' if low == high else f' to {high:,.0f}'} items"
            for each, ((low,), (high,)) in zip(self._layout.lists, self._ranges[1::2], strict=True)
            if low <= high
        ]

    def findings(self) -> Iterator[Finding]:
        for leaf in self._layout.leaves:
            yield from _outside_space(leaf, *self._ranges[0])
        for each, (lowest, highest) in zip(self._layout.lists, self._ranges[2::2], strict=True):
            for leaf in each.leaves:
                yield from _outside_space(leaf, lowest, highest)


def _outside_space(leaf: Leaf, lowest: np.ndarray, highest: np.ndarray) -> Iterator[Finding]:
    if isinstance(leaf.space, spaces.Box) and not leaf.in_pixels:
        bounds = leaf.space.low, leaf.space.high
        low, high = (bound.transpose(leaf.order).ravel().astype(float) for bound in bounds)
        offset = 0 if leaf.offset is None else leaf.offset
        least, most = lowest[leaf.columns] + offset, highest[leaf.columns] + offset
        # Observations were rounded to float32 on the way here.
        below, above = least < low - 1e-6 * abs(low), most > high + 1e-6 * abs(high)
        for n in np.flatnonzero(below | above)[:1]:
            yield Finding(
                "observation_outside_space",
                f"{leaf.name} reached {least[n] if below[n] else most[n]:g} at index {n}, but its space "
                f"is from {low[n]:g} to {high[n]:g}.",
                "Either the space or the observation is wrong.",
                "Widen observation_space, or clip the observation.",
            )
