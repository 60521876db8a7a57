"""RLlib's IMPALA on CartPole. It starts Ray, so call it with `loopback=True`."""

import tempfile
from collections import deque
from typing import Any

import ray
import torch
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from benchmarks.peers.meter import EPISODES, Meter


def _learn(config: IMPALAConfig, meter: Meter) -> None:
    algorithm = config.build_algo()
    returns: deque[float] = deque(maxlen=EPISODES)
    while True:
        result = algorithm.train()
        sampled = result.get("env_runners", {})
        # Its mean return covers one iteration's episodes only, whatever the smoothing window.
        if episodes := sampled.get("num_episodes"):
            returns.extend([sampled["episode_return_mean"]] * int(episodes))
        trained = result.get("learners", {}).get("__all_modules__", {}).get("num_env_steps_trained_lifetime")
        # Its count of trained steps includes a padding step for each piece of an episode.
        if trained and meter.tick(min(trained, sampled["num_env_steps_sampled_lifetime"]), returns):
            return


def train(
    envs: int, rollout: int, runners: int, training: dict[str, Any], meter: dict[str, Any], seed: int = 0
) -> dict[str, Any]:
    torch.distributions.Distribution.set_default_validate_args(False)
    network = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False)
    config = (
        IMPALAConfig()
        .environment("CartPole-v1")
        .env_runners(
            num_env_runners=runners,
            num_envs_per_env_runner=envs // max(1, runners),
            rollout_fragment_length=rollout,
        )
        .learners(num_learners=0)
        .training(train_batch_size_per_learner=envs * rollout, **training)
        .rl_module(model_config=network)
        .reporting(min_time_s_per_iteration=0.5, metrics_num_episodes_for_smoothing=EPISODES)
        .debugging(seed=seed)
    )
    timer = Meter(**meter)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Without an address, Ray would join any cluster that it finds on this machine.
        ray.init("local", include_dashboard=False, _temp_dir=folder)
        try:
            _learn(config, timer)
        finally:
            ray.shutdown()
    return timer.result
