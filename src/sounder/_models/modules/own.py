"""The user's encoder or whole network, as a function from rows to rows."""

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sounder._compiler import modes
from sounder._compiler.layout import Layout
from sounder._compiler.operations.foreign import call_module
from sounder._compiler.operations.movement import columns
from sounder._compiler.torch_internals import backward_nodes
from sounder._compiler.values import Value
from sounder._models.architecture import Architecture
from sounder._models.heads import StateCritic
from sounder._models.inputs import Inputs
from sounder._models.modules import copies
from sounder._models.modules.observations import example_rows, users_observation, users_space
from sounder._models.modules.state import StatePacking
from sounder._models.modules.statistics import Statistics, numbers_in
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
        with modes.default_modes(), modes.seeded(code.seed), torch.no_grad():
            seen = users_space(architecture)
            self._make(code.make(seen, actions.space) if self._whole else code.make(seen))
        constants, statistics = copies.constants(self.module, self.role), self.statistics.read()
        for name, array in (constants | statistics).items():
            saved = code.buffers.setdefault(name, array.copy())
            if saved.shape != array.shape and (saved.ndim or name not in statistics):
                raise ConfigError(
                    f"The saved {name} has shape {saved.shape}, and this module's has {array.shape}."
                )
            array[...] = saved
        self.statistics.write(code.buffers)
        self.parameters: dict[str, nn.Parameter] = dict(self.module.named_parameters(self.role))
        names = {id(x): name for name, x in (*self.parameters.items(), *self.module.named_buffers(self.role))}
        entries = self.module.state_dict(keep_vars=True).items()
        code.state_keys = {key: names[id(x)] for key, x in entries if id(x) in names}
        self.frozen = {name for name, parameter in self.parameters.items() if not parameter.requires_grad}
        self.gives_log_std = self._whole and bool(actions.continuous) and self.width - 1 > architecture.head
        if self._whole and (atoms := architecture.heads.atoms) > 1:
            if self.width - 1 != actions.logits * atoms:
                raise ConfigError(
                    f"The network gives {self.width - 1} action parameters, but this algorithm needs {atoms} for each "
                    f"of the {actions.logits} options in turn."
                )
        elif self._whole and self.width - 1 not in (architecture.head, architecture.outputs):
            raise ConfigError(
                f"The network gives {self.width - 1} action parameters, but {actions.space} needs {actions.logits} "
                f"logits, then {actions.continuous} means, then optionally as many log deviations."
            )

    def _make(self, made: Any) -> None:
        copies.require_module(made, "model" if self._whole else "encoder")
        self.module: Any = copies.private_copy(made)
        self.mode_dependent_layers = modes.mode_dependent_layers(self.module, self.role)
        in_training, first = modes.layers_in_training(self.module), numbers_in(self.module, self.role)
        modes.set_to_act(self.module)
        self._takes_state = self._whole and _takes_two(self.module.forward)
        self._packing = StatePacking(functools.partial(self._initial_state, self.module))
        self.state_size = self._packing.size
        self._around: Callable[[], AbstractContextManager[None]] = nullcontext
        with copies.WithoutOriginal(made, self.role):
            self.width = self(*self.examples(2)).shape[1] - self.state_size  # This also settles lazy layers.
        self._gathering = modes.gathering_layers(self.module, in_training)
        for name in sorted(
            self._gathering & modes.hidden_batch_norms(self.module, lambda: self(*self.examples(2)))
        ):
            self._gathering.remove(name)
            label = f"{self.role}.{name} ({type(self.module.get_submodule(name)).__name__})"
            self.mode_dependent_layers.setdefault(label, False)
        with modes.seeded(0), warnings.catch_warnings(action="ignore"):
            self.statistics = Statistics(self.module, self.role, self._gathering, self._feed)
        self.statistics.write(first)
        self.mode_dependent_layers |= dict.fromkeys(self.statistics.unreachable, False)
        if self.statistics.always:
            self._around = self.statistics.held

    def __call__(self, *rows: Tensor) -> Tensor:
        return torch.cat(list(self.results(*rows).values()), dim=1)

    def results(self, *rows: Tensor) -> dict[str, Tensor]:
        """Return float32, whatever precision the module computes in."""
        with self._around():
            result, count = self._forward(self.module, rows), rows[0].shape[0]
        if not self._whole:
            return {"features": _features(result, count).float()}
        outputs, values, *after = self._results(result, count)
        found = {"outputs": outputs.float(), "values": values.reshape(-1, 1).float()}
        return found | {"state": self._packing.pack(after[0]).float()} if after else found

    def gather(self, batches: Sequence[Sequence[np.ndarray]]) -> dict[str, np.ndarray]:
        """Call the module in training mode on each batch of rows, and return its statistics."""
        modes.set_to_gather(self.module, self._gathering)
        with modes.default_modes(), modes.one_thread(), torch.no_grad():
            for rows in batches:
                self._forward(self.module, [torch.from_numpy(x).float() for x in rows])
        return self.statistics.read()

    def _forward(self, module: Any, rows: Sequence[Tensor]) -> Any:
        observation = users_observation(self.architecture, rows[: len(self.architecture.visible)])
        state = None
        if self.state_size:
            initial = self._packing.pack(self._initial_state(module, rows[0].shape[0])).to(rows[-2])
            state = self._packing.unpack(torch.where(rows[-1].bool(), initial, rows[-2]))
        return module(observation, state) if self._takes_state else module(observation)

    def _feed(self, module: nn.Module, count: int, scale: float, shift: float) -> None:
        rows, leaves = self.examples(count), len(self.architecture.visible)
        self._forward(module, [*(x * scale + shift for x in rows[:leaves]), *rows[leaves:]])

    def examples(self, count: int) -> list[Tensor]:
        """Rows to call it with, at the start of episodes."""
        memory = [torch.zeros(count, self.state_size), torch.ones(count, 1)] if self.state_size else []
        return example_rows(self.architecture, count) + memory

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
        learning = {name: p for name, p in self.parameters.items() if p.requires_grad}
        with modes.default_modes(), modes.seeded(0), hook:
            self(*(rows := self.examples(2)))
            if self.state_size:
                observation = users_observation(self.architecture, rows[:-2])
                with self._around():
                    self.module(observation, found[-1][2])
        used = {id(getattr(node, "variable", None)) for node in backward_nodes(found[-1][0])}
        return {name for name, parameter in learning.items() if id(parameter) in used}

    def _initial_state(self, module: Any, count: int) -> Any:
        return module.initial_state(count) if self._whole and hasattr(module, "initial_state") else None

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
        outputs, architecture = result[0], self.architecture
        is_critic = architecture.heads.critic == StateCritic() and not architecture.unseen
        values = result[1] if is_critic else outputs.new_zeros(count)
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
        return [outputs, values, result[2]] if self.state_size else [outputs, values]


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
