"""The modes that the user's module runs in, whatever those of the caller are."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn


@contextlib.contextmanager
def _outside_callers_modes() -> Iterator[None]:
    # Under the caller's autocast, the module's own would keep its rounded weights from one step to the next.
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False, cache_enabled=False):
        yield


def default_modes() -> contextlib.AbstractContextManager[None]:
    """Return a context with gradients, and without the caller's inference mode or autocast."""
    if torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"):
        return _outside_callers_modes()
    return torch.enable_grad()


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
def pytorch_threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


one_thread = functools.partial(pytorch_threads, 1)
"""On small tensors and a busy machine, PyTorch's threads mostly wait for each other."""


def _is_kind(layer: nn.Module, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(layer).__mro__)


def _is_pretrained(layer: nn.Module) -> bool:
    """Whether a batch norm came with statistics, or with frozen weights."""
    mean, variance = (getattr(layer, name, None) for name in ("running_mean", "running_var"))
    has_statistics = mean is not None and variance is not None and bool(mean.any() or (variance != 1).any())
    return has_statistics or any(not parameter.requires_grad for parameter in layer.parameters())


def _drops(layer: nn.Module) -> bool:
    if isinstance(layer, nn.RNNBase):
        return bool(layer.dropout) and layer.num_layers > 1
    return _is_kind(layer, "_DropoutNd") and bool(layer.p)


def layers_in_training(module: nn.Module) -> set[str]:
    return {name for name, layer in module.named_modules() if layer.training}


def set_to_act(module: nn.Module) -> None:
    """Turn off dropout and batch statistics, which would make the learner's policy differ from the actor's."""
    module.eval()
    for layer in module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.dropout, layer.training = 0.0, True  # cuDNN has no backward pass in eval mode.
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False  # That zeroes the padded places, but only without gradients.


def hidden_batch_norms(module: nn.Module, call: Callable[[], object]) -> set[str]:
    """Return those whose input is learnt, as seen in a `call` of the module.

    They rely on a gradient through a batch's statistics. Without it, running ones undo what the layers below learn.
    """
    names = {layer: name for name, layer in module.named_modules() if _is_kind(layer, "_BatchNorm")}
    # TorchScript takes no hooks, so any of its own might be one.
    found = {
        name for name, layer in module.named_modules() if "BatchNorm" in getattr(layer, "original_name", "")
    }

    def look(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        if any(x.requires_grad for x in inputs):
            found.add(names[layer])

    if names:
        with contextlib.ExitStack() as hooks, torch.enable_grad():
            for layer in names:
                hooks.enter_context(layer.register_forward_pre_hook(look))
            call()
    return found


def gathering_layers(module: nn.Module, as_made: set[str]) -> set[str]:
    """Return those of the layers that were made in training mode that are to gather statistics in it."""
    return {
        name
        for name, layer in module.named_modules()
        if name in as_made
        and not _is_kind(layer, "_DropoutNd")
        and not (_is_kind(layer, "_BatchNorm") and _is_pretrained(layer))
    }


def set_to_gather(module: nn.Module, layers: set[str]) -> None:
    module.train()  # The author may have overridden it, to keep some layers frozen.
    for name, layer in module.named_modules():
        layer.training = layer.training and name in layers
        if _is_kind(layer, "_BatchNorm"):
            # A mean over all batches. One that follows the latest would cancel what the policy does to its input.
            layer.momentum = None


def mode_dependent_layers(module: nn.Module, prefix: str) -> dict[str, bool]:
    """Return the layers that act differently in training mode, and whether each does so in eval mode too."""
    found = {}
    for name, layer in module.named_modules(prefix=prefix):
        label = f"{name} ({type(layer).__name__})"
        if _is_kind(layer, "_BatchNorm") and not layer.track_running_stats:
            found[label] = True
        elif _drops(layer):
            found[label] = False
    return found
