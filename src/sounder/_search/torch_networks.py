"""The networks that need PyTorch: the autoregressive LSTM, and the user's own module."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from sounder._search.reinforce import (
    log_softmax,
    logit_gradient,
    pick_from_table,
    pick_in_turn,
    previous_options,
)
from sounder._search.spaces import Space
from sounder.errors import ConfigError, SounderError

_HIDDEN = 32
_TABLE_GAIN = 5.0
"""How much faster the table learns than the LSTM beside it, which a table's learning rate would upset."""
_PROBE_STEP = 1e-3


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


class _Autograd:
    """Lets a module stand behind the NumPy interface of `ControllerNetwork`."""

    _output: torch.Tensor
    """The logits of the last `forward`, with their graph."""

    def __init__(self, space: Space, module: nn.Module) -> None:
        self._space, self._module = space, module
        self._weights = [weight for weight in module.parameters() if weight.requires_grad]
        self.size = sum(weight.numel() for weight in self._weights)

    def backward(self, gradient: np.ndarray) -> np.ndarray:
        outer = torch.from_numpy(gradient).to(self._output)
        parts = torch.autograd.grad(self._output, self._weights, outer, materialize_grads=True)
        return np.concatenate([_to_numpy(part).ravel() for part in parts])

    def move(self, change: np.ndarray) -> None:
        parts = torch.from_numpy(change).split([weight.numel() for weight in self._weights])
        with torch.no_grad():
            for weight, part in zip(self._weights, parts, strict=True):
                weight.add_(part.view(weight.shape).to(weight))

    def state(self) -> dict[str, np.ndarray]:
        return {name: _to_numpy(tensor) for name, tensor in self._module.state_dict().items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self._module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})


class _Sequencer(nn.Module):
    """An LSTM that reads the position and the option before it, beside a table of logits by position.

    The LSTM's weights serve every position, so a rule learnt at one holds at all. The table learns what each
    position prefers whatever came before, which the LSTM alone does slowly.
    """

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.option = nn.Embedding(space.width + 1, _HIDDEN)
        self.position = nn.Parameter(torch.zeros(space.length, _HIDDEN))
        self.lstm = nn.LSTM(_HIDDEN, _HIDDEN, batch_first=True)
        self.head = nn.Linear(_HIDDEN, space.width, bias=False)
        self.table = nn.Parameter(torch.zeros(space.length, space.width))
        nn.init.zeros_(self.head.weight)  # Every choice starts equally likely.

    def forward(
        self, previous: torch.Tensor, positions: slice, memory: Any = None
    ) -> tuple[torch.Tensor, Any]:
        hidden, memory = self.lstm(self.option(previous) + self.position[positions], memory)
        return self.head(hidden) + _TABLE_GAIN * self.table[positions], memory


