"""The inputs that `Model(feedback=True)` adds: the last action, then the last reward, then the step count."""

from typing import Any

import numpy as np

from sounder._specs.actions import ActionLayout

REWARD, STEP_COUNT = -2, -1


def of_actions(layout: ActionLayout, actions: Any) -> list[Any]:
    """Return the parts that tell of an array or a graph's tensor of actions: the choices, then the clipped numbers."""
    parts = [layout.one_hot(actions[..., : len(layout.sizes)])] if layout.logits else []
    if layout.continuous:
        centre, half_range = layout.bounds[:2]
        parts.append((layout.env_actions(actions) - centre) / np.maximum(half_range, 1e-30))
    return parts


def advance(layout: ActionLayout, before: np.ndarray, actions: np.ndarray, after: np.ndarray) -> None:
    """Write the `[env, feedback]` that follows `actions`, all but the reward."""
    np.concatenate(of_actions(layout, actions), axis=1, out=after[:, :REWARD])
    after[:, REWARD], after[:, STEP_COUNT] = 0, before[:, STEP_COUNT] + 1
