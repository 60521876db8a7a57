"""rejax's PPO on a gymnax environment: the whole run is one compiled JAX function."""

import os
import time
from typing import Any

import jax
from rejax import PPO


def train(settings: dict[str, Any], cores: int, seed: int = 0) -> dict[str, Any]:
    """The clock leaves out compilation and evaluation. The return is that of the final policy, over 128 episodes."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])  # Before XLA starts its threads.
    steps = settings["total_timesteps"]
    scored = PPO.create(**settings, eval_freq=steps, skip_initial_evaluation=True)
    algorithm = scored.replace(eval_callback=lambda *_: ())
    key = jax.random.PRNGKey(seed)
    compiled = jax.jit(algorithm.train).lower(key).compile()
    started = time.perf_counter()
    state, _ = jax.block_until_ready(compiled(key))
    seconds = time.perf_counter() - started
    _, returns = scored.eval_callback(scored, state, key)
    return {"rate": int(state.global_step) / seconds, "seconds": seconds, "return": float(returns.mean())}
