"""Every case of the benchmark of own networks. Sounder runs with `compiled=True`, so none falls back unseen."""

from typing import Any

from benchmarks.speed import cases as speed
from benchmarks.speed import sides
from benchmarks.speed.sides import Side
from benchmarks.speed.table import Case, Goal

_NETWORKS = "benchmarks.own.networks"
_TRANSFORMER = f"{_NETWORKS}:Transformer"
_TITLE = f"{speed.CARTPOLE}, common settings"
_PPO = {"env": speed.CARTPOLE, "algo": "PPO", "settings": speed.COMMON | speed.RAW, "envs": 8, "workers": 2}

_EXAMPLE = "examples.own_network:Network"
_LIKE_THE_EXAMPLE = {"encoder": "a3c", "hidden": [256], "memory": "lstm", "memory_size": 256}
_A3C = {
    "env": "PongNoFrameskip-v4",
    "algo": "A3C",
    "settings": {
        "rollout": 16,
        "lr": "linear:7e-4:0",
        "gae_lambda": 0.9,
        "entropy": 0.003,
        "normalize_advantages": False,
        "normalize_observations": True,
    },
    "workers": 2,
    "target_window": 20,
}


def _ppo(name: str, model: Any, **options: Any) -> Side:
    return sides.sounder(name, learns=speed.SOLVED, model=model, **_PPO, **options)


def _against_built_in() -> Case:
    built_in, by_hand, penalised = (
        _ppo(name, model, extra_loss=loss, steps=120_000)
        for name, model, loss in (
            ("the built-in MLP", speed.MLP, None),
            ("the MLP, written by hand", f"{_NETWORKS}:MLP", None),
            ("the built-in MLP with an `extra_loss`", speed.MLP, f"{_NETWORKS}:logit_penalty"),
        )
    )
    return Case(_TITLE, [Goal(by_hand, built_in, 0.9), Goal(penalised, built_in, 0.7)])


def _against_sb3(name: str, network: str, target: float, seeds: int) -> Case:
    """The target holds against both of the peer's forms, and so against the faster."""
    ours = _ppo(name, network, seeds=seeds, steps=300_000, target=speed.SOLVED)
    peers = (
        speed.sb3_like(
            peer, "PPO", ours, own={"network": network, "torch_compile": compiled}, runs=1, warm=0, window=3
        )
        for peer, compiled in (("Stable-Baselines3", False), ("Stable-Baselines3 with `torch.compile`", True))
    )
    return Case(_TITLE, [Goal(ours, peer, target) for peer in peers])


def _pong() -> Case:
    own, built_in = (
        sides.sounder(name, model=model, steps=8_000, **_A3C)
        for name, model in (
            ("`examples/own_network.py`", _EXAMPLE),
            ("the built-in network of its shape", _LIKE_THE_EXAMPLE),
        )
    )
    return Case("Pong, A3C", [Goal(own, built_in, 0.85)])


_LOWERING = sides.sounder(
    "the transformer", function="lowering", model=_TRANSFORMER, built_in=speed.MLP, **_PPO
)
_WORKER = sides.sounder(
    "a PPO worker with the transformer",
    function="worker_memory",
    seeds=1,
    algo="ppo",
    model=_TRANSFORMER,
    workers=2,
    steps=20_000,
)
_PONG_TO_18 = sides.sounder(
    "`examples/own_network.py`, time to 18",
    learns=18,
    seeds=1,
    model=_EXAMPLE,
    steps=3_000_000,
    seconds=3600,
    target=18,
    **_A3C,
)

CASES = {
    "mlp": _against_built_in(),
    "residual": _against_sb3("a residual MLP", f"{_NETWORKS}:ResidualMLP", 8, seeds=3),
    "transformer": _against_sb3("a transformer", _TRANSFORMER, 4, seeds=1),
    "pong": _pong(),
    "lowering": Case("lowering, after `import torch`", [Goal(_LOWERING, target=5, quantity="seconds")]),
    "memory": Case("peak memory", [Goal(_WORKER, target=200, quantity="megabytes")]),
    "pong-18": Case("Pong, A3C", [Goal(_PONG_TO_18, quantity="seconds")], extra=True),
}
