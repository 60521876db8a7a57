"""The layers of a model's policy, by what they are for, and the algorithm that goes on training them."""

import copy
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    BernoulliDistribution,
    SquashedDiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import MlpExtractor
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor, nn

from sounder._algorithms.dqn import DQN
from sounder._algorithms.ppo import PPO
from sounder._algorithms.sac import SAC
from sounder._algorithms.td3 import TD3
from sounder._learning.base import Algorithm
from sounder._specs import structure
from sounder.errors import ConfigError


class Branch(NamedTuple):
    """The way from an observation to an output: an `extractor`, any `memory`, the `hidden` layers, and a `head`."""

    extractor: nn.Module
    hidden: nn.Module
    head: nn.Module
    memory: nn.LSTM | None = None


@dataclass(frozen=True)
class Parts:
    """The `actor` gives logits, means or action values. The `critics` are one of states, or several of actions.

    `log_std` is a vector, a layer on the actor's last features or, under gSDE, a matrix with a row for each of those.
    """

    algorithm: type[Algorithm]
    actor: Branch
    critics: tuple[Branch, ...] = ()
    log_std: Tensor | nn.Module | None = None
    squashes: bool = False
    """Whether the tanh of a mean spans the bounds. Otherwise a mean is in the environment's units."""
    bernoulli: bool = False
    """Whether a bit of the action has one logit, where Sounder has two."""
    masked: bool = False


class _Method(nn.Module):
    """One method of a module, as a module."""

    def __init__(self, owner: nn.Module, name: str) -> None:
        super().__init__()
        self.owner, self._name = owner, name

    def forward(self, x: Tensor) -> Tensor:
        return getattr(self.owner, self._name)(x)


def parts_of(model: Any) -> Parts:
    """Return the parts of the model's policy, or refuse what has no counterpart."""
    policy = model.policy
    _require_actions(policy.action_space)
    kinds = {kind.__name__ for kind in type(policy).__mro__}  # By name, since sb3-contrib may be missing.
    masked = "MaskableActorCriticPolicy" in kinds
    if masked or isinstance(policy, ActorCriticPolicy):
        return _of_actor_critic(policy, masked)
    if isinstance(policy, DQNPolicy):
        return Parts(DQN, _branch(policy.q_net.features_extractor, policy.q_net.q_net))
    if "QRDQNPolicy" in kinds:
        net = policy.quantile_net
        return Parts(DQN, _averaged(_branch(net.features_extractor, net.quantile_net), net.n_quantiles))
    if isinstance(policy, SACPolicy | TD3Policy) or "TQCPolicy" in kinds:
        actor: Any = policy.actor
        critic = policy.critic
        critics = tuple(_branch(critic.features_extractor, layers) for layers in critic.q_networks)
        if isinstance(policy, TD3Policy):  # Its last layer is the tanh.
            return Parts(TD3, _branch(actor.features_extractor, actor.mu[:-1]), critics, squashes=True)
        if "TQCPolicy" in kinds:
            critics = tuple(_averaged(each, critic.n_quantiles) for each in critics)
        branch = Branch(actor.features_extractor, actor.latent_pi, actor.mu)
        return Parts(SAC, branch, critics, _log_std(actor), squashes=True)
    raise ConfigError(
        f"{type(model).__name__}, whose policy is a {type(policy).__name__}, has no counterpart in Sounder. from_sb3 "
        "takes PPO, A2C, SAC, TD3, DDPG, DQN, MaskablePPO, RecurrentPPO, TRPO, TQC and QRDQN. Any model can teach a "
        "new agent, as in sounder.imitate(env, lambda observation: model.predict(observation, deterministic=True)[0])."
    )


def _require_actions(space: spaces.Space) -> None:
    if isinstance(space, spaces.Box):
        if space.low.dtype.kind != "f":
            raise ConfigError(
                f"The action space {space} has no counterpart: Sounder rounds its actions, and the model does not."
            )
    elif structure.options(space)[1].any():
        raise ConfigError(
            f"The action space {space} has no counterpart: the model ignores its start, and counts actions from 0."
        )


def _branch(extractor: nn.Module, layers: Any) -> Branch:
    return Branch(extractor, layers[:-1], layers[-1])


def _averaged(branch: Branch, quantiles: int) -> Branch:
    """Return a branch that gives the mean of this one's quantiles. That is a linear layer too."""
    head: Any = copy.deepcopy(branch.head)
    head.weight, head.bias = (
        nn.Parameter(x.detach().unflatten(0, (quantiles, -1)).mean(0)) for x in (head.weight, head.bias)
    )
    head.out_features //= quantiles
    return branch._replace(head=head)


def _of_actor_critic(policy: Any, masked: bool) -> Parts:
    layers = policy.mlp_extractor
    acting: nn.Module
    valuing: nn.Module
    if type(layers) is MlpExtractor:
        acting, valuing = layers.policy_net, layers.value_net
    else:
        acting, valuing = map(functools.partial(_Method, layers), ("forward_actor", "forward_critic"))
    memory = critics_memory = getattr(policy, "lstm_actor", None)
    if memory and not policy.shared_lstm:
        critics_memory = policy.lstm_critic
        if critics_memory is None:  # A linear layer stands in its place.
            valuing = nn.Sequential(policy.critic, valuing)
    return Parts(
        PPO,
        Branch(policy.pi_features_extractor, acting, policy.action_net, memory),
        (Branch(policy.vf_features_extractor, valuing, policy.value_net, critics_memory),),
        _log_std(policy) if isinstance(policy.action_space, spaces.Box) else None,
        squashes=policy.squash_output or isinstance(policy.action_dist, SquashedDiagGaussianDistribution),
        bernoulli=isinstance(policy.action_dist, BernoulliDistribution),
        masked=masked,
    )


def _log_std(actor: Any) -> Tensor | nn.Module:
    if not isinstance(actor.action_dist, StateDependentNoiseDistribution):
        return actor.log_std
    with torch.no_grad():
        return actor.action_dist.get_std(actor.log_std).log()
