"""From flat rows to the spaces and tensors that the user's modules take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sounder._models.architecture import Architecture
from sounder._specs import structure
from sounder._specs.leaf import Leaf


def users_space(architecture: Architecture) -> spaces.Space:
    """What the policy sees of the observation space, with its images channels-first."""

    def turned(box: spaces.Box) -> spaces.Box:
        return spaces.Box(np.moveaxis(box.low, 2, 0), np.moveaxis(box.high, 2, 0), dtype=box.low.dtype.type)

    parts = (turned(leaf.space) if leaf.channels_last else leaf.space for leaf in architecture.visible)
    return structure.assemble(architecture.visible_space, parts, spaces.Dict, spaces.Tuple)


def _shaped(leaf: Leaf, rows: Tensor) -> Tensor:
    if leaf.one_hot or not leaf.space.shape:
        return rows
    value = rows.reshape(-1, *(leaf.image if leaf.order and leaf.image else leaf.space.shape))
    return value.permute(0, 3, 1, 2) if leaf.channels_last else value


def users_observation(architecture: Architecture, leaves: Sequence[Tensor]) -> Any:
    """From each visible leaf's rows, as they are stored. It is a copy, which the user's code may change."""
    parts = (
        _shaped(leaf, rows).clone(memory_format=torch.contiguous_format)
        for leaf, rows in zip(architecture.visible, leaves, strict=True)
    )
    return structure.assemble(architecture.visible_space, parts)


def example_rows(architecture: Architecture, count: int) -> list[Tensor]:
    """For each visible leaf."""
    layout = architecture.interface.observations
    rows = torch.tensor(architecture.example_rows(count), dtype=torch.float32)
    numbers, shades = rows[:, : layout.features], rows[:, layout.features :] / 255
    return [
        (shades if leaf.in_pixels else numbers)[:, leaf.columns].contiguous() for leaf in architecture.visible
    ]
