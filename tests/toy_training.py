"""Short runs with every setting pinned, so that tuning the defaults cannot move a test."""

from unittest import mock

import numpy as np

import sounder
from sounder._algorithms.registry import ALGORITHMS

_COMMON = {
    "gamma": 0.9,
    "rollout": 8,
    "optimizer": "adam",
    "optimizer_epsilon": 1e-5,
    "max_grad_norm": 0.5,
    "normalize_observations": True,
    "normalize_rewards": True,
}
_POLICY = {"entropy": 0.01, "value_weight": 0.5, "normalize_advantages": True}
_CRITIC = _POLICY | {"gae_lambda": 0.95}
_EPOCHS = {"epochs": 2, "minibatch": 64, "clip": 0.2}
_OWN = {
    "a3c": _CRITIC | {"envs_per_update": 8},
    "nstep-q": {
        "envs_per_update": 8,
        "target_interval": 200,
        "final_epsilons": (0.2,),
        "exploration_steps": 2000,
    },
    "a2c": _CRITIC,
    "ppo": _CRITIC | _EPOCHS | {"recompute_advantages": False},
    "dppo": _CRITIC | _EPOCHS | {"recompute_advantages": False},
    "trpo": {"gae_lambda": 0.95, "entropy": 0.0, "epochs": 4, "minibatch": 64},
    "reinforce": _POLICY,
    "impala": _CRITIC | {"buffers": 2},
    "appo": _CRITIC | _EPOCHS | {"buffers": 2},
}
_OWN["trpo"] |= {"target_kl": 0.05, "cg_steps": 4, "damping": 0.1}

ALL = list(_OWN)
REPLAY = ["sac", "td3", "dqn"]
_REPLAY = {
    "replay_size": 2000,
    "minibatch": 64,
    "updates_per_step": 0.25,
    "warmup": 128,
    "n_step": 2,
    "tau": 0.1,
}
_REPLAY |= {"sequence": 8, "burn_in": 2, "max_grad_norm": 10}
_TWINS = _REPLAY | {"policy_delay": 2, "normalize_critics": True, "pessimism": 1}
_OWN |= {
    "sac": _TWINS | {"temperature": 0.02},
    "td3": _TWINS | {"noise": 0.3},
    "dqn": _REPLAY | {"final_epsilon": 0.2, "exploration_steps": 1000},
}
POLICY_GRADIENT = [name for name in ALL if name != "nstep-q"]
SYNCHRONOUS = ["a2c", "ppo", "dppo", "trpo", "reinforce"]
ONE_OF_EACH_SCHEME = ["a3c", "ppo", "dppo", "impala"]


def pinned(name, **settings):
    return ALGORITHMS[name](**_COMMON | {"lr": sounder.Linear(1e-2)} | _OWN[name] | settings)


def small(**settings):
    return sounder.Model(
        **{"hidden": (16,), "activation": "tanh", "memory_size": 16, "log_std": -0.5, "images": True}
        | {"layer_norm": False}
        | settings
    )


def train(env, algo="ppo", steps=256, **options):
    algo = pinned(algo) if isinstance(algo, str) else algo
    envs = 32 if isinstance(algo, sounder.TRPO) else 8  # Its updates are few and large.
    defaults = {
        "envs": envs,
        "workers": 1,
        "progress": False,
        "model": None if "init" in options else small(),
    }
    # A shift of A3C that the clock cut short would move the normalisers sooner on a busy machine.
    with mock.patch("sounder._schemes.hogwild_worker._SHIFT_SECONDS", 20):
        return sounder.train(env, algo, steps=steps, **defaults | options)


def batches_of(env, algo="ppo", steps=256, **options):
    batches = []
    train(env, algo, steps, on_update=lambda update: batches.append(update.batch), **options)
    return batches


def joined(batches, field):
    return np.concatenate([getattr(batch, field) for batch in batches])


def weights(agent):
    return agent._policy.weights
