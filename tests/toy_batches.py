"""Networks and batches filled with random numbers, for tests below the level of an environment."""

import numpy as np
from gymnasium import spaces

from sounder import Model
from sounder._learning.objectives import Objectives, Tables
from sounder._models.architecture import architecture_for
from sounder._models.network import build_network
from sounder._specs import structure
from sounder._specs.interface import Interface
from sounder.learning import ActionValues, Heads


def network_for(observed, sizes=(3,), continuous=0, masks=False, q_values=False, **model):
    parts = [spaces.Discrete(size) for size in sizes] + [spaces.Box(-1, 1, (continuous,))] * bool(continuous)
    described = map(structure.describe, (observed, spaces.Tuple(parts)))
    interface = Interface(*described, "info" if masks else None)
    return build_network(
        architecture_for(interface, Model(**model), heads=Heads(ActionValues()) if q_values else Heads())
    )


def random_weights(network, rng):
    """Weights far from a fresh network's, whose zero biases and flat policy would hide mistakes."""
    weights = network.initial_weights(0)
    for view in network.graph.layout.views(weights).values():
        view[...] = rng.normal(size=view.shape) / (np.sqrt(view[0].size) if view.ndim > 1 else 3)
    return weights


def random_scaling(network, rng):
    scaling, pixels = network.new_scaling(normalise=True), slice(network.architecture.features, None)
    scaling.mean[:], scaling.scale[:] = rng.normal(size=len(scaling.mean)), rng.uniform(0.5, 1.5)
    scaling.mean[pixels] = 128 + 30 * scaling.mean[pixels]
    scaling.scale[pixels] /= 64
    scaling.limit[:] = 2.5  # Low enough to clip some inputs.
    return scaling


def random_batch(runner, steps, envs, rng, invalid=0.15, rows=None):
    """Steps acted by `runner`, from random observations, memory, episode starts and masks.

    `rows` has the features and pixels of each observation, if not any numbers will do.
    """
    batch = runner.network.blank_batch(steps, envs)
    layout = batch.interface.actions
    for array in (batch.features, batch.advantages, batch.returns, batch.rewards, batch.states):
        array[:] = rng.normal(size=array.shape)
    batch.pixels[:] = rng.integers(256, size=batch.pixels.shape)
    if rows is not None:
        batch.features[:], batch.pixels[:] = np.split(
            rows.reshape(steps + 1, envs, -1), batch.features.shape[2:], 2
        )
    batch.starts[:] = rng.random(batch.starts.shape) < 0.2
    batch.starts[0] |= rows is not None  # Nor will any numbers do as memory.
    batch.valid[:] = rng.random(batch.valid.shape) >= invalid
    batch.valid[0, 0] = True
    if batch.masks.size:
        batch.masks[:] = rng.random(batch.masks.shape) < 0.6
        for part in np.split(batch.masks, layout.sizes.cumsum()[:-1], axis=2):
            np.put_along_axis(part, rng.integers(part.shape[2], size=(steps + 1, envs, 1)), True, axis=2)
    streams, env_actions = (
        rng.integers(2**63, size=envs, dtype="u8"),
        np.zeros((envs, layout.continuous), "f"),
    )
    for t in range(steps):
        assert runner.act(batch, t, streams, -1.0, env_actions) == -1
    runner.value(batch, steps)
    runner.score(batch)
    return batch


def built(runner, batch, loss):
    return Objectives(runner, None, print).of(loss, {}, Tables(runner.arguments(batch), batch))


def differentiate(runner, batch, loss, rows, length):
    """Set the engine's gradient, and return the sums by name."""
    objective, names = built(runner, batch, loss)
    sums = np.zeros(2 + len(names))
    count = runner.engine.differentiate(objective, runner.arguments(batch), rows, length, sums)
    assert count == sums[0]
    return dict(zip(("samples", "loss", *names), sums, strict=True))


def assert_close(found, expected, name="", tolerance=2e-4):
    allowed = tolerance * np.abs(expected).max(initial=0) + tolerance / 100
    np.testing.assert_allclose(found, expected, rtol=0, atol=allowed, err_msg=name)
