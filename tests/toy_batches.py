"""Networks and batches filled with random numbers, for tests below the level of an environment."""

import numpy as np
from gymnasium import spaces

from sounder import Model
from sounder._data.batch import Batch
from sounder._data.normaliser import Scaling
from sounder._envs import structure
from sounder._envs.interface import Interface
from sounder._kernels.distributions import score
from sounder._models.architecture import Architecture


def architecture_for(observed, sizes=(3,), continuous=0, masks=False, q_values=False, **model):
    parts = [spaces.Discrete(size) for size in sizes] + [spaces.Box(-1, 1, (continuous,))] * bool(continuous)
    described = map(structure.describe, (observed, spaces.Tuple(parts)))
    return Architecture(Interface(*described, "info" if masks else None), Model(**model), q_values=q_values)


def random_weights(architecture, rng):
    """Weights far from a fresh network's, whose zero biases and flat policy would hide mistakes."""
    weights = architecture.initial_weights(0)
    for view in architecture.layout.views(weights).values():
        view[...] = rng.normal(size=view.shape) / (np.sqrt(view[0].size) if view.ndim > 1 else 3)
    return weights


def random_scaling(architecture, rng):
    scaling = Scaling(architecture, normalise=True)
    scaling.mean[:], scaling.scale[:] = rng.normal(size=len(scaling.mean)), rng.uniform(0.5, 1.5)
    if architecture.interface.observations.pixels:
        scaling.mean[:] = 128 + 30 * scaling.mean
        scaling.scale[:] /= 64
    scaling.limit = 2.5  # Low enough to clip some inputs.
    return scaling


def random_batch(network, steps, envs, rng, invalid=0.15):
    """Steps acted by `network`, from random observations, memory, episode starts and masks."""
    layout, batch = network.architecture.interface.actions, Batch.blank(network.architecture, steps, envs)
    for array in (batch.features, batch.advantages, batch.returns, batch.rewards, batch.states):
        array[:] = rng.normal(size=array.shape)
    batch.pixels[:] = rng.integers(256, size=batch.pixels.shape)
    batch.starts[:] = rng.random(batch.starts.shape) < 0.2
    batch.valid[:] = rng.random(batch.valid.shape) >= invalid
    batch.valid[0, 0] = True
    if batch.masks.size:
        batch.masks[:] = rng.random(batch.masks.shape) < 0.6
        for part in np.split(batch.masks, layout.sizes.cumsum()[:-1], axis=2):
            np.put_along_axis(part, rng.integers(part.shape[2], size=(steps + 1, envs, 1)), True, axis=2)
    streams, commands = rng.integers(2**63, size=envs, dtype="u8"), np.zeros((envs, layout.continuous), "f")
    for t in range(steps):
        assert network.act(batch, t, streams, -1.0, commands) == -1
    network.value(batch, steps)
    samples = batch.samples
    score(samples.outputs, samples.masks, samples.sizes, samples.actions, samples.log_probs)
    return batch
