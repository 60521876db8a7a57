"""The shapes of the built-in convolutional encoders."""

from typing import NamedTuple

from sounder.errors import ConfigError

_NAMED = {"a3c": [(16, 8, 4), (32, 4, 2)], "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)]}
"""Channels, kernel and stride of each layer."""


class Convolution(NamedTuple):
    """An unpadded layer, and the channels, height and width of its input."""

    filters: int
    kernel: int
    stride: int
    channels: int
    height: int
    width: int

    @property
    def output(self) -> tuple[int, ...]:
        return self.filters, *((side - self.kernel) // self.stride + 1 for side in (self.height, self.width))


def _small(side: int) -> list[tuple[int, int, int]]:
    """Two layers that leave about 9 × 9 of a large frame, and keep every cell of a small board."""
    if side < 16:
        return [(16, 3, 1), (32, 2 if side < 7 else 3, 1)]
    stride = max(2, round(side / 21))
    return [(16, 2 * stride, stride), (32, 4, 2)]


def convolutions(name: str, image: tuple[int, ...]) -> list[Convolution]:
    layers: list[Convolution] = []
    for settings in _NAMED.get(name) or _small(min(image[1:])):
        layers.append(Convolution(*settings, *(layers[-1].output if layers else image)))
        if min(layers[-1].output) < 1:
            raise ConfigError(
                f"Images of {image[1]} × {image[2]} are too small for encoder={name!r}. Use 'small'."
            )
    return layers
