"""Choosing between the compiled and the autograd path."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sounder._data.normaliser import Scaling
from sounder._models.architecture import Architecture
from sounder._models.compiled import CompiledNetwork
from sounder._models.network import Network


def make_network(
    architecture: Architecture,
    weights: np.ndarray,
    scaling: Scaling,
    compiled: bool = True,
    device: str = "cpu",
    extra_loss: Callable[[Any], Any] | None = None,
) -> Network:
    """The compiled network if it is wanted and can do the job. Only otherwise is PyTorch imported."""
    if compiled and not architecture.why_not_compiled and device == "cpu" and extra_loss is None:
        return CompiledNetwork(architecture, weights, scaling)
    from sounder._models.autograd import AutogradNetwork

    return AutogradNetwork(architecture, weights, scaling, device, extra_loss)
