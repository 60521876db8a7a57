"""Sample Factory's asynchronous actor-learner on CartPole."""

import tempfile
from typing import Any

import gymnasium as gym
from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.peers.meter import EPISODES, Meter


class _Timed(AlgoObserver):
    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def on_training_step(self, runner: Runner, training_iteration_since_resume: int) -> None:
        returns = runner.policy_avg_stats.get("reward", [[]])[0]
        if not runner.stopped and self._meter.tick(runner.env_steps.get(0, 0), list(returns)[-EPISODES:]):
            runner._stop_training()


def _make(name: str, *_: Any, **__: Any) -> gym.Env:
    return gym.make(name)


def train(flags: dict[str, Any], meter: dict[str, Any], seed: int = 0) -> dict[str, Any]:
    register_env("CartPole-v1", _make)
    timer = Meter(**meter)
    with tempfile.TemporaryDirectory() as folder:
        fixed = {
            "env": "CartPole-v1",
            "device": "cpu",
            "seed": seed,
            "train_dir": folder,
            "stats_avg": EPISODES,
        }
        fixed |= {"use_rnn": False, "nonlinearity": "tanh", "actor_critic_share_weights": False}
        arguments = [f"--{name}={value}" for name, value in (fixed | flags).items()]
        arguments += ["--encoder_mlp_layers", "64", "64"]
        _, runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
        runner.register_observer(_Timed(timer))
        runner.init()
        runner.run()
    return timer.result
