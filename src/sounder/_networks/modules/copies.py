"""Making copies of the user's module that are all the same function."""

import contextlib
import copy
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sounder.errors import ConfigError


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every global generator, and leave them afterwards as they were. One thread runs meanwhile."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]), one_thread():
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """For small tensors. On a busy machine, PyTorch's threads spend far longer waiting for each other than working."""
    previous = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def private_copy(made: Any, role: str) -> nn.Module:
    """The user's function may hand out one module to every network that asks."""
    if not isinstance(made, nn.Module):
        raise ConfigError(f"The {role} function must return an nn.Module, not {made!r:.80}.")
    for name, parameter in made.named_parameters():
        if parameter.dtype != torch.float32:
            raise ConfigError(f"Parameters must be float32, and the {role}'s {name} is {parameter.dtype}.")
    # PyTorch copies neither a lazy layer's buffers nor what a hook has computed from parameters.
    memo: dict[int, Any] = {
        id(lazy): nn.UninitializedBuffer(dtype=lazy.dtype)  # type: ignore[call-arg]
        for lazy in made.buffers()
        if nn.parameter.is_lazy(lazy)
    }
    for part in made.modules():
        memo |= {
            id(x): x.detach().clone() for x in vars(part).values() if isinstance(x, Tensor) and not x.is_leaf
        }
    module = copy.deepcopy(made, memo)
    module.eval()  # Dropout and batch statistics would make the learner's policy differ from the actor's.
    for part in module.modules():
        if isinstance(part, nn.RNNBase) and not part.dropout:
            part.train()  # cuDNN has no backward pass otherwise.
    return module


def constants(module: nn.Module, prefix: str) -> dict[str, np.ndarray]:
    """Views of its buffers, and of the tensors and arrays that it keeps as plain attributes."""
    found: dict[str, Any] = dict(module.named_buffers(prefix))
    for path, part in module.named_modules(prefix=prefix):
        found |= {f"{path}.{name}": value for name, value in vars(part).items()}
    plain = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8, torch.bool)
    found |= {
        name: x.numpy()
        for name, x in found.items()
        if type(x) is Tensor and x.dtype in plain and x.layout == torch.strided and not x.requires_grad
    }
    return {
        name: x
        for name, x in found.items()
        if type(x) is np.ndarray and x.dtype.kind in "biuf" and x.flags.writeable
    }


def mode_dependent_layers(module: nn.Module, prefix: str) -> dict[str, bool]:
    """The layers that act differently in training mode, and whether each does so even now."""
    found = {}
    for name, part in module.named_modules(prefix=prefix):
        kinds = {kind.__name__ for kind in type(part).__mro__}
        if kinds & {"_DropoutNd", "_BatchNorm"} and float(getattr(part, "p", 1)):
            found[f"{name} ({type(part).__name__})"] = part.training or not getattr(
                part, "track_running_stats", True
            )
        elif "_SpectralNorm" in kinds or "weight_u" in dict(part.named_buffers(recurse=False)):
            found[f"{name} (spectral_norm)"] = part.training
    return found
