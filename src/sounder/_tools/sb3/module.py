"""Any other policy as a whole network around the model's own layers, to be lowered as a user's network is."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sounder._algorithms.ppo import PPO
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import Interface
from sounder._tools.sb3.inputs import Inputs
from sounder._tools.sb3.parts import Branch, Parts

_LEAST_SDE_VARIANCE = 1e-6


def units_of_means(parts: Parts, actions: ActionLayout) -> tuple[np.ndarray, np.ndarray]:
    """Return what to subtract from the model's means and to divide them by, so that -1 to 1 spans the bounds."""
    centre, half_range = actions.bounds[:2].astype(float)
    if parts.squashes:
        return np.zeros_like(centre), np.ones_like(centre)
    return centre, np.where(half_range > 0, half_range, 1)


class Imported(nn.Module):
    """It takes observations that have been shifted and scaled, but not clipped. It shares the model's layers."""

    def __init__(self, parts: Parts, inputs: Inputs, interface: Interface) -> None:
        super().__init__()
        self._arrays = [
            (each.key, leaf.channels_last, each.turned, each.limit)
            for each, leaf in zip(inputs.arrays, interface.observations.own, strict=True)
        ]
        self.actor = _held(parts.actor)
        self.critic = _held(parts.critics[0]) if parts.algorithm is PPO else None
        self._bernoulli, self._squashes = parts.bernoulli, parts.squashes and parts.algorithm is PPO
        self.log_std = (
            nn.Parameter(parts.log_std.detach()) if isinstance(parts.log_std, Tensor) else parts.log_std
        )
        centre, half_range = units_of_means(parts, interface.actions)
        self.centre, self.half_range = (nn.Buffer(torch.tensor(x).float()) for x in (centre, half_range))

    def initial_state(self, count: int) -> dict[str, tuple[Tensor, Tensor]]:
        memories = {"actor": self.actor.memory}
        if self.critic and self.critic.memory is not self.actor.memory:
            memories["critic"] = self.critic.memory
        shapes = {name: (x.num_layers, count, x.hidden_size) for name, x in memories.items() if x}
        return {name: (torch.zeros(shape), torch.zeros(shape)) for name, shape in shapes.items()}

    def forward(self, observation: Any, state: Any = None) -> tuple[Tensor, Tensor | None, Any]:
        actor, critic, values, after = self.actor, self.critic, None, {}
        features = x = actor.extractor(self._as_the_model_sees(observation))
        if actor.memory:
            x, after["actor"] = _step(actor.memory, x, state["actor"])
        if critic:
            if critic.extractor is not actor.extractor:
                features = critic.extractor(self._as_the_model_sees(observation))
            if critic.memory and critic.memory is actor.memory:
                features = x.detach()
            elif critic.memory:
                features, after["critic"] = _step(critic.memory, features, state["critic"])
            values = critic.head(critic.hidden(features))
        return self._action_parameters(actor.hidden(x)), values, after

    def _as_the_model_sees(self, observation: Any) -> Any:
        seen = {}
        for key, channels_last, turned, limit in self._arrays:
            x = observation if key is None else observation[key]
            if (
                channels_last != turned
            ):  # Sounder and the model each tell by their own rule where channels are.
                x = x.movedim(1, -1) if channels_last else x.movedim(-1, 1)
            seen[key] = (x.clamp(-limit, limit) if limit < math.inf else x).contiguous()
        return seen.get(None, seen)

    def _action_parameters(self, features: Tensor) -> Tensor:
        outputs = self.actor.head(features)
        if self._bernoulli:
            return torch.stack([torch.zeros_like(outputs), outputs], 2).flatten(1)
        if self.log_std is None:
            return outputs
        if isinstance(self.log_std, nn.Module):
            log_std = self.log_std(features)
        elif self.log_std.ndim == 1:
            log_std = self.log_std.expand_as(outputs)
        else:  # The deviation that gSDE has at one step.
            log_std = (
                0.5 * (features.detach().square() @ (2 * self.log_std).exp() + _LEAST_SDE_VARIANCE).log()
            )
        means = outputs.tanh() if self._squashes else (outputs - self.centre) / self.half_range
        return torch.cat([means, log_std - self.half_range.log()], 1)


def _held(branch: Branch) -> Any:
    return nn.ModuleDict(branch._asdict())


def _step(lstm: nn.LSTM, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    outputs, state = lstm(x[None], state)
    return outputs[0], state