class Recurrent(_Autograd):
    """Each option is drawn knowing all those before it."""

    def __init__(self, space: Space, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            super().__init__(space, _Sequencer(space))

    def sample(self, uniforms: np.ndarray | None) -> np.ndarray:
        memory = None

        def logits_at(position: int, previous: np.ndarray) -> np.ndarray:
            nonlocal memory
            logits, memory = self._module(
                torch.from_numpy(previous)[:, None], slice(position, position + 1), memory
            )
            return _to_numpy(logits)[:, 0]

        with torch.no_grad():
            return pick_in_turn(self._space, logits_at, uniforms)

    def forward(self, rows: np.ndarray) -> np.ndarray:
        with torch.enable_grad():
            self._output, _ = self._module(torch.from_numpy(previous_options(self._space, rows)), slice(None))
        return _to_numpy(self._output)


class UserModule(_Autograd):
    """`module(inputs)` gives the logits or probabilities of every position at once."""

    def __init__(self, space: Space, module: Any, inputs: Any, outputs: str | None) -> None:
        if not isinstance(module, nn.Module):
            raise ConfigError(
                f"network must be 'independent', 'lstm' or an nn.Module instance, not {module!r}."
            )
        # Dropout or batch statistics would make it learn from another distribution than it sampled.
        module.eval()
        given = () if inputs is None else inputs if isinstance(inputs, tuple) else (inputs,)
        self._inputs = [_as_input(value) for value in given]
        self._space, self._module, self._probabilities = space, module, outputs == "probs"
        try:
            with torch.enable_grad():
                first = self._call()
        except (TypeError, RuntimeError) as error:
            raise ConfigError(f"The network could not be called with these inputs=: {error}") from error
        super().__init__(space, module)  # After the call, at which lazy layers make their weights.
        if not first.requires_grad or not self.size:
            raise ConfigError("The network's output does not depend on any weight that requires a gradient.")
        normalised = bool((first >= 0).all() and ((first.sum(dim=-1) - 1).abs() < 1e-2).all())
        if self._probabilities and not normalised:
            raise ConfigError(
                "The network's outputs are not probabilities that sum to 1. Use outputs='logits'."
            )
        if normalised and outputs is None:
            raise ConfigError(
                "The network's outputs look like probabilities. Say outputs='probs' or 'logits'."
            )

    def sample(self, uniforms: np.ndarray | None) -> np.ndarray:
        with torch.no_grad():
            return pick_from_table(self._space, _to_numpy(self._logits()), uniforms)

    def forward(self, rows: np.ndarray) -> np.ndarray:
        with torch.enable_grad():
            self._output = self._logits()
        return _to_numpy(self._output)

    def sensitivity(self, generator: np.random.Generator) -> float:
        """How far a step of Adam moves the logits, for each unit of learning rate. For a table it is 1.

        It differs a hundredfold between common modules, so no one learning rate suits them all. Measured
        by a small step on made-up advantages, which is then taken back.
        """
        space, state = self._space, {name: array.copy() for name, array in self.state().items()}
        rows = self.sample(generator.random((32, space.length)))
        before = self.forward(rows)
        gradient, _ = logit_gradient(before, space.allowed(rows), rows, generator.normal(size=len(rows)), 0.0)
        self.move(_PROBE_STEP * np.sign(self.backward(gradient)))
        change = log_softmax(self.forward(rows), space.exists) - log_softmax(before, space.exists)
        self.restore(state)
        return max(float(np.sqrt(np.mean(change[0, space.exists] ** 2))) / _PROBE_STEP, 1.0)

    def _logits(self) -> torch.Tensor:
        table = self._call()
        if not (table < torch.inf).all():
            raise SounderError("The network returned NaN or infinity. Check its inputs, or lower lr.")
        return (table.clamp_min(torch.finfo(table.dtype).tiny).log() if self._probabilities else table)[None]

    def _call(self) -> torch.Tensor:
        """The module's output as `[position, option]`, padded with zeros."""
        output, space = self._module(*self._inputs), self._space
        sizes = space.sizes.tolist()
        if isinstance(output, torch.Tensor):
            shape = [size for size in output.shape if size != 1]
            if shape == [size for size in space.exists.shape if size != 1]:
                return output.reshape(space.exists.shape)
            if shape == [sum(sizes)]:
                output = output.flatten().split(sizes)
        if isinstance(output, list | tuple) and [_count(part) for part in output] == sizes:
            return nn.utils.rnn.pad_sequence([part.flatten() for part in output], batch_first=True)
        got = f"shape {list(output.shape)}" if isinstance(output, torch.Tensor) else f"{output!r:.200}"
        raise ConfigError(
            f"The network must return a tensor of shape [{space.length}, {space.width}] or [{sum(sizes)}], "
            f"or a list with a tensor for each of the {space.length} positions, not {got}."
        )


def _count(part: Any) -> int | None:
    return part.numel() if isinstance(part, torch.Tensor) else None


def _as_input(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return torch.tensor(value, dtype=torch.get_default_dtype() if value.dtype.kind == "f" else None)
