"""Stepping `simple_spread_v4`, alone and under the peers' PPO. Peers import this, so it does not import Sounder."""

import tempfile
import time
from typing import Any

import numpy as np
from mpe2 import simple_spread_v4

from benchmarks.peers.meter import Meter

AGENTS = 3


def step_only(envs: int, seconds: float, start: float) -> float:
    """Steps a second under actions drawn beforehand, from the time of day `start` on."""
    games = [simple_spread_v4.parallel_env() for _ in range(envs)]
    for seed, game in enumerate(games):
        game.reset(seed=seed)
    draws = np.random.default_rng(0).integers(5, size=(25, AGENTS))
    actions = [dict(zip(games[0].agents, row, strict=True)) for row in draws]
    time.sleep(max(0, start - time.time()))
    steps, begun = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - begun) < seconds:
        for game in games:
            for action in actions:
                game.step(action)
            game.reset()
        steps += len(actions) * envs
    return steps / elapsed


def on_sb3(envs: int, processes: int, settings: dict[str, Any], meter: dict[str, Any]) -> dict[str, Any]:
    """SuperSuit makes each agent an environment, so its steps are divided by the agents."""
    import supersuit
    import torch
    from stable_baselines3 import PPO

    from benchmarks.peers.sb3 import FUSED, Timed

    torch.set_num_threads(1)
    torch.distributions.Distribution.set_default_validate_args(False)
    one = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    vector = supersuit.concat_vec_envs_v1(one, envs, num_cpus=processes, base_class="stable_baselines3")
    timer = Meter(**meter)
    model = PPO("MlpPolicy", vector, policy_kwargs=FUSED, device="cpu", **settings)
    model.learn(10**9, callback=Timed(timer), log_interval=None)
    vector.close()
    return {"rates": [rate / AGENTS for rate in timer.result["rates"]]}


def on_rllib(envs: int, runners: int, settings: dict[str, Any], meter: dict[str, Any]) -> dict[str, Any]:
    """It starts Ray, so call it with `loopback=True`."""
    import ray
    import torch
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
    from ray.tune.registry import register_env

    torch.distributions.Distribution.set_default_validate_args(False)
    network = DefaultModelConfig(fcnet_hiddens=[64, 64], fcnet_activation="tanh", vf_share_layers=False)
    config = (
        PPOConfig()
        .environment("spread")
        .multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        .env_runners(num_env_runners=runners, num_envs_per_env_runner=envs // max(1, runners))
        .learners(num_learners=0)
        .training(use_kl_loss=False, **settings)
        .rl_module(model_config=network)
    )
    timer = Meter(**meter)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        ray.init("local", include_dashboard=False, _temp_dir=folder)
        try:
            register_env("spread", lambda _: ParallelPettingZooEnv(simple_spread_v4.parallel_env()))
            algorithm = config.build_algo()
            while not timer.tick(algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"], ()):
                pass
        finally:
            ray.shutdown()
    return timer.result
