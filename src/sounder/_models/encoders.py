"""From flat rows to the tensors that modules take, and the built-in convolutions."""

import copy
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sounder._envs import structure
from sounder._envs.observations import Leaf, ObservationLayout
from sounder._models.convolutions import convolutions
from sounder.errors import ConfigError


def users_module(made: Any, role: str) -> nn.Module:
    """A copy, because the user's function may hand out one module to every network that asks."""
    if not isinstance(made, nn.Module):
        raise ConfigError(f"The {role} function must return an nn.Module, not {made!r:.80}.")
    for name, parameter in made.named_parameters():
        if parameter.dtype != torch.float32:
            raise ConfigError(f"Parameters must be float32, and the {role}'s {name} is {parameter.dtype}.")
    module = copy.deepcopy(made)
    module.eval()
    return module


def users_space(layout: ObservationLayout) -> spaces.Space:
    """The observation space with its images channels-first, as the user's module gets them."""

    def turned(box: spaces.Box) -> spaces.Box:
        return spaces.Box(np.moveaxis(box.low, 2, 0), np.moveaxis(box.high, 2, 0), dtype=box.low.dtype.type)

    parts = (turned(leaf.space) if leaf.channels_last else leaf.space for leaf in layout.leaves)
    return structure.assemble(layout.space, parts, spaces.Dict, spaces.Tuple)


def _tensor(leaf: Leaf, features: Tensor, pixels: Tensor) -> Tensor:
    rows = (pixels if leaf.in_pixels else features)[:, leaf.columns]
    if leaf.one_hot or not leaf.space.shape:
        return rows
    value = rows.reshape(-1, *leaf.space.shape)
    return value.permute(0, 3, 1, 2) if leaf.channels_last else value


def users_observation(layout: ObservationLayout, features: Tensor, pixels: Tensor) -> Any:
    return structure.assemble(
        layout.space, (_tensor(leaf, features, pixels).contiguous() for leaf in layout.leaves)
    )


def _stack(name: str, image: tuple[int, ...]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for layer in convolutions(name, image):
        layers += [
            nn.Conv2d(layer.channels, layer.filters, layer.kernel, layer.stride),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


class ImageEncoder(nn.Module):
    """Convolutions over each image, joined with the rest of the observation."""

    def __init__(self, layout: ObservationLayout, name: str) -> None:
        super().__init__()
        self._layout = layout
        self.images = nn.ModuleList(_stack(name, leaf.image or ()) for leaf in layout.images)

    def forward(self, observation: Any) -> Tensor:
        parts, stacks = [], iter(self.images)
        for leaf in self._layout.leaves:
            value = structure.at(observation, leaf.path)
            if leaf.image:
                # Channels-last is the fast layout on a CPU, and flattening in that order is free.
                image = value.reshape(-1, *leaf.image).contiguous(memory_format=torch.channels_last)
                value = next(stacks)(image).permute(0, 2, 3, 1)
            parts.append(value.flatten(1))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
