"""The inputs that `Model(feedback=True)` adds: the last action, then the last reward, then the step count."""

import numpy as np

from sounder._specs.actions import ActionLayout

REWARD, STEP_COUNT = -2, -1


def advance(layout: ActionLayout, before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> None:
    """Write the `[env, feedback]` that follows `actions`, all but the reward."""
    count, choices = before[:, STEP_COUNT] + 1, len(layout.sizes)
    after[:] = 0
    after[:, STEP_COUNT] = count
    if choices:
        hot = actions[:, :choices].astype(np.int64) + layout.sizes.cumsum() - layout.sizes
        after[np.arange(len(after))[:, None], hot] = 1
    if layout.continuous:
        centre, half_range = layout.bounds[:2]
        after[:, layout.logits : REWARD] = (layout.commands(actions) - centre) / np.maximum(half_range, 1e-30)
