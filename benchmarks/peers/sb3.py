"""Stable-Baselines3, its RecurrentPPO, and SBX."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor, VecNormalize

from benchmarks.peers.meter import Meter
from benchmarks.speed import envs as speed_envs

FUSED = {"optimizer_kwargs": {"fused": True, "eps": 1e-5}}


class Timed(BaseCallback):
    def __init__(self, meter: Meter) -> None:
        super().__init__()
        self._meter = meter
        self._done = False

    def _on_rollout_start(self) -> None:
        # Everything collected so far has been trained on. The first update compiles, so it is not timed.
        if self.num_timesteps:
            returns = [episode["r"] for episode in self.model.ep_info_buffer]
            self._done = self._meter.tick(self.num_timesteps, returns)

    def _on_step(self) -> bool:
        return not self._done


class _TanhLayer(BaseFeaturesExtractor):
    """What stands before the LSTM in each of Sounder's towers."""

    def __init__(self, observation_space: gym.spaces.Box) -> None:
        super().__init__(observation_space, 64)
        self.linear = torch.nn.Linear(observation_space.shape[0], 64)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return torch.tanh(self.linear(observations))


class _OwnPolicy(ActorCriticPolicy):
    """A module that gives logits and values, with no extractor or distribution object around it.

    `torch.compile` covers acting and the gradient step, up to the log-probabilities. It does not cover
    `predict_values`, which first meets a batch of one at some time limit, and would compile while it is timed.
    """

    def __init__(self, *arguments: Any, network: str, torch_compile: bool, **options: Any) -> None:
        self._make = pkgutil.resolve_name(network)
        super().__init__(*arguments, **options)
        if torch_compile:
            self.forward = torch.compile(self.forward, dynamic=False)
            self.evaluate_actions = torch.compile(self.evaluate_actions, dynamic=False)

    def _build(self, lr_schedule: Callable[[float], float]) -> None:
        self.network = self._make(self.observation_space, self.action_space)
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits, values = self.network(observations)
        log_probs = logits.log_softmax(1)
        actions = torch.multinomial(log_probs.exp(), 1)
        return actions[:, 0], values, log_probs.gather(1, actions)[:, 0]

    def evaluate_actions(self, observations: torch.Tensor, actions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        logits, values = self.network(observations)
        log_probs = logits.log_softmax(1)
        return values, log_probs.gather(1, actions[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(1)

    def predict_values(self, observations: torch.Tensor) -> torch.Tensor:
        return self.network(observations)[1]


def _model(
    algorithm: str,
    vector: VecEnv,
    seed: int,
    settings: dict[str, Any],
    own: dict[str, Any] | None,
    hidden: list[int] | None,
) -> Any:
    """Separate 64×64 tanh actor and critic, or for RecurrentPPO two towers of 64 tanh and an LSTM of 64.

    PPO takes `own` in their place: the arguments of `_OwnPolicy`. SAC and DQN have `hidden` ReLU layers.
    """
    options: dict[str, Any]
    if algorithm == "SBX PPO":
        import flax.linen
        from sbx import PPO as kind

        policy, options = "MlpPolicy", {"net_arch": [64, 64], "activation_fn": flax.linen.tanh}
    elif algorithm == "SBX SAC":
        from sbx import SAC as kind

        policy, options = "MlpPolicy", {"net_arch": hidden}
    elif algorithm in ("SAC", "DQN"):
        kind = pkgutil.resolve_name(f"stable_baselines3:{algorithm}")
        policy, options = "MlpPolicy", {"net_arch": hidden, **FUSED}
    elif algorithm == "RecurrentPPO":
        from sb3_contrib import RecurrentPPO as kind

        policy = "MlpLstmPolicy"
        options = {"features_extractor_class": _TanhLayer, "share_features_extractor": False}
        options |= {"lstm_hidden_size": 64, "net_arch": [], **FUSED}
    elif algorithm == "PPO":
        from stable_baselines3 import PPO as kind

        policy, options = (_OwnPolicy, FUSED | own) if own else ("MlpPolicy", FUSED)
    else:
        from stable_baselines3 import A2C as kind

        policy, options = "MlpPolicy", {}
    return kind(policy, vector, policy_kwargs=options, seed=seed, device="cpu", **settings)


def train(
    algorithm: str,
    env: str,
    envs: int,
    settings: dict[str, Any],
    meter: dict[str, Any],
    own: dict[str, Any] | None = None,
    hidden: list[int] | None = None,
    normalize: bool = False,
    subprocesses: bool = False,
    threads: int = 1,
    seed: int = 0,
) -> dict[str, Any]:
    torch.set_num_threads(threads)
    torch.distributions.Distribution.set_default_validate_args(False)
    makers = [functools.partial(speed_envs.make, env)] * envs
    vector = VecMonitor(SubprocVecEnv(makers, "fork") if subprocesses else DummyVecEnv(makers))
    if normalize:
        vector = VecNormalize(vector)
    timer = Meter(**meter)
    _model(algorithm, vector, seed, settings, own, hidden).learn(
        10**9, callback=Timed(timer), log_interval=None
    )
    vector.close()
    return timer.result
