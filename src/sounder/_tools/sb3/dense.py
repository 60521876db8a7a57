"""A policy of plain dense layers as the built-in network, which can do all that a trained agent can."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from torch import Tensor, nn

from sounder._algorithms.ppo import PPO
from sounder._data.normaliser import LIMIT
from sounder._models.model import Model
from sounder._specs.interface import Interface
from sounder._tools.sb3.inputs import Inputs
from sounder._tools.sb3.module import units_of_means
from sounder._tools.sb3.parts import Branch, Parts

_ACTIVATIONS = {"tanh": nn.Tanh(), "relu": nn.ReLU(), "elu": nn.ELU(), "gelu": nn.GELU(), "silu": nn.SiLU()}


def model_for(parts: Parts, inputs: Inputs, interface: Interface) -> Model | None:
    """Return the built-in model that computes the same, if there is one."""
    branches, boxes = (
        (parts.actor, *parts.critics),
        [x for x in inputs.arrays if isinstance(x.space, spaces.Box)],
    )
    # The built-in normaliser takes every Box or none.
    if any(x.normalised for x in boxes) and any(x.limit != LIMIT for x in boxes):
        return None
    if interface.observations.images or not all(map(_is_dense, branches)):
        return None
    has_sde = isinstance(parts.log_std, Tensor) and parts.log_std.ndim == 2
    if has_sde or (parts.squashes and parts.algorithm is PPO):
        return None
    activations = {_activation(layer) for branch in branches for layer in _hidden(branch)[1::2]}
    hidden, *others = (tuple(layer.out_features for layer in _hidden(branch)[::2]) for branch in branches)
    if None in activations or len(activations) > 1 or len(set(others)) > 1:
        return None
    critic_hidden = others[0] if others and others[0] != hidden else None
    return Model(hidden, next(iter(activations), None), layer_norm=False, critic_hidden=critic_hidden)


def _hidden(branch: Branch) -> list[Any]:
    return list(branch.hidden) if type(branch.hidden) is nn.Sequential else [branch.hidden]


def _is_dense(branch: Branch) -> bool:
    extractor, hidden = branch.extractor, _hidden(branch)
    flattens = type(extractor) is FlattenExtractor or (
        type(extractor) is CombinedExtractor
        and all(type(x) is nn.Flatten for x in extractor.extractors.values())
    )
    linear = all(type(layer) is nn.Linear and layer.bias is not None for layer in (*hidden[::2], branch.head))
    return flattens and linear and branch.memory is None and len(hidden) % 2 == 0


def _activation(layer: nn.Module) -> str | None:
    """A layer's `repr` has its settings, such as an ELU's alpha."""
    same = (name for name, x in _ACTIVATIONS.items() if type(x) is type(layer) and repr(x) == repr(layer))
    return next(same, None)


def weights_for(parts: Parts, interface: Interface, critics: int) -> dict[str, np.ndarray]:
    """Return the parameters by their names in the built-in network, which has so many `critics` of actions."""
    layers = _named("actor", "policy", parts.actor)
    if parts.algorithm is PPO:
        layers |= _named("critic", "value", parts.critics[0])
    for n in range(critics):  # DDPG's one critic serves as both.
        layers |= _named(f"critic.q.{n}", f"critic.q.{n}.value", parts.critics[n % len(parts.critics)])
    found = {
        f"{name}.{kind}": _numbers(getattr(layer, kind))
        for name, layer in layers.items()
        for kind in ("weight", "bias")
    }
    if isinstance(parts.log_std, nn.Linear):
        found |= {"deviation.weight": _numbers(parts.log_std.weight), "log_std": _numbers(parts.log_std.bias)}
    elif isinstance(parts.log_std, Tensor):
        centre, half_range = units_of_means(parts, interface.actions)
        found["policy.weight"] /= half_range[:, None]
        found["policy.bias"] = (found["policy.bias"] - centre) / half_range
        found["log_std"] = _numbers(parts.log_std) - np.log(half_range)
    if parts.bernoulli:
        for name in ("policy.weight", "policy.bias"):
            found[name] = np.insert(found[name], np.arange(len(found[name])), 0, axis=0)
    return found


def _named(trunk: str, head: str, branch: Branch) -> dict[str, nn.Module]:
    hidden: Sequence[nn.Module] = _hidden(branch)[::2]
    return {f"{trunk}.hidden.{n}": layer for n, layer in enumerate(hidden)} | {head: branch.head}


def _numbers(parameter: Tensor) -> np.ndarray:
    return parameter.numpy(force=True).astype(float)
