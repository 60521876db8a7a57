"""Stable-Baselines3, its RecurrentPPO, and SBX."""

import functools
from typing import Any

import gymnasium as gym
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecMonitor, VecNormalize

from benchmarks.peers.meter import Meter
from benchmarks.speed import envs as speed_envs


class _Timed(BaseCallback):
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


def _model(algorithm: str, vector: VecEnv, seed: int, settings: dict[str, Any]) -> Any:
    """Separate 64×64 tanh actor and critic, or for RecurrentPPO two towers of 64 tanh and an LSTM of 64."""
    fused = {"optimizer_kwargs": {"fused": True, "eps": 1e-5}}
    options: dict[str, Any]
    if algorithm == "SBX PPO":
        import flax.linen
        from sbx import PPO as kind

        policy, options = "MlpPolicy", {"net_arch": [64, 64], "activation_fn": flax.linen.tanh}
    elif algorithm == "RecurrentPPO":
        from sb3_contrib import RecurrentPPO as kind

        policy = "MlpLstmPolicy"
        options = {"features_extractor_class": _TanhLayer, "share_features_extractor": False}
        options |= {"lstm_hidden_size": 64, "net_arch": [], **fused}
    elif algorithm == "PPO":
        from stable_baselines3 import PPO as kind

        policy, options = "MlpPolicy", fused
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
    _model(algorithm, vector, seed, settings).learn(10**9, callback=_Timed(timer), log_interval=None)
    vector.close()
    return timer.result
