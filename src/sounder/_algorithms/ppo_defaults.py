"""PPO's default settings, by the kind of task."""

from __future__ import annotations

from typing import Any

from sounder.learning import Linear, Task

_MANY_FEATURES = 64
"""A network with this many inputs can fit the noise of a batch, and does better on fresh data in small updates."""


def ppo_defaults(given: Any, task: Task) -> dict[str, Any]:
    """Return values for the settings that are unset. One that the user has `given` is followed as it stands."""
    shared = {
        "clip": 0.2,
        "grow_horizon": True,
        "rare_rewards": True,
        "saturation_penalty": Linear(0.01) if given.entropy is None else 0.0,
        "target_kl": 0.01 if given.objective == "kl" else None,
        "recompute_advantages": False,
    }
    if task.pixels:
        own = _batches(envs=16, rollout=32, minibatch=128, epochs=3, lr=1e-3) | {"gae_lambda": 0.9}
    elif task.hidden and not task.continuous:
        own = _hidden_defaults(given)
    elif task.memory or (task.self_play and not task.continuous):
        own = _batches(envs=32, rollout=32, minibatch=256, epochs=6, lr=2e-3)
    elif task.lists and not task.continuous:  # Each step is many items to learn from, and costs as much.
        own = _batches(envs=32, rollout=32, minibatch=256, epochs=3, lr=3e-3) | {"gae_lambda": 0.9}
    else:
        # Over this many epochs the critic mends its errors. Advantages that still held them would undo a good policy.
        own = _batches(envs=8, rollout=128, minibatch=128, epochs=8, lr=1e-3) | {"recompute_advantages": True}
        if task.continuous:
            own |= _continuous_defaults(given, task)
    if given.entropy is None and not (task.pixels or task.game):
        own["novelty"] = 0.1
    return shared | own


def _batches(*, lr: float, **sizes: int) -> dict[str, Any]:
    return {**sizes, "lr": Linear(lr)}


def _hidden_defaults(given: Any) -> dict[str, Any]:
    """Players that answer each other circle around a mixed equilibrium, and momentum widens the circles.

    The log barrier damps them, also in states that are seldom reached, where an entropy bonus has no grip.
    """
    own = _batches(envs=64, rollout=32, minibatch=512, epochs=1, lr=7e-4)
    own |= {"optimizer": "rmsprop", "gae_lambda": 0.9, "rare_rewards": False}
    if given.entropy is None:
        own |= {"entropy": 0.04, "saturation_penalty": Linear(0.05, 0.03)}
    return own


def _continuous_defaults(given: Any, task: Task) -> dict[str, Any]:
    own = _batches(rollout=256, epochs=10, lr=5e-4)
    own |= {"value_weight": 0.25, "center_rewards": given.gamma is None}
    rate, kl = 1e-3, 0.02
    if task.features >= _MANY_FEATURES:
        rate, kl = 7e-4, 0.01
        own |= {"rollout": 32, "epochs": 2, "gae_lambda": 0.85, "recompute_advantages": False}
    if given.rate_kl or (given.lr is None and given.objective == "clip"):
        own |= {"lr": Linear(rate), "rate_kl": kl}
    if given.entropy is None:
        own["deviation_floor"] = Linear(0.45, 0.1)
    return own
