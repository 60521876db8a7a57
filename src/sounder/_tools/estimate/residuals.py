"""Errors of a step that all fits share, so that their spread hides them and only their residuals show them."""

import numpy as np

_NEIGHBOURHOODS = (8, 32, 128, 512, 2048)
_SIGNIFICANT, _ORDINARY = 4, 5
"""These are in standard errors of a mean, and in deviations of a single residual."""
_UNSEEN = 3
"""An event that is expected so many times fails to occur in one log of twenty."""


def local_bias(nearest_first: np.ndarray) -> float:
    """Return how far off the fits may be at the player's own actions, as where they smooth over a cliff or a peak."""
    for count in (count for count in _NEIGHBOURHOODS if count <= len(nearest_first)):
        mean, error = abs(nearest_first[:count].mean()), nearest_first[:count].std(ddof=1) / count**0.5
        if mean > _SIGNIFICANT * error:
            return float(mean + 2 * error)
    return 0.0


def rare_events(residuals: np.ndarray, steps: int) -> float:
    """Return what it would change if the log's most extreme event were a few times more among so many `steps`."""
    return _UNSEEN * max(0.0, float(np.abs(residuals).max() - _ORDINARY * residuals.std())) / max(steps, 1)
