"""A network with the spaces that it is made for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from torch import Tensor, nn

Outputs = tuple[Tensor, Tensor]
OutputsAndState = tuple[Tensor, Tensor, Any]


@dataclass(frozen=True)
class Case:
    make: Callable[..., nn.Module]
    observation_space: spaces.Space
    action_space: spaces.Space
    role: Literal["network", "encoder"] = "network"


def box(*shape: int) -> spaces.Box:
    return spaces.Box(-1, 1, shape, np.float32)


def pixels(*shape: int) -> spaces.Box:
    return spaces.Box(0, 255, shape, np.uint8)
