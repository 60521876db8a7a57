"""The user's whole network, given the interface of the built-in one."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from sounder._models import encoders
from sounder._models.architecture import Architecture
from sounder.errors import ConfigError


class UsersNetwork(nn.Module):
    """Packs any nest of state tensors into one row for each environment, and restarts it with episodes."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        assert architecture.network is not None
        interface = architecture.interface
        self._layout, self._q_values = interface.observations, architecture.q_values
        made = architecture.network(encoders.users_space(self._layout), interface.actions.space)
        self.network: Any = encoders.users_module(made, "model")
        two, self._nesting = pytree.tree_flatten(self._initial(2))
        three = pytree.tree_leaves(self._initial(3))
        self._axes = [_batch_axis(*pair) for pair in zip(two, three, strict=True)]
        self._shapes = [
            None if axis is None else part.movedim(axis, 0).shape[1:]
            for part, axis in zip(two, self._axes, strict=True)
        ]
        self.state_size = sum(math.prod(shape) for shape in self._shapes if shape is not None)

        rows = torch.zeros(2, self._layout.features), torch.zeros(2, self._layout.pixels)
        width = self._step(*rows, self._initial(2))[0].shape[1]
        actions = interface.actions
        if width not in (architecture.head, architecture.outputs):
            raise ConfigError(
                f"The network gives {width} action parameters, but {actions.space} needs {actions.logits} logits, "
                f"then {actions.continuous} means, then optionally as many log deviations."
            )
        self.log_std = nn.Parameter(torch.zeros(actions.continuous)) if width < architecture.outputs else None

    def _initial(self, count: int) -> Any:
        return self.network.initial_state(count) if hasattr(self.network, "initial_state") else None

    def _pack(self, state: Any) -> Tensor:
        parts = zip(pytree.tree_leaves(state), self._axes, self._shapes, strict=True)
        return torch.cat(
            [p.movedim(a, 0).reshape(-1, math.prod(s)) for p, a, s in parts if s is not None], dim=1
        )

    def _unpack(self, rows: Tensor) -> Any:
        columns = iter(rows.split([math.prod(shape) for shape in self._shapes if shape is not None], dim=1))
        parts = [
            None if shape is None else next(columns).reshape(-1, *shape).movedim(0, axis or 0).contiguous()
            for axis, shape in zip(self._axes, self._shapes, strict=True)
        ]
        return pytree.tree_unflatten(parts, self._nesting)

    def _step(self, features: Tensor, pixels: Tensor, state: Any) -> tuple[Tensor, Tensor, Any]:
        result = self.network(encoders.users_observation(self._layout, features, pixels), state)
        if not isinstance(result, tuple | list) or len(result) != 3 or not isinstance(result[0], Tensor):
            raise ConfigError(
                "The network's forward(observation, state) must return (action_parameters, value, state)."
            )
        (outputs, values, state), count = result, features.shape[0]
        values = outputs.new_zeros(count) if self._q_values else values
        if (
            outputs.ndim != 2
            or outputs.shape[0] != count
            or not isinstance(values, Tensor)
            or values.numel() != count
        ):
            raise ConfigError(
                f"For a batch of {count}, the network must give action parameters [{count}, n] and a value for each; "
                f"it gave {tuple(outputs.shape)} and {tuple(getattr(values, 'shape', ()))}."
            )
        return outputs, values.reshape(-1), state

    def forward(
        self, features: Tensor, pixels: Tensor, state: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.state_size:
            count, steps = state.shape[0], []
            initial = self._pack(self._initial(count)).to(state)
            for t, start in enumerate(starts.unbind()):
                now = slice(t * count, (t + 1) * count)
                given = self._unpack(torch.where(start.unsqueeze(1), initial, state))
                *step, after = self._step(features[now], pixels[now], given)
                state = self._pack(after)
                steps.append(step)
            outputs, values = (torch.cat(part) for part in zip(*steps, strict=True))
        else:
            outputs, values, _ = self._step(features, pixels, None)
        if self.log_std is not None:
            outputs = torch.cat([outputs, self.log_std.expand(outputs.shape[0], -1)], dim=1)
        return outputs, values, state


def _batch_axis(for_two: Any, for_three: Any) -> int | None:
    if for_two is None:
        return None
    if isinstance(for_two, Tensor):
        for axis, sizes in enumerate(zip(for_two.shape, for_three.shape, strict=True)):
            if sizes == (2, 3):
                return axis
    raise ConfigError(
        "initial_state(n) must return tensors, or tuples, lists or dicts of them, with an axis of n."
    )
