"""Every case of the benchmark of replay. SAC is in the paper's form on every side, and DQN in its plainest."""

from typing import Any

from benchmarks.speed import cases as speed
from benchmarks.speed import sides
from benchmarks.speed.sides import Side
from benchmarks.speed.table import Case, Goal

_ENVS = 4
_SHARED = {
    "rollout": 16,
    "n_step": 1,
    "lr": 1e-3,
    "tau": 0.005,
    "warmup": 256,
    "optimizer": "adam",
} | speed.RAW
_SAC = _SHARED | {
    "updates_per_step": 1,
    "pessimism": 1,
    "normalize_critics": False,
    "policy_delay": 1,
    "temperature": 0.2,
}
_DQN = _SHARED | {"updates_per_step": 0.25, "double": False, "dueling": False, "minibatch": 32}


def _ours(algo: str, env: str, width: int, settings: dict[str, Any], **options: Any) -> Side:
    model = {"hidden": [width, width], "layer_norm": False}
    return sides.sounder(algo, env=env, algo=algo, settings=settings, model=model, envs=_ENVS, **options)


def _like(name: str, algorithm: str, ours: Side, variables: dict[str, str], **options: Any) -> Side:
    """It too collects a rollout, and then makes all of its gradient steps."""
    own = ours.settings["settings"]
    settings = {
        "learning_rate": own["lr"],
        "batch_size": own["minibatch"],
        "learning_starts": own["warmup"],
        "train_freq": own["rollout"],
        "gradient_steps": round(_ENVS * own["rollout"] * own["updates_per_step"]),
    }
    like = {"env": ours.settings["env"], "envs": _ENVS, "hidden": ours.settings["model"]["hidden"]}
    return sides.peer_rate(
        name,
        "sb3",
        variables=variables,
        algorithm=algorithm,
        settings=settings,
        **like,
        **{"window": 3} | options,
    )


def _pendulum() -> Case:
    ours = _ours(
        "SAC", speed.PENDULUM, 64, _SAC | {"minibatch": 100}, steps=16_000, target_window=10, learns=-250
    )
    rltools = sides.peer_rate(
        "RLtools", "rltools", algorithm="SAC", settings={"N_WARMUP_STEPS": 256}, window=2
    )
    goals = [
        Goal(ours, _like("Stable-Baselines3", "SAC", ours, speed.ONE_THREAD), 20),
        Goal(ours, rltools, 1),
    ]
    return Case("Pendulum-v1, width 64, minibatch 100", goals)


def _cheetah() -> Case:
    ours = _ours("SAC", speed.CHEETAH, 256, _SAC | {"minibatch": 256}, steps=3200)
    sb3 = _like("Stable-Baselines3", "SAC", ours, {}, threads=2)
    return Case(
        "HalfCheetah-v5, width 256, minibatch 256",
        [Goal(ours, sb3, 2.5), Goal(ours, _like("SBX", "SBX SAC", ours, {}, warm=10), 1)],
    )


def _cartpole(rollout: int, workers: int) -> Case:
    options = {"steps": 100_000, "target_window": 20, "learns": 195, "workers": workers}
    ours = _ours("DQN", speed.CARTPOLE, 64, _DQN | {"rollout": rollout}, **options)
    peer = _like("Stable-Baselines3", "DQN", ours, speed.ONE_THREAD)
    return Case(
        f"CartPole-v1, width 64, minibatch 32, {rollout} updates after {_ENVS * rollout} steps",
        [Goal(ours, peer, 15)],
    )


CASES = {
    "pendulum": _pendulum(),
    "cheetah": _cheetah(),
    "cartpole": _cartpole(64, workers=2),
    "cartpole-short": _cartpole(16, workers=1),
}
