"""What follows a loss: zeroing, backward, clipping and the optimizers' steps, as PyTorch does them."""

import itertools
import operator
from collections.abc import Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from sounder._compiler import torch_internals
from sounder._compiler.tracing.guards import Slot
from sounder._kernels.optimizer import NORM_EPSILON
from sounder._loops.nests import flatten
from sounder._loops.snapshots import Snapshot
from sounder.errors import ConfigError


def loss_of(result: Any) -> Tensor:
    """Return the first tensor of a function's result."""
    flatten(result, tensors := list[Tensor](), [])
    if not tensors or tensors[0].numel() != 1:
        found = f"a tensor of shape {tuple(tensors[0].shape)}" if tensors else type(result).__name__
        raise ConfigError(
            f"With an optimizer, the function must return the loss first, as a tensor of one number, not {found}."
        )
    return tensors[0]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [x for group in optimizer.param_groups for x in group["params"]]


def pulled_by(optimizer: Optimizer) -> list[Tensor]:
    """Return the twins of a shared optimizer's parameters in this process's own model."""
    return getattr(optimizer, "_pulled", [])


class Descent:
    """The optimizers of one loss. Call `refresh` before each use."""

    def __init__(self, optimizers: Sequence[Optimizer], max_norm: float | None) -> None:
        self.optimizers, self.max_norm = optimizers, max_norm
        self.parameters: list[Tensor] = []
        """Those of the optimizers, and their twins in a model that was pulled into."""
        self.learning: list[Tensor] = []
        """Those of them that take a gradient."""
        self.version = 0
        """It grows whenever anything but a number in the optimizers changes."""
        self._kinds: dict[tuple[Any, ...], tuple[int, list[Tensor]]] = {}
        self._snapshot: Snapshot | None = None

    def refresh(self) -> int:
        """Return a number that stands for which parameters are learning, and which have hooks."""
        if (
            self._snapshot is None
            or not self._snapshot.holds()
            or not all(map(operator.is_, itertools.chain(*self._states), self._states_seen))
            or [*map(torch_internals.learning_flags, self.parameters)] != self._flags
        ):
            self._look()
        return self._kind

    def backward(self, result: Any) -> None:
        """Leave the gradient of a function's result in the learning parameters, and in no others."""
        loss = loss_of(result)
        for parameter in self.parameters:
            parameter.grad = None
        if loss.requires_grad and self.learning:
            loss.backward(inputs=self.learning)
        if all(x.grad is None for x in self.learning):
            raise ConfigError(
                "The loss has no gradient for any parameter of its optimizer. Check that the optimizer has this "
                "network's parameters, and that nothing detaches the loss. With a shared optimizer and a copy of "
                "the network, call optimizer.pull(copy) first."
            )

    def clip(self) -> None:
        if self.max_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.learning, self.max_norm)

    def share_of(self, norm: float) -> float:
        """Return what clipping leaves of a gradient of this norm."""
        return 1.0 if self.max_norm is None else min(1.0, self.max_norm / (norm + NORM_EPSILON))

    def step(self) -> None:
        for optimizer in self.optimizers:
            if any(x.grad is not None for x in pulled_by(optimizer)):
                optimizer.push(pulled_by(optimizer))  # type: ignore[attr-defined]
            else:
                optimizer.step()

    def _look(self) -> None:
        self.parameters = [x for each in self.optimizers for x in (*parameters_of(each), *pulled_by(each))]
        self.parameters = list({id(x): x for x in self.parameters}.values())
        self._flags = [*map(torch_internals.learning_flags, self.parameters)]
        self.learning, self.version = [x for x in self.parameters if x.requires_grad], self.version + 1
        kind = tuple((id(x), any(torch_internals.gradient_hooks(x))) for x in self.learning)
        self._kind = self._kinds.setdefault(kind, (len(self._kinds), self.learning))[0]
        self._states = [optimizer.state.values() for optimizer in self.optimizers]
        self._states_seen = [*itertools.chain(*self._states)]
        slots, counted = list[Slot](), list[Sized]()
        for optimizer in self.optimizers:
            groups, pulled = optimizer.param_groups, pulled_by(optimizer)
            slots += [Slot(name, vars(optimizer), name) for name in ("param_groups", "state", "step")]
            slots += [Slot("a group", groups, n) for n in range(len(groups))]
            slots += [Slot("params", group, "params") for group in groups if isinstance(group, dict)]
            slots += [Slot("a twin", pulled, n) for n in range(len(pulled))]
            counted += [groups, pulled, optimizer.state, *(group["params"] for group in groups)]
            counted += torch_internals.step_hooks(optimizer)
            for state in optimizer.state.values():
                slots += [Slot(name, state, name) for name in state]
                counted.append(state)
        self._snapshot = Snapshot(slots, counted)
