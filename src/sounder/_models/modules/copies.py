"""Making copies of the user's module that are all the same function."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sounder._compiler.torch_internals import tensors_in
from sounder._models.modules.closures import deep_copy
from sounder.errors import ConfigError


def require_module(made: Any, role: str) -> None:
    if not isinstance(made, nn.Module):
        raise ConfigError(f"The {role} function must return an nn.Module, not {made!r:.80}.")
    for name, parameter in made.named_parameters():
        if parameter.dtype != torch.float32:
            raise ConfigError(f"Parameters must be float32, and the {role}'s {name} is {parameter.dtype}.")


def private_copy(made: nn.Module) -> nn.Module:
    """Return a copy, since the user's function may hand out one module to every network that asks."""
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
    return deep_copy(made, memo)


class WithoutOriginal(TorchFunctionMode):
    """Raises if code that runs inside it uses a parameter of the module that was copied, which would never learn."""

    def __init__(self, original: nn.Module, role: str) -> None:
        super().__init__()
        self._names = {id(x): name for name, x in original.named_parameters() if x.requires_grad}
        self._role = role

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        result = function(*arguments, **(named or {}))
        for x in tensors_in((arguments, named)) if isinstance(result, Tensor) else ():
            if id(x) in self._names:
                raise ConfigError(
                    f"Your {self._role} reaches its {self._names[id(x)]} through a global, a weak reference or a "
                    "class's closure. Sounder trains a copy, in which that would never learn. Reach it through self."
                )
        return result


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
