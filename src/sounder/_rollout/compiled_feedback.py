"""The twin of `_specs/feedback.py`, for the kernels that collect."""

import inspect
from pathlib import Path

import numpy as np

from sounder._kernels.jit import inner
from sounder._kernels.sampling import Choices
from sounder._specs import feedback
from sounder._specs.feedback import REWARD, STEP_COUNT

SOURCES = [Path(inspect.getfile(feedback)), Path(__file__)]


@inner
def feed_back(width: int, choices: Choices, actions: np.ndarray, row: int, after: int, reward: float) -> None:
    """Write into the last `width` features of the row `after` what they tell of the step in `row`."""
    features, bounds, parts = choices.features, choices.bounds, len(choices.sizes)
    end = features.shape[1]
    column = end - width
    for k in range(parts):
        for option in range(choices.sizes[k]):
            features[after, column + option] = option == actions[row, k]
        column += choices.sizes[k]
    for k in range(bounds.shape[1]):
        taken = min(max(bounds[0, k] + bounds[1, k] * actions[row, parts + k], bounds[2, k]), bounds[3, k])
        features[after, column + k] = (taken - bounds[0, k]) / max(bounds[1, k], 1e-30)
    features[after, end + REWARD] = reward
    features[after, end + STEP_COUNT] = features[row, end + STEP_COUNT] + 1
