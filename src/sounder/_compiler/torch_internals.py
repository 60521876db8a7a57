"""All that Sounder uses of PyTorch's insides. The tests of lowering exercise each."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

pytree = _pytree


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports PyTorch's compiler, which takes seconds."""
        return False


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided and tensor.numel() else 0


def decomposition_of(operation: Any) -> Callable[..., Any] | None:
    """The operation in terms of simpler ones."""
    if operation.namespace == "prims":
        return operation.prim_impl
    if operation.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return operation.decompose
    return decomposition_table.get(operation)


def backward_nodes(tensor: torch.Tensor) -> set[Any]:
    """Return the nodes of autograd's graph that a gradient from this tensor would pass."""
    seen, waiting = set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return seen


def gradient_hooks(tensor: torch.Tensor) -> tuple[list[Any], list[Any]]:
    """Return the hooks that are given a tensor's gradient, and those that are given the tensor once it has one."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return list((before or {}).values()), list((after or {}).values())


def has_backward_hooks(layer: torch.nn.Module) -> bool:
    return bool(layer._backward_hooks or layer._backward_pre_hooks)


def writes_first_argument(operation: Any) -> bool:
    aliases = [argument.alias_info for argument in operation._schema.arguments]
    return bool(aliases and aliases[0] and aliases[0].is_write)


@contextlib.contextmanager
def plain_operations() -> Iterator[None]:
    """No fused attention or recurrence, and no distribution that looks at its arguments' values."""
    distributions = torch.distributions.Distribution
    validates, fuses = distributions._validate_args, torch.backends.mkldnn.enabled
    distributions.set_default_validate_args(False)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        distributions.set_default_validate_args(validates)
        torch.backends.mkldnn.enabled = fuses


is_dispatching = torch._C._len_torch_dispatch_stack
"""It is true inside a dispatch mode, such as a tracer's."""
copy_each = torch._foreach_copy_
learning_flags = operator.attrgetter("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")


def require(condition: torch.Tensor) -> None:
    """Raise unless all of a tensor is true, as one operation that a tracer sees."""
    torch._assert_async(condition)


def global_module_hooks() -> list[dict[Any, Any]]:
    """Return the tables of the hooks that are called around every module."""
    kinds = "forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks"
    return [getattr(torch.nn.modules.module, f"_global_{kind}") for kind in kinds]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[dict[Any, Any]]:
    """Return the tables of the hooks that are called around an optimizer's step."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def has_plain_step(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether `step` does just what its class's does. A scheduler's wrapper only notes that it was called."""
    own = vars(optimizer).get("step")
    is_noting = hasattr(own, "_wrapped_by_lr_sched") and own.__wrapped__ is type(optimizer).step  # type: ignore[union-attr]
    return not any(step_hooks(optimizer)) and (own is None or is_noting)


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that the optimizer has not been stepped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def buffer_names(layer: torch.nn.Module) -> list[str]:
    """Return the names of a layer's own buffers, also of those that are still None."""
    return list(layer._buffers.keys())
