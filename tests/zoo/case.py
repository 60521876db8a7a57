"""What the zoo holds, and the spaces that its networks share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from gymnasium import spaces
from torch import nn


@dataclass(frozen=True)
class Case:
    """A network is `model=make`, and an encoder is `Model(encoder=make)`."""

    make: Callable[..., nn.Module]
    observation_space: spaces.Space
    action_space: spaces.Space
    role: Literal["network", "encoder"] = "network"


def floats(*shape):
    return spaces.Box(-2, 2, shape, np.float32)


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


def integers(count, *shape):
    """From 0 to `count` − 1. Unlike discrete spaces, they reach a module as numbers and not one-hot."""
    return spaces.Box(0, count - 1, shape, np.int64)
