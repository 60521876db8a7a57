"""The user's encoder or whole network, as a function from rows to rows."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from sounder._networks.architecture import Architecture
from sounder._networks.inputs import Inputs
from sounder._networks.layout import Layout
from sounder._networks.modules import copies
from sounder._networks.modules.observations import example_rows, users_observation, users_space
from sounder._networks.modules.state import StatePacking
from sounder._networks.operations.foreign import call_module
from sounder._networks.operations.movement import columns
from sounder._networks.values import Value
from sounder.errors import ConfigError


class OwnModule:
    """A fresh copy of the user's `module`.

    It is called with the rows of each visible leaf and, if it has memory, with the state and the episode starts.
    An encoder gives its features. A network gives its action parameters, its value and its state, side by side.
    """

    def __init__(self, architecture: Architecture) -> None:
        code, actions = architecture.own, architecture.interface.actions
        assert code is not None
        self.architecture, self.role = architecture, code.role
        self._whole = code.role == "network"
        with copies.seeded(code.seed), torch.no_grad():
            made = code.make(users_space(architecture), *[actions.space] * self._whole)
            self.module: Any = copies.private_copy(made, "model" if self._whole else "encoder")
            self._takes_state = self._whole and _takes_two(self.module.forward)
            self._packing = StatePacking(self._initial_state)
            self.state_size = self._packing.size
            self.width = self(*self.examples(2)).shape[1] - self.state_size  # This also settles lazy layers.
        constants = copies.constants(self.module, self.role)
        for name, array in constants.items():
            saved = code.buffers.setdefault(name, array.copy())
            if saved.shape != array.shape:
                raise ConfigError(
                    f"The saved {name} has shape {saved.shape}, and this module's has {array.shape}."
                )
            array[...] = saved
        self.parameters: dict[str, nn.Parameter] = dict(self.module.named_parameters(self.role))
        names = {id(x): name for name, x in (*self.parameters.items(), *self.module.named_buffers(self.role))}
        entries = self.module.state_dict(keep_vars=True).items()
        code.state_keys = {key: names[id(x)] for key, x in entries if id(x) in names}
        self.frozen = {name for name, parameter in self.parameters.items() if not parameter.requires_grad}
        self.gives_log_std = self._whole and self.width - 1 > architecture.head
        if self._whole and self.width - 1 not in (architecture.head, architecture.outputs):
            raise ConfigError(
                f"The network gives {self.width - 1} action parameters, but {actions.space} needs {actions.logits} "
                f"logits, then {actions.continuous} means, then optionally as many log deviations."
            )

    def __call__(self, *rows: Tensor) -> Tensor:
        return torch.cat(list(self.results(*rows).values()), dim=1)

    def results(self, *rows: Tensor) -> dict[str, Tensor]:
        observation = users_observation(self.architecture, rows[: len(self.architecture.visible)])
        count = rows[0].shape[0]
        if not self._whole:
            return {"features": _features(self.module(observation), count)}
        state = None
        if self.state_size:
            initial = self._packing.pack(self._initial_state(count)).to(rows[-2])
            state = self._packing.unpack(torch.where(rows[-1].bool(), initial, rows[-2]))
        outputs, values, *after = self._results(self.module(observation, *[state] * self._takes_state), count)
        found = {"outputs": outputs, "values": values.reshape(-1, 1)}
        return found | {"state": self._packing.pack(after[0])} if after else found

    def examples(self, count: int) -> list[Tensor]:
        """Rows to call it with, at the start of episodes."""
        memory = [torch.zeros(count, self.state_size), torch.ones(count, 1)]
        return example_rows(self.architecture, count) + memory * bool(self.state_size)

    def add_to(self, inputs: Inputs, layout: Layout) -> Value:
        """Its result in a graph, but for the state, which is remembered."""
        for name, parameter in self.parameters.items():
            layout.add(name, tuple(parameter.shape))
        memory = [inputs.recall(self.state_size), inputs.starts] if self.state_size else []
        leaves = (inputs.read(leaf.columns, leaf.in_pixels) for leaf in self.architecture.visible)
        result = call_module(*leaves, *memory, self.width + self.state_size)
        if memory:
            inputs.remember(memory[0], columns(result, self.width, self.state_size))
        return columns(result, 0, self.width)

    @functools.cached_property
    def policy_parameters(self) -> set[str]:
        """Those that the action parameters depend on, at this step or through the state."""
        if not self._whole:
            return set(self.parameters)
        found: list[Tensor] = []
        hook = self.module.register_forward_hook(lambda module, arguments, result: found.append(result))
        with copies.seeded(0), torch.enable_grad(), hook:
            self(*(rows := self.examples(2)))
            if self.state_size:
                observation = users_observation(self.architecture, rows[:-2])
                self.module(observation, found[-1][2])
        learning = {name: p for name, p in self.parameters.items() if p.requires_grad}
        if not (outputs := found[-1][0]).requires_grad:
            return set()
        used = torch.autograd.grad(outputs.sum(), list(learning.values()), allow_unused=True)
        return {name for name, gradient in zip(learning, used, strict=True) if gradient is not None}

    def mode_dependent_layers(self) -> dict[str, bool]:
        return copies.mode_dependent_layers(self.module, self.role)

    def _initial_state(self, count: int) -> Any:
        has_memory = self._whole and hasattr(self.module, "initial_state")
        return self.module.initial_state(count) if has_memory else None

    def _results(self, result: Any, count: int) -> list[Any]:
        lengths = (3,) if self.state_size else (2, 3)
        if (
            not isinstance(result, tuple | list)
            or len(result) not in lengths
            or not isinstance(result[0], Tensor)
        ):
            raise ConfigError(
                "The network's forward(observation, state) must return (action_parameters, value, state). "
                "Without memory, forward(observation) may return (action_parameters, value)."
            )
        outputs, heads = result[0], self.architecture.heads
        values = outputs.new_zeros(count) if heads.q_values or heads.critics else result[1]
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
        return [outputs, values, *result[2:] * bool(self.state_size)]


def _takes_two(forward: Any) -> bool:
    try:
        inspect.signature(forward).bind(None, None)
    except TypeError:
        return False
    return True


def _features(encoded: Any, count: int) -> Tensor:
    if not isinstance(encoded, Tensor) or encoded.ndim != 2 or encoded.shape[0] != count:
        found = tuple(encoded.shape) if isinstance(encoded, Tensor) else type(encoded).__name__
        raise ConfigError(
            f"The encoder must return [batch, features]; for a batch of {count} it gave {found}."
        )
    return encoded
