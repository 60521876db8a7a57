"""d3rlpy's IQL on a log of flat arrays, as its own reproduction of the paper sets it up."""

import time

import d3rlpy
import numpy as np
import torch


def iql(
    log: str, updates: int, seed: int, width: int, threads: int, policy: str | None, **settings: float
) -> dict:
    """Train, write the greedy policy as TorchScript if a path is given, and return the seconds that training took."""
    torch.set_num_threads(threads)
    d3rlpy.seed(seed)
    arrays = np.load(log)
    data = d3rlpy.dataset.MDPDataset(
        *(arrays[name] for name in ("observations", "actions", "rewards", "terminals", "timeouts"))
    )
    encoder = d3rlpy.models.VectorEncoderFactory([width, width])
    algorithm = d3rlpy.algos.IQLConfig(
        batch_size=256,
        actor_encoder_factory=encoder,
        critic_encoder_factory=encoder,
        value_encoder_factory=encoder,
        actor_optim_factory=d3rlpy.optimizers.AdamFactory(
            lr_scheduler_factory=d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=updates)
        ),
        observation_scaler=d3rlpy.preprocessing.StandardObservationScaler(),
        reward_scaler=d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0),
        **settings,
    ).create()
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm.fit(
        data, n_steps=1, n_steps_per_epoch=1, **quiet
    )  # It fits the scalers and builds the networks.
    started, used = time.perf_counter(), time.process_time()
    algorithm.fit(data, n_steps=updates, n_steps_per_epoch=updates, **quiet)
    spent = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - used}
    if policy:
        algorithm.save_policy(policy)
    return spent
