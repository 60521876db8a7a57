"""What each of PyTorch's operations does to codes."""

from sounder._compiler.tracing.rules import (
    indexing,
    losses,
    movement,
    pointwise,
    products,
    reductions,
    scattering,
    spatial,
)

__all__ = ["indexing", "losses", "movement", "pointwise", "products", "reductions", "scattering", "spatial"]
