"""From the parts of a model to a policy: its interface, its network, its normalisers, and how it goes on training."""

import dataclasses
import math
from typing import Any

import numpy as np

from sounder._agent.lowering import lowered_network
from sounder._agent.policy import Policy
from sounder._algorithms.dqn import DQN
from sounder._algorithms.ppo import PPO
from sounder._algorithms.sac import SAC
from sounder._models.architecture import IMPORTED, architecture_for
from sounder._models.heads import Deterministic
from sounder._models.modules.copies import private_copy
from sounder._specs import structure
from sounder._specs.interface import Interface
from sounder._tools.sb3 import dense
from sounder._tools.sb3.inputs import Inputs
from sounder._tools.sb3.module import Imported
from sounder._tools.sb3.parts import Parts
from sounder.errors import ConfigError

_LEAST_TEMPERATURE = 1e-8


def converted(model: Any, parts: Parts, inputs: Inputs) -> Policy:
    """Return the policy as it would be loaded from a file, with none of the model's code or arrays in it."""
    interface = _interface(model, parts, inputs)
    built_in = dense.model_for(parts, inputs, interface)
    # Critics of actions are always built in, so they have a counterpart only where all of the network has.
    keeps_critic = bool(built_in) or parts.algorithm in (PPO, DQN)
    settings = _settings(model, parts, inputs.normalizer) if keeps_critic else {}
    heads = parts.algorithm(**settings)._heads(interface)

    def make(*_: Any) -> Any:
        return private_copy(Imported(parts, inputs, interface)).cpu().eval()

    network = lowered_network(architecture_for(interface, built_in or make, heads=heads))
    if network.refusal:
        raise ConfigError(f"This {type(model).__name__} cannot be imported, because {network.refusal}.")
    # Under a module's own clipping the statistics stay as they are.
    keeps_normalising = bool(built_in) and any(each.normalised for each in inputs.arrays)
    policy = Policy.fresh(network, network.initial_weights(0), keeps_normalising)
    policy.settings, policy.gamma, policy.imported = settings, settings.get("gamma"), True
    weights = network.graph.layout.views(policy.weights)
    for name, array in (dense.weights_for(parts, interface, heads.critics) if built_in else {}).items():
        weights[name][...] = array
    if isinstance(heads.policy, Deterministic):
        weights["log_std"][:] = math.log(heads.policy.noise)
    _carry_statistics(inputs, policy)
    saved = policy.to_saved()
    if not built_in:
        saved.state["agent"]["code"] = {"model": IMPORTED}
    return Policy.from_saved(saved, None)


def _interface(model: Any, parts: Parts, inputs: Inputs) -> Interface:
    """A model without masks ignores those that its environment has, and so does the agent."""
    interface = Interface(
        structure.describe(inputs.space),
        structure.describe(model.policy.action_space, "action"),
        masks="method" if parts.masked else None,
        ignores_masks=not parts.masked,
        either_layout=True,
        prenormalised=False if any(each.normalised for each in inputs.arrays) else None,
    )
    offsets = {
        str(place): each.offset.tolist()
        for place, (each, leaf) in enumerate(zip(inputs.arrays, interface.observations.own, strict=True))
        if each.offset.any() and not leaf.image
    }
    return dataclasses.replace(interface, offsets=offsets)


def _settings(model: Any, parts: Parts, normalizer: Any) -> dict[str, Any]:
    """Return the settings under which the model's critic means what it did."""
    settings = {"gamma": float(model.gamma), "normalize_rewards": bool(normalizer and normalizer.norm_reward)}
    if parts.algorithm is DQN:
        settings["dueling"] = False
    elif parts.algorithm is not PPO:
        settings |= {"normalize_critics": False, "pessimism": 1.0}
    if parts.algorithm is SAC:
        temperature = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
        settings["temperature"] = max(temperature.item(), _LEAST_TEMPERATURE)
        settings["target_entropy"] = float(model.target_entropy)
    return settings


def _carry_statistics(inputs: Inputs, policy: Policy) -> None:
    """Fill the scaling, and the moments from which training would fit the same scaling again."""
    layout, scaling, moments = policy.architecture.interface.observations, policy.scaling, policy.moments
    normalizer, scales_rewards = inputs.normalizer, policy.settings.get("normalize_rewards")
    # A run takes an agent that has observed nothing for an untrained one.
    moments.count = max(1, inputs.count) if scaling.normalise or scales_rewards else 1
    for each, leaf in zip(inputs.arrays, layout.own, strict=True):
        if not leaf.one_hot:
            columns = np.arange(leaf.columns.start, leaf.columns.stop) + layout.features * leaf.in_pixels
            mean = each.mean if leaf.offset is None else each.mean - leaf.offset
            scaling.mean[columns], scaling.scale[columns] = mean, each.scale
            moments.mean[columns], moments.squares[columns] = mean, moments.count / each.scale**2
    if normalizer:
        spread = math.sqrt(normalizer.ret_rms.var + normalizer.epsilon)
        moments.set_reward_spread(spread, float(normalizer.ret_rms.mean))
        scaling.reward[:] = 1 / spread if scales_rewards else 1
