"""Logged steps, encoded as a network reads them."""

from dataclasses import dataclass

import numpy as np

from sounder._specs.actions import ActionLayout


@dataclass(frozen=True)
class Episodes:
    """Pieces of episodes, end to end. A piece is an unbroken run of steps, and is usually a whole episode."""

    features: np.ndarray
    """`[step, feature]`: the observation that was acted on."""
    pixels: np.ndarray
    """`[step, pixel]`."""
    masks: np.ndarray | None
    """`[step, logit]`, if the log and the interface have them."""
    actions: np.ndarray
    """`[step, part]`, as a batch holds them. They may be beyond the bounds."""
    rewards: np.ndarray
    """`[step]`, NaN if the log has none."""
    lengths: np.ndarray
    """`[piece]`, as are the rest."""
    final_features: np.ndarray
    """What the last step led to. Where that is not known, the observation before stands in for it."""
    final_pixels: np.ndarray
    final_masks: np.ndarray | None
    final_known: np.ndarray
    terminated: np.ndarray
    """The last step had no future. Otherwise the piece was cut short."""
    begins: np.ndarray
    """The piece's first observation is an episode's first."""


def allows(legal: np.ndarray, actions: np.ndarray, layout: ActionLayout) -> np.ndarray:
    """Return for each row whether its flat mask allows its action."""
    chosen = actions[:, : len(layout.sizes)].astype(int) + layout.sizes.cumsum() - layout.sizes
    return np.logical_and.reduce(np.take_along_axis(legal, chosen, 1), axis=1)


def within_bounds(actions: np.ndarray, layout: ActionLayout) -> np.ndarray:
    """Return encoded actions as the environment gets them, which is clipped to the bounds."""
    bounds = layout.bounds.astype(np.float64) if layout.exact_bounds is None else layout.exact_bounds
    centre, half_range, low, high = bounds
    unit, clipped = np.where(half_range > 0, half_range, 1), actions.copy()
    numbers = clipped[..., len(layout.sizes) :]
    numbers[:] = numbers.clip((low - centre) / unit, (high - centre) / unit)
    return clipped
