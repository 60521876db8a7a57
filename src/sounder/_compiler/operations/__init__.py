"""Every operation of a graph. Each entry holds its shape rule, its kernel, its reference and its derivative."""

from sounder._compiler.operations import (
    batch,
    convolution,
    elementwise,
    foreign,
    lists,
    movement,
    normalisation,
    products,
    reductions,
    rows,
    sources,
)

__all__ = [
    "batch",
    "convolution",
    "elementwise",
    "foreign",
    "lists",
    "movement",
    "normalisation",
    "products",
    "reductions",
    "rows",
    "sources",
]
