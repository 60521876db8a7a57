"""The compiled path computes what PyTorch does, for random networks, batches and losses."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from toy_batches import architecture_for, random_batch, random_scaling, random_weights

from sounder import Loss
from sounder._data.batch import flat
from sounder._kernels.records import STATISTICS
from sounder._models.autograd import AutogradNetwork
from sounder._models.compiled import CompiledNetwork

WIDTHS = (1, 3, 7, 8, 15, 16, 17, 33, 63, 64, 65, 100, 130)
IMAGES = [
    ((5, 5), "small"),
    ((7, 9, 3), "small"),
    ((2, 17, 23), "small"),
    ((4, 42, 42), "small"),
    ((21, 30, 1), "a3c"),
    ((3, 37, 45), "nature"),
    ((45, 38, 3), "nature"),
]
POLICY_LOSSES = (
    Loss("likelihood"),
    Loss("likelihood", entropy=0.3, value=0.0),
    Loss("likelihood", kl=0.7, entropy=0.1),
    Loss("ratio"),
    Loss("ratio", clip=0.1, entropy=0.2, value=1.5),
    Loss("ratio", kl=2.0, entropy=0.05),
    Loss("ratio", clip=0.2, kl=0.5),
    Loss(None, value=0.8),
)


def random_case(seed, q_values=False, image=None, encoder=None):
    """Both networks, and a batch that slightly different weights collected."""
    rng = np.random.default_rng(seed)
    continuous = 0 if q_values else int(rng.choice([0, 0, 1, 2, 17]))
    sizes = rng.choice([1, 2, 3, 9, 70], rng.integers(0 if continuous else 1, 4)).tolist()
    architecture = architecture_for(
        Box(0, 255, image, np.uint8) if image else Box(-9, 9, (int(rng.choice(WIDTHS)),)),
        encoder=encoder,
        sizes=sizes,
        continuous=continuous,
        masks=bool(sizes and rng.integers(2)),
        q_values=q_values,
        hidden=rng.choice(WIDTHS, rng.integers(4)).tolist(),
        activation=str(rng.choice(["tanh", "relu"])),
        memory="lstm" if seed % 2 else None,
        memory_size=int(rng.choice(WIDTHS[:-2])),
        memory_layers=int(rng.integers(1, 4)),
    )
    weights, scaling = random_weights(architecture, rng), random_scaling(architecture, rng)
    compiled = CompiledNetwork(architecture, weights, scaling)
    batch = random_batch(compiled, int(rng.choice([1, 2, 6, 20])), int(rng.choice([1, 3, 4, 13])), rng)
    weights += 0.05 * random_weights(architecture, rng)
    if architecture.state:
        length = int(rng.choice([n for n in range(1, batch.steps + 1) if batch.steps % n == 0]))
        rows = batch.rows[:-1:length].ravel()
    else:
        length, rows = 1, batch.rows[:-1].ravel()
    return compiled, AutogradNetwork(architecture, weights, scaling), batch, rng.permutation(rows), length


def assert_close(found, expected, name=""):
    tolerance = 2e-4 * np.abs(expected).max(initial=0) + 2e-6
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=name)


def assert_same_gradient(compiled, reference, batch, loss, rows, length):
    sums = np.zeros((2, len(STATISTICS)))
    networks = zip((compiled, reference), sums, strict=True)
    counts = [network.differentiate(batch, loss, rows, length, own) for network, own in networks]
    assert counts == [batch.valid[:-1].sum()] * 2
    views = compiled.architecture.layout.views
    for name, expected in views(reference.gradient).items():
        assert_close(views(compiled.gradient)[name], expected, f"{name} under {loss}")
    np.testing.assert_allclose(*sums / counts[0], rtol=1e-3, atol=1e-4, err_msg=str(loss))
    # The optimizer's norm runs over the padding between parameters too.
    assert_close(np.linalg.norm(compiled.gradient), np.linalg.norm(reference.gradient))


def assert_same_predictions(compiled, reference, batch, rows, length):
    results = []
    for network in (compiled, reference):
        outputs, values = np.zeros_like(flat(batch.outputs)), np.zeros_like(flat(batch.values))
        states = np.zeros((len(rows), network.architecture.state), np.float32)
        network.predict(batch, rows, length, outputs, values, states)
        results.append((outputs, values, states))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("seed", range(40))
def test_outputs_values_and_memory(seed):
    assert_same_predictions(*random_case(seed, q_values=seed % 5 == 0))


@pytest.mark.parametrize("seed", range(100, 140))
def test_gradients_and_statistics_of_every_policy_loss(seed):
    compiled, reference, batch, rows, length = random_case(seed)
    for loss in POLICY_LOSSES:
        assert_same_gradient(compiled, reference, batch, loss, rows, length)


@pytest.mark.parametrize("seed", range(200, 216))
def test_gradients_of_the_q_loss(seed):
    compiled, reference, batch, rows, length = random_case(seed, q_values=True)
    assert_same_gradient(compiled, reference, batch, Loss("q"), rows, length)


@pytest.mark.parametrize(("index", "image", "encoder"), [(n, *case) for n, case in enumerate(IMAGES * 3)])
def test_convolutions(index, image, encoder):
    q_values = index % 4 == 3
    compiled, reference, batch, rows, length = case = random_case(400 + index, q_values, image, encoder)
    assert_same_predictions(*case)
    for loss in [Loss("q")] if q_values else [Loss("ratio", clip=0.2, entropy=0.1), Loss(None)]:
        assert_same_gradient(compiled, reference, batch, loss, rows, length)


@pytest.mark.parametrize("seed", range(300, 306))
def test_invalid_steps_do_not_touch_the_gradient(seed):
    compiled, _, batch, rows, length = random_case(seed)
    loss, sums = Loss("ratio", clip=0.2, entropy=0.1), np.zeros(len(STATISTICS))
    batch.valid[-2, -1] = False
    compiled.differentiate(batch, loss, rows, length, sums)
    before = compiled.gradient.copy()
    for targets in (batch.advantages, batch.returns, batch.log_probs):
        targets[~batch.valid[:-1]] = np.nan
    compiled.differentiate(batch, loss, rows, length, sums)
    np.testing.assert_array_equal(compiled.gradient, before)


@pytest.mark.parametrize("seed", [0, 1])
def test_no_valid_step_gives_no_gradient(seed):
    *networks, batch, rows, length = random_case(seed)
    batch.valid[:] = False
    for network in networks:
        network.gradient[:] = 1
        assert network.differentiate(batch, Loss(), rows, length, np.zeros(len(STATISTICS))) == 0
        assert not network.gradient.any()


def test_a_huge_ratio_stays_finite():
    compiled, reference, batch, rows, length = random_case(102)
    batch.log_probs[::2] = -500
    assert_same_gradient(compiled, reference, batch, Loss("ratio", clip=0.2), rows, length)
    assert np.isfinite(compiled.gradient).all()


@pytest.mark.parametrize("kind", [CompiledNetwork, AutogradNetwork])
def test_gradients_flow_back_through_time_but_not_across_an_episode_start(kind):
    rng = np.random.default_rng(0)
    architecture = architecture_for(Box(-9, 9, (2,)), hidden=(), memory="lstm", memory_size=5)
    network = kind(architecture, random_weights(architecture, rng), random_scaling(architecture, rng))
    network.scaling.mean[:] = 0
    batch = random_batch(network, 6, 1, rng)
    # Only the first step has anything in feature 0, and only the last is trained on.
    batch.features[:, 0, 0], batch.valid[:, 0] = np.arange(7) == 0, np.arange(7) == 5
    for restart in (False, True):
        batch.starts[:, 0] = (np.arange(7) == 3) & restart
        network.differentiate(batch, Loss(), batch.rows[0], 6, np.zeros(len(STATISTICS)))
        from_cue = architecture.layout.views(network.gradient)["actor.memory.0.input.weight"][:, 0]
        assert from_cue.any() != restart
