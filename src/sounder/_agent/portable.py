"""Deterministic `Agent.act_batch` as one PyTorch module of plain tensors, which ONNX can hold."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sounder._agent.policy import Policy
from sounder._data import feedback
from sounder._data.normaliser import LIMIT
from sounder._engines.pytorch.module import module_on
from sounder._envs import structure
from sounder._envs.interface import MASK_KEY
from sounder._envs.observations import Leaf
from sounder._kernels.sampling import INSIDE


def _name(root: str, path: structure.Path) -> str:
    return ".".join([root, *map(str, path)])


def _constant(array: Any) -> Tensor:
    return torch.tensor(np.array(array, order="C"))


def _one_hot(values: Tensor, sizes: np.ndarray, first: np.ndarray) -> Tensor:
    """From `[batch, choice]` to `[batch, option]`."""
    options = np.concatenate([start + np.arange(size) for size, start in zip(sizes, first, strict=True)])
    owners = _constant(np.repeat(np.arange(len(sizes)), sizes))
    return (values.long().index_select(1, owners) == _constant(options)).float()


def _columns(leaf: Leaf, value: Tensor) -> Tensor:
    """As `Leaf.write` stores it."""
    if leaf.order:
        value = value.permute(0, *(1 + axis for axis in leaf.order))
    rows = value.reshape(-1, math.prod(leaf.space.shape))
    if leaf.offset is not None:
        rows = rows.double() - _constant(leaf.offset)
    return _one_hot(rows, *leaf.options) if leaf.one_hot else rows.float()


class Portable(nn.Module):
    """`forward` takes a tensor for each of `input_names`, and returns one for each of `output_names`."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self._policy, self._architecture = policy, policy.architecture
        interface = self._architecture.interface
        self._observations, self._actions = interface.observations, interface.actions
        self.network = module_on(policy.network, policy.weights)
        for parameter in self.network.parameters():  # The exporter wants each to own its memory.
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

        leaves = self._architecture.visible
        self.observation_names = [_name("observation", leaf.path) for leaf in leaves]
        holders = [n for n, leaf in enumerate(leaves) if leaf.path[:1] == (MASK_KEY,)]
        flat = sum(math.prod(leaves[n].space.shape) for n in holders) == self._actions.logits
        self.mask_names = [
            self.observation_names[n] for n in holders if interface.masks == "observation" and flat
        ]
        """The parts of the observation that are the mask, if they can serve as they are."""
        self._stateful = bool(self._policy.network.state or self._architecture.feedback)
        self.input_names = [
            *self.observation_names,
            *["mask"] * bool(interface.masks and not self.mask_names),
            *["state"] * self._stateful,
            *["reward"] * bool(self._architecture.feedback),
        ]
        self.output_names = [_name("action", path) for path, _ in structure.leaves(self._actions.space)]
        self.output_names += ["next_state"] * self._stateful

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.input_names, tensors, strict=True))
        count, memory = tensors[0].shape[0], self._policy.network.state
        state = inputs["state"] if self._stateful else torch.zeros(count, 1)
        starts = state[:, 0] == 0
        earlier = state[:, 1 + memory :]
        if self._architecture.feedback:
            reward = (
                inputs["reward"].clamp(-1, 1) if self._policy.atari.get("clip_rewards") else inputs["reward"]
            )
            reward = torch.where(starts, 0.0, reward).unsqueeze(1)
            earlier = torch.cat([earlier[:, : feedback.REWARD], reward, earlier[:, feedback.STEP_COUNT :]], 1)
        outputs, _, after = self.network(
            *self._normalised(inputs, earlier), state[:, 1 : 1 + memory], starts.unsqueeze(0)
        )
        choices, commands = self._choices(outputs, inputs), self._commands(outputs, self._actions.bounds)
        exact_bounds = self._actions.exact_bounds
        exact = commands if exact_bounds is None else self._commands(outputs, exact_bounds)
        actions = [
            self._decode(leaf, columns, choices, commands if leaf.dtype == np.float32 else exact)
            for leaf, columns in self._actions.leaves
        ]
        if not self._stateful:
            return tuple(actions)
        parts = [torch.ones(count, 1), *[after] * bool(memory)]
        if self._architecture.feedback:
            parts += self._feedback(choices, commands, earlier)
        return *actions, torch.cat(parts, 1)

    def _normalised(self, inputs: dict[str, Tensor], earlier: Tensor) -> list[Tensor]:
        """Features and pixels."""
        scaling, split, results = self._policy.scaling, self._architecture.features, []
        for in_pixels, columns in ((False, slice(split)), (True, slice(split, None))):
            parts = [
                _columns(leaf, inputs[_name("observation", leaf.path)])
                if leaf in self._architecture.visible
                else torch.zeros(earlier.shape[0], leaf.columns.stop - leaf.columns.start)
                for leaf in self._observations.leaves
                if leaf.in_pixels == in_pixels
            ]
            parts += [earlier] * bool(self._architecture.feedback and not in_pixels)
            if not parts:
                results.append(torch.zeros(earlier.shape[0], 0))
                continue
            rows = (torch.cat(parts, 1) - _constant(scaling.mean[columns])) * _constant(
                scaling.scale[columns]
            )
            results.append(rows.clamp(-LIMIT, LIMIT) if scaling.normalise else rows)
        return results

    def _choices(self, outputs: Tensor, inputs: dict[str, Tensor]) -> Any:
        """`[batch, choice]`, each counted from 0; None without discrete actions."""
        if not self._actions.logits:
            return None
        logits = outputs[:, : self._actions.logits]
        if self.mask_names:
            inputs["mask"] = torch.cat([inputs[name].flatten(1).float() for name in self.mask_names], 1) != 0
        if "mask" in inputs:
            logits = logits.masked_fill(~inputs["mask"], -math.inf)
        sizes = self._actions.sizes.tolist()
        if len(set(sizes)) == 1:
            return logits.reshape(-1, len(sizes), sizes[0]).argmax(2)
        return torch.stack([part.argmax(1) for part in logits.split(sizes, 1)], 1)

    def _commands(self, outputs: Tensor, bounds: np.ndarray) -> Any:
        """`[batch, continuous]` in the environment's units, typed as `bounds`; None if there are none."""
        if not self._actions.continuous:
            return None
        centre, half_range, low, high = map(_constant, bounds)
        means = outputs[:, self._actions.logits : self._architecture.head]
        if self._architecture.distribution != "gaussian":
            means = means.tanh().clamp(-INSIDE, INSIDE)
        return torch.minimum(torch.maximum(centre + half_range * means.to(centre.dtype), low), high)

    def _decode(self, leaf: Any, columns: slice, choices: Tensor, commands: Tensor) -> Tensor:
        if not isinstance(leaf, spaces.Box):
            value = choices[:, columns] + _constant(self._actions.starts[columns])
        elif leaf.dtype == np.float32:
            value = commands[:, columns]
        else:
            value = commands[:, columns] if leaf.low.dtype.kind == "f" else commands[:, columns].round()
            low, high = (_constant(bound.ravel().astype(np.float64)) for bound in (leaf.low, leaf.high))
            value = torch.minimum(torch.maximum(value.double(), low), high)
        return value.to(getattr(torch, str(leaf.dtype))).reshape(-1, *leaf.shape)

    def _feedback(self, choices: Tensor, commands: Tensor, earlier: Tensor) -> list[Tensor]:
        layout, parts = self._actions, []
        if layout.logits:
            parts.append(_one_hot(choices, layout.sizes, np.zeros_like(layout.sizes)))
        if layout.continuous:
            parts.append((commands - _constant(layout.bounds[0])) / _constant(layout.bounds[1].clip(1e-30)))
        step_count = earlier[:, feedback.STEP_COUNT :] + 1
        return [*parts, torch.zeros_like(step_count), step_count]
