"""Converting the means of a policy that was trained with other action bounds or another distribution."""

from collections.abc import Callable

import numpy as np

from sounder._compiler.operations.elementwise import clamp, log1p, tanh
from sounder._compiler.operations.movement import columns, join
from sounder._compiler.operations.sources import constant
from sounder._compiler.values import Value
from sounder._models.architecture import Architecture

_NEAR_THE_BOUND = 0.995
"""A tanh never reaches its bound, and its inverse gets too steep to learn through beyond this."""


def converted(architecture: Architecture, outputs: Value, correction: Callable[[str, Value], Value]) -> Value:
    """Return the outputs with means that give the old actions, plus a correction that starts at zero.

    The correction lets the policy leave its old bounds. `correction(name, means)` adds its linear layer.
    """
    actions = architecture.interface.actions
    if not architecture.conversions:
        return outputs
    means = columns(outputs, actions.logits, actions.continuous)
    for index, conversion in enumerate(architecture.conversions):
        low, high, scale, shift = (constant(np.array(row)) for row in conversion[2:])
        action = scale * (tanh(means) if conversion.from_tanh else clamp(means, low, high)) + shift
        if conversion.to_tanh:
            action = clamp(action, -_NEAR_THE_BOUND, _NEAR_THE_BOUND)
            action = 0.5 * (log1p(action) - log1p(-action))
        means = action + correction(f"actor.corrections.{index}", means)
    rest = columns(outputs, architecture.head, outputs.width - architecture.head)
    return join(columns(outputs, 0, actions.logits), means, rest)
