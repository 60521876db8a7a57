"""Optimizers that processes share, for hand-written asynchronous training loops.

Make one in the parent, and pass it to workers started by fork or spawn. Each worker computes on a copy of the
model, so that the weights cannot change between its forward and backward pass:

    optimizer.pull(local_model)
    loss_of(local_model).backward()
    optimizer.push(local_model)

See docs/migrating.md#a-hand-written-a3c.
"""

import contextlib
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from sounder._config import schema
from sounder._seeding import derive, seed_globals
from sounder._system import system
from sounder.errors import ConfigError

__all__ = ["SharedAdam", "SharedRMSprop", "seed_worker"]

_AT_LEAST_ZERO = schema.number(0)
_SWITCHES = ("maximize", "decoupled_weight_decay")
"""Options that a parameter group or a loaded state may turn on. Where one is not named, it is off."""


def seed_worker(seed: int, rank: int) -> int:
    """Seed `random`, `np.random` and PyTorch for this worker, and return a seed for its environment."""
    seed = schema.read("seed", schema.integer(0), seed)
    rank = schema.read("rank", schema.integer(0), rank)
    seed_globals(derive(seed, "worker", rank))
    return derive(seed, "environment", rank)


def _decay(value: Any) -> float:
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise ValueError("at least 0 and below 1")
    return float(value)


class _Group(UserDict[str, Any]):
    """A parameter group whose "lr" reads and writes shared memory, whoever assigns it."""

    def __init__(self, group: Mapping[str, Any], lr: Tensor) -> None:
        self._lr = lr
        super().__init__(group)

    def __getitem__(self, key: str) -> Any:
        return self._lr.item() if key == "lr" else self.data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            self._lr.fill_(value)
        self.data[key] = value


