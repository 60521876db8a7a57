"""The shapes of the built-in convolutional encoders."""

from sounder._compiler.operations.convolution import Window
from sounder.errors import ConfigError

_NAMED = {"a3c": [(16, 8, 4), (32, 4, 2)], "nature": [(32, 8, 4), (64, 4, 2), (64, 3, 1)]}
"""Channels, kernel and stride of each layer."""


def _small(side: int) -> list[tuple[int, int, int]]:
    """Two layers that leave about 9 × 9 of a large frame, and keep every cell of a small board."""
    if side < 16:
        return [(16, 3, 1), (32, 2 if side < 7 else 3, 1)]
    stride = max(2, round(side / 21))
    return [(16, 2 * stride, stride), (32, 4, 2)]


def windows(name: str, image: tuple[int, ...]) -> list[Window]:
    (channels, height, width), layers = image, []
    for filters, kernel, stride in _NAMED.get(name) or _small(min(height, width)):
        layers.append(window := Window(height, width, channels, filters, kernel, kernel, stride, stride))
        channels, height, width = filters, window.down, window.across
        if min(height, width) < 1:
            raise ConfigError(
                f"Images of {image[1]} × {image[2]} are too small for encoder={name!r}. Use 'small'."
            )
    return layers
