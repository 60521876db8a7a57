"""Whether a log's actions follow a course, or are drawn afresh at each step."""

import math

import numpy as np

from sounder._data.dataset import Dataset

_STEPS_TO_LOOK_AT = 100_000
_LEAST_CORRELATION, _STANDARD_ERRORS = 0.1, 3


def is_erratic(data: Dataset) -> bool:
    """Return whether no part of an action is correlated with the same part of the next."""
    parts = [array[:_STEPS_TO_LOOK_AT] for array in data._steps.actions.values()]
    actions = np.hstack([part.reshape(len(part), -1) for part in parts]).astype(np.float64)
    actions -= actions.mean(0)
    least = max(_LEAST_CORRELATION, _STANDARD_ERRORS / math.sqrt(len(actions)))
    return bool((np.abs((actions[1:] * actions[:-1]).sum(0)) <= least * np.square(actions).sum(0)).all())
