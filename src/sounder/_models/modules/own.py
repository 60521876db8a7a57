"""The user's encoder or whole network, as a function from rows to rows."""

import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sounder._compiler import modes
from sounder._compiler.layout import Layout
from sounder._compiler.operations.foreign import call_module
from sounder._compiler.operations.movement import columns
from sounder._compiler.sizes import evaluated, size_of
from sounder._compiler.torch_internals import backward_nodes
from sounder._compiler.values import Value
from sounder._models.architecture import ITEMS, Architecture
from sounder._models.heads import StateCritic
from sounder._models.inputs import Inputs
from sounder._models.modules import copies
from sounder._models.modules.observations import (
    example_rows,
    lengths_in,
    observed_values,
    users_observation,
    users_space,
)
from sounder._models.modules.state import StatePacking
from sounder._models.modules.statistics import Statistics, numbers_in
from sounder.errors import ConfigError


class OwnModule:
    """A fresh copy of the user's `module`.

    It is called with the rows of the `observed_values` and, if it has memory, with the state and the episode starts.
    It gives its `results` side by side, whose `widths` may follow the lengths of lists. Those of an encoder are its
    "features" and, for each list N that is picked from, "items/N". Those of a network are its "outputs", its "values"
    and its "state".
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
        self.gives_log_std = self._whole and self.widths["outputs"] != self._action_widths[0]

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
            self.widths = self._widths_at(self.examples(2))  # This also settles lazy layers.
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
        found = self._unchecked(rows)
        if lengths := lengths_in(self.architecture, rows):
            self._require_widths(found, lengths)
        return found

    def _unchecked(self, rows: Sequence[Tensor]) -> dict[str, Tensor]:
        with self._around():
            result, count = self.call(self.module, rows), rows[0].shape[0]
        if not self._whole:
            return self._encoded(result, count, lengths_in(self.architecture, rows))
        outputs, values, *after = self._results(result, count)
        found = {"outputs": outputs.float(), "values": values.reshape(-1, 1).float()}
        return found | {"state": self._packing.pack(after[0]).float()} if after else found

    def _encoded(self, result: Any, count: int, lengths: Mapping[int, int]) -> dict[str, Tensor]:
        interface = self.architecture.interface
        if not (picked := list(dict.fromkeys(interface.actions.picks.values()))):
            return {"features": _features(result, count).float()}
        features, *items = result if isinstance(result, tuple | list) and result else [result]
        if [x.shape[:-1] for x in items if isinstance(x, Tensor)] != [(count, lengths[n]) for n in picked]:
            names = " and then ".join(interface.observations.lists[number].name for number in picked)
            given = [
                tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in (features, *items)
            ]
            raise ConfigError(
                f"Beside a Pick, the encoder must return a tuple: [batch, features], and then [batch, size, features] "
                f"for the items of {names}. For a batch of {count}, padded to {lengths[picked[0]]}, it gave {given}."
            )
        of_items = {f"{ITEMS}{number}": x.flatten(1).float() for number, x in zip(picked, items, strict=True)}
        return {"features": _features(features, count).float()} | of_items

    @functools.cached_property
    def _action_widths(self) -> list[int]:
        """The widths that a network's action parameters may have: without log deviations, and with them."""
        actions, atoms = self.architecture.interface.actions, self.architecture.heads.atoms
        options = sum(actions.sizes_given(size_of))
        return [options * atoms] if atoms > 1 else [options + k * actions.continuous for k in (1, 2)]

    def _widths_at(self, rows: Sequence[Tensor]) -> dict[str, int]:
        """Return the widths of its results for all lengths of the lists, from what it gives for some rows."""
        found, lengths = self._unchecked(rows), lengths_in(self.architecture, rows)
        widths = {name: x.shape[1] for name, x in found.items()}
        for number, length in lengths.items():
            if (name := f"{ITEMS}{number}") in widths:
                widths[name] = widths[name] // length * size_of(number)
        if self._whole:
            fitting = [each for each in self._action_widths if evaluated(each, lengths) == widths["outputs"]]
            if not fitting:
                raise self._wrong_actions(widths["outputs"], lengths)
            widths["outputs"] = fitting[0]
        return widths

    def _require_widths(self, found: Mapping[str, Tensor], lengths: Mapping[int, int]) -> None:
        for name, x in found.items():
            if x.shape[1] != evaluated(self.widths[name], lengths):
                if name == "outputs":
                    raise self._wrong_actions(x.shape[1], lengths)
                raise ConfigError(
                    f"The number of your {self.role}'s features changes with the padding of its lists. Pool over the "
                    "items, with a sum, a mean or a maximum of those that are present."
                )

    def _wrong_actions(self, given: int, lengths: Mapping[int, int]) -> ConfigError:
        actions, atoms = self.architecture.interface.actions, self.architecture.heads.atoms
        options = sum(actions.sizes_given(lengths.__getitem__))
        if atoms > 1:
            need = f"this algorithm needs {atoms} for each of the {options} options in turn"
        else:
            need = (
                f"{actions.space} needs {options} logits, then {actions.continuous} means, then optionally as many "
                "log deviations"
            )
        picks = "".join(
            f" A Pick has an option for each place of its padded list, which had {lengths[number]}."
            for number in dict.fromkeys(actions.picks.values())
        )
        return ConfigError(f"The network gives {given} action parameters, but {need}.{picks}")

    def of_items(
        self, results: Mapping[str, Tensor], counts: Mapping[int, int], lengths: Mapping[int, int]
    ) -> dict[str, Tensor]:
        """Return the results without the places of absent items, if every row has so many present ones."""
        found, actions = dict(results), self.architecture.interface.actions
        for number, length in lengths.items():
            if (name := f"{ITEMS}{number}") in found:
                found[name] = found[name][:, : found[name].shape[1] // length * counts[number]]
        if self._whole:
            atoms, sizes = self.architecture.heads.atoms, actions.sizes_given(lengths.__getitem__)
            widths = [atoms * size for size in sizes]
            *parts, rest = found["outputs"].split([*widths, found["outputs"].shape[1] - sum(widths)], 1)
            kept = (
                x[:, : atoms * n] for x, n in zip(parts, actions.sizes_given(counts.__getitem__), strict=True)
            )
            found["outputs"] = torch.cat([*kept, rest], 1)
        return found

    def gather(self, batches: Iterable[Sequence[Tensor]]) -> dict[str, np.ndarray]:
        """Call the module in training mode on each batch of rows, and return its statistics."""
        modes.set_to_gather(self.module, self._gathering)
        with modes.default_modes(), modes.one_thread(), torch.no_grad():
            for rows in batches:
                self.call(self.module, rows)
        return self.statistics.read()

    def gathered(self, rows: Sequence[Tensor]) -> dict[str, np.ndarray]:
        """Return the statistics that a copy of the module would have after one such call."""
        if not self.statistics.slots:
            return {}
        modes.set_to_gather(twin := copies.private_copy(self.module), self._gathering)
        with torch.no_grad():
            self.call(twin, rows)
        return {name: x for name, x in numbers_in(twin, self.role).items() if name in self.statistics.slots}

    def call(self, module: Any, rows: Sequence[Tensor]) -> Any:
        observation = users_observation(self.architecture, rows)
        state = None
        if self.state_size:
            initial = self._packing.pack(self._initial_state(module, rows[0].shape[0])).to(rows[-2])
            state = self._packing.unpack(torch.where(rows[-1].bool(), initial, rows[-2]))
        return module(observation, state) if self._takes_state else module(observation)

    def _feed(self, module: nn.Module, count: int, scale: float, shift: float) -> None:
        rows = example_rows(self.architecture, count, change=lambda x: x * scale + shift)
        self.call(module, rows + self._first_memory(count))

    def examples(
        self, count: int, counts: Mapping[int, int] | None = None, lengths: Mapping[int, int] | None = None
    ) -> list[Tensor]:
        """Rows to call it with, at the start of episodes. Lists may be given `counts` of items, and `lengths`."""
        return example_rows(self.architecture, count, counts, lengths) + self._first_memory(count)

    def _first_memory(self, count: int) -> list[Tensor]:
        return [torch.zeros(count, self.state_size), torch.ones(count, 1)] if self.state_size else []

    def add_to(self, inputs: Inputs, layout: Layout) -> dict[str, Value]:
        """Return its results in a graph. The state is remembered."""
        for name, parameter in self.parameters.items():
            layout.add(name, tuple(parameter.shape))
        memory = [inputs.recall(self.state_size), inputs.starts] if self.state_size else []
        ends = [0, *itertools.accumulate(self.widths.values())]
        result = call_module(*observed_values(self.architecture, inputs), *memory, ends[-1])
        found = {
            name: columns(result, at, width)
            for at, (name, width) in zip(ends, self.widths.items(), strict=False)
        }
        if memory:
            inputs.remember(memory[0], found["state"])
        return found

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
                observation = users_observation(self.architecture, rows)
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
        is_critic = architecture.heads.critic == StateCritic() and not architecture.hides_some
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