class _SharedOptimizer(torch.optim.Optimizer):
    """Makes all state at construction: state made at the first step would be private to each process."""

    _MOMENTS: ClassVar[tuple[str, ...]]
    _LACKS: ClassVar[tuple[str, ...]]
    """Options of the `torch.optim` twin that need more state than this class has."""

    def __init__(self, params: ParamsT, lock: bool, lr: float, eps: float, weight_decay: float, **more: Any):
        self._lock = system.new_lock() if lock else contextlib.nullcontext()
        numbers = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        self._pulled: list[Tensor] = []
        """The parameters that this process last pulled into, which a compiled loss may use in place of the shared."""
        super().__init__(params, {k: schema.read(k, _AT_LEAST_ZERO, v) for k, v in numbers.items()} | more)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_lock": self._lock, "_pulled": []}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters. Only workers started afterwards see them."""
        self._refuse_lacking(param_group)
        super().add_param_group(param_group)
        parameters = param_group["params"]
        if any(parameter.device.type != "cpu" for parameter in parameters):
            self.param_groups.pop()
            raise ConfigError(
                "Shared parameters must be on the CPU. A worker's own copy may be on any device."
            )
        # Views of few tensors, since each shared tensor keeps a file descriptor open.
        lr, *steps = torch.zeros(1 + len(parameters), dtype=torch.float64).share_memory_()
        self.param_groups[-1] = _Group(param_group, lr)  # type: ignore[call-overload]
        for parameter, step in zip(parameters, steps, strict=True):
            parameter.share_memory_()
            parameter.grad = None  # `Module.share_memory()` may have shared it, and gradients are private.
            moments = parameter.new_zeros(len(self._MOMENTS), *parameter.shape).share_memory_()
            self.state[parameter] = {"step": step, **dict(zip(self._MOMENTS, moments, strict=True))}

    def share_memory(self) -> Self:
        """Does nothing, as everything is shared already. Hand-written loops commonly call it."""
        return self

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Zero the gradients in place, whatever `set_to_none` says, so that an aliased one is zeroed too."""
        super().zero_grad(set_to_none=False)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients that this process holds on the shared parameters."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad(), self._lock:
            for group in self.param_groups:
                parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
                if any(parameter.grad.is_sparse for parameter in parameters):
                    raise ConfigError("Sparse gradients are not supported. Make the layer with sparse=False.")
                if parameters:
                    self._update(group, parameters, [parameter.grad for parameter in parameters])
        return loss

    def pull(self, local_model: nn.Module | Iterable[Tensor]) -> None:
        """Copy the shared weights into a worker's own model."""
        pairs = self._pairs(local_model)
        self._pulled[:] = [local for _, local in pairs]
        with torch.no_grad(), self._lock:
            for shared, local in pairs:
                local.copy_(shared)

    def push(self, local_model: nn.Module | Iterable[Tensor]) -> None:
        """Apply the gradients of a worker's own model to the shared weights, and clear them."""
        pairs = self._pairs(local_model)
        for shared, local in pairs:
            shared.grad = None if local.grad is None else local.grad.to(shared)
        self.step()
        for shared, local in pairs:
            shared.grad = local.grad = None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, which running workers do not change."""
        saved = super().state_dict()
        with self._lock:
            saved["state"] = {
                index: {name: tensor.clone() for name, tensor in state.items()}
                for index, state in saved["state"].items()
            }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state of this class or its `torch.optim` twin into the shared memory that workers see."""
        groups = state_dict["param_groups"]
        if [len(group["params"]) for group in groups] != [
            len(group["params"]) for group in self.param_groups
        ]:
            raise ConfigError("The saved optimizer has other parameter groups than this one.")
        copies = []
        for group, saved in zip(self.param_groups, groups, strict=True):
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                own = self.state[parameter]
                state = state_dict["state"].get(index) or {name: torch.zeros_like(own[name]) for name in own}
                if state.keys() != own.keys() or state[self._MOMENTS[0]].shape != parameter.shape:
                    raise ConfigError(
                        f"The saved state of parameter {index} does not fit: {type(self).__name__} needs "
                        f"exactly {', '.join(own)}, for the shape {tuple(parameter.shape)}."
                    )
                copies += [(own[name], torch.as_tensor(state[name])) for name in own]
            self._refuse_lacking(saved)
        with self._lock:
            for tensor, value in copies:
                tensor.copy_(value)
            for group, saved in zip(self.param_groups, groups, strict=True):
                group.update({name: False for name in _SWITCHES if name in group})
                group.update({key: value for key, value in saved.items() if not key.startswith("param")})

    def _refuse_lacking(self, group: Mapping[str, Any]) -> None:
        for name in self._LACKS:
            if group.get(name):
                raise ConfigError(
                    f"{type(self).__name__} has no {name}, so it cannot take {name}={group[name]}."
                )

    def _pairs(self, local_model: nn.Module | Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each shared parameter with its local twin: by name if the optimizer has names, else by order."""
        shared = [parameter for group in self.param_groups for parameter in group["params"]]
        if not isinstance(local_model, nn.Module):
            local = list(local_model)
        elif names := [name for group in self.param_groups for name in group.get("param_names", ())]:
            named = dict(local_model.named_parameters())
            local = [named[name] for name in names if name in named]
        else:
            local = list(local_model.parameters())
        if [tensor.shape for tensor in local] != [tensor.shape for tensor in shared]:
            raise ConfigError(
                f"The local model's {len(local)} parameters do not match the optimizer's {len(shared)} in "
                "number, shape or order. Use a copy of the shared model, and if the optimizer has only some "
                "of its parameters or has them in groups, give it named_parameters()."
            )
        if local and local[0].data_ptr() == shared[0].data_ptr():
            raise ConfigError("This is the shared model itself. Give each worker copy.deepcopy(model).")
        return list(zip(shared, local, strict=True))

    def _states(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        return [self.state[parameter][name] for parameter in parameters]

    def _update(self, group: Mapping[str, Any], parameters: list[Tensor], gradients: list[Tensor]) -> None:
        raise NotImplementedError


class SharedAdam(_SharedOptimizer):
    """`torch.optim.Adam` with its weights, moments, step counts and learning rate in shared memory.

    Updates overlap, as in Hogwild, unless `lock=True` makes reads and updates take turns.
    """

    _MOMENTS = ("exp_avg", "exp_avg_sq")
    _LACKS = ("amsgrad",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        lock: bool = False,
    ) -> None:
        first, second = (schema.read("Each of betas", _decay, beta) for beta in betas)
        super().__init__(params, lock, lr, eps, weight_decay, betas=(first, second))

    def _update(self, group: Mapping[str, Any], parameters: list[Tensor], gradients: list[Tensor]) -> None:
        adam(
            parameters,
            gradients,
            self._states(parameters, "exp_avg"),
            self._states(parameters, "exp_avg_sq"),
            [],
            self._states(parameters, "step"),
            # Several times faster, but it takes every tensor to be laid out alike.
            fused=all(tensor.is_contiguous() for tensor in (*parameters, *gradients)),
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=group.get("maximize", False),
            decoupled_weight_decay=group.get("decoupled_weight_decay", False),
        )


class SharedRMSprop(_SharedOptimizer):
    """`torch.optim.RMSprop` without momentum, shared as `SharedAdam` is.

    `eps_inside=True` divides by `sqrt(average + eps)`, as the A3C paper does.
    """

    _MOMENTS = ("square_avg",)
    _LACKS = ("momentum", "centered", "decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        eps_inside: bool = False,
        lock: bool = False,
    ) -> None:
        alpha = schema.read("alpha", _decay, alpha)
        super().__init__(params, lock, lr, eps, weight_decay, alpha=alpha, eps_inside=eps_inside)

    def _update(self, group: Mapping[str, Any], parameters: list[Tensor], gradients: list[Tensor]) -> None:
        lr, alpha, eps = group["lr"], group["alpha"], group["eps"]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            state = self.state[parameter]
            state["step"].add_(1)
            if group.get("maximize"):
                gradient = -gradient
            if group["weight_decay"]:
                gradient = gradient.add(parameter, alpha=group["weight_decay"])
            average = state["square_avg"].mul_(alpha).addcmul_(gradient, gradient, value=1 - alpha)
            scale = (average + eps).sqrt_() if group["eps_inside"] else average.sqrt().add_(eps)
            parameter.addcdiv_(gradient, scale, value=-lr)
