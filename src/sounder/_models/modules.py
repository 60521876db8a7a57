"""Building an architecture's PyTorch module, and pointing its parameters into a flat vector."""

from typing import Any

import numpy as np
import torch
from torch import nn

from sounder._models.architecture import Architecture
from sounder._models.built_in import ActorCritic
from sounder._models.users_network import UsersNetwork

_USERS_PARTS = ("encoder.", "network.")
_CHANNELS_LAST = (0, 2, 3, 1)


def _build(architecture: Architecture, seed: int = 0) -> Any:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        module: nn.Module = ActorCritic(architecture) if architecture.model else UsersNetwork(architecture)
    module.eval()  # Dropout and batch statistics would make the learner's policy differ from the actor's.
    for part in module.modules():
        if isinstance(part, nn.RNNBase) and not part.dropout:
            part.train()  # cuDNN has no backward pass otherwise.
    return module


def lay_out(architecture: Architecture) -> None:
    """Fill in the layout and the size of memory, which only the module knows."""
    module = _build(architecture)
    for name, parameter in module.named_parameters():
        built_in_kernel = parameter.ndim == 4 and not architecture.has_user_code
        architecture.layout.add(name, tuple(parameter.shape), _CHANNELS_LAST if built_in_kernel else None)
    architecture.state = module.state_size
    architecture.mode_dependent_layers = mode_dependent_layers(module)


def users_weights(architecture: Architecture, seed: int) -> dict[str, np.ndarray]:
    """The parameters as the user's code makes them. The buffers made with them become the architecture's."""
    module = _build(architecture, seed)
    architecture.buffers = {name: buffer.numpy() for name, buffer in module.named_buffers()}
    return {
        name: p.detach().numpy() for name, p in module.named_parameters() if name.startswith(_USERS_PARTS)
    }


def bind(architecture: Architecture, weights: np.ndarray) -> Any:
    """A module whose parameters are views of `weights`."""
    module, views = _build(architecture), architecture.layout.views(weights)
    for name, parameter in module.named_parameters():
        parameter.data = torch.from_numpy(views[name])
    for name, buffer in module.named_buffers():
        if name in architecture.buffers:
            buffer.data = torch.tensor(architecture.buffers[name])
    return module


def mode_dependent_layers(module: nn.Module) -> dict[str, bool]:
    """The layers that act differently in training mode, and whether each does so even now."""
    kinds = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)
    return {
        f"{name} ({type(part).__name__})": part.training or not getattr(part, "track_running_stats", True)
        for name, part in module.named_modules()
        if isinstance(part, kinds) and float(getattr(part, "p", 1))
    }
