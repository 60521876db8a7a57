"""The compiled engine computes what PyTorch does, for random models, batches and losses."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from toy_batches import assert_close, differentiate, network_for, random_batch, random_scaling, random_weights

from sounder import Loss
from sounder._agent.runner import Runner
from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._compiler.operations.elementwise import copy
from sounder._compiler.operations.rows import load
from sounder._models.distributions import policy_of
from sounder._models.model import ACTIVATIONS

WIDTHS = (1, 3, 7, 8, 15, 16, 17, 33, 63, 64, 65, 100, 130)
BESIDE = {"a": Box(-9, 9, (3,)), "b": Box(0, 255, (2, 9, 8), np.uint8), "c": Discrete(3)}
IMAGES = [
    (Box(0, 255, (5, 5), np.uint8), {"encoder": "small"}),
    (Box(0, 255, (7, 9, 3), np.uint8), {"encoder": "small"}),
    (Box(0, 255, (2, 17, 23), np.uint8), {"encoder": "small"}),
    (Box(0, 255, (4, 42, 42), np.uint8), {"encoder": "small"}),
    (Box(0, 255, (21, 30, 1), np.uint8), {"encoder": "a3c"}),
    (Box(0, 255, (3, 37, 45), np.uint8), {"encoder": "nature"}),
    (Box(0, 255, (45, 38, 3), np.uint8), {"encoder": "nature"}),
    (Box(-1, 1, (3, 8, 7)), {"feedback": True}),
    (Box(0, 1, (6, 6, 2), bool), {}),
    (Dict(BESIDE), {}),
    (Dict(BESIDE | {"d": Box(-1, 1, (6, 7, 2))}), {"feedback": True}),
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


def random_case(seed, q_values=False, observed=None, **model):
    """Both engines' runners, and a batch that slightly different weights collected."""
    rng = np.random.default_rng(seed)
    continuous = 0 if q_values else int(rng.choice([0, 0, 1, 2, 17]))
    sizes = rng.choice([1, 2, 3, 9, 70], rng.integers(0 if continuous else 1, 4)).tolist()
    hidden, residual = rng.choice(WIDTHS, rng.integers(4)).tolist(), rng.random() < 0.3
    drawn = {
        "hidden": hidden + hidden[-1:] * residual,
        "residual": bool(hidden) and residual,
        "layer_norm": min(hidden, default=0) > 3 and rng.random() < 0.4,
        "activation": str(rng.choice(ACTIVATIONS)),
        "memory": (None, "lstm", None, "gru")[seed % 4],
        "memory_size": int(rng.choice(WIDTHS[:-2])),
        "memory_layers": int(rng.integers(1, 4)),
        "critic_hidden": [9] if rng.random() < 0.2 and not q_values else None,
        "distribution": str(rng.choice(["gaussian", "squashed", "beta"][: 3 if continuous else 1])),
    }
    observed = observed or Box(-9, 9, (int(rng.choice(WIDTHS)),))
    network = network_for(
        observed, sizes, continuous, bool(sizes and rng.integers(2)), q_values, **drawn | model
    )
    weights, scaling = random_weights(network, rng), random_scaling(network, rng)
    compiled = Runner(network, weights, scaling)
    assert isinstance(compiled.engine, CompiledEngine)
    batch = random_batch(compiled, int(rng.choice([1, 2, 6, 20])), int(rng.choice([1, 3, 4, 13])), rng)
    weights += 0.05 * random_weights(network, rng)
    if network.state:
        length = int(rng.choice([n for n in range(1, batch.steps + 1) if batch.steps % n == 0]))
        rows = batch.rows[:-1:length].ravel()
    else:
        length, rows = 1, batch.rows[:-1].ravel()
    return compiled, Runner(network, weights, scaling, compiled=False), batch, rng.permutation(rows), length


def assert_same_gradient(compiled, reference, batch, loss, rows, length):
    found, expected = (differentiate(runner, batch, loss, rows, length) for runner in (compiled, reference))
    assert found["samples"] == expected["samples"] == batch.valid[:-1].sum()
    views = compiled.network.graph.layout.views
    for name, gradient in views(reference.engine.gradient).items():
        assert_close(views(compiled.engine.gradient)[name], gradient, f"{name} under {loss}")
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-4 * found["samples"]), loss
    # The optimizer's norm runs over the padding between parameters too.
    assert_close(np.linalg.norm(compiled.engine.gradient), np.linalg.norm(reference.engine.gradient))


def assert_same_predictions(compiled, reference, batch, rows, length):
    results = []
    for runner in (compiled, reference):
        graph, arguments = runner.network.graph.outputs, runner.arguments(batch)
        names = {"predicted_outputs": "outputs", "predicted_values": "values", "found_states": "states"}
        arguments.arrays["found_states"] = np.zeros_like(arguments.arrays["states"])
        for name in names:
            arguments.arrays[name][:] = 0
        runner.engine.forward(
            tuple((table, graph[name]) for table, name in names.items()), arguments, rows, length
        )
        results.append([arguments.arrays[name] for name in names])
    assert results[0][0].any()
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("seed", range(24))
def test_outputs_values_and_memory(seed):
    assert_same_predictions(*random_case(seed, q_values=seed % 5 == 0))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 124))
def test_gradients_and_statistics_of_every_policy_loss(seed):
    compiled, reference, batch, rows, length = random_case(seed)
    for loss in POLICY_LOSSES[seed % 3 :: 3]:
        assert_same_gradient(compiled, reference, batch, loss, rows, length)


@pytest.mark.parametrize("seed", range(200, 216))
def test_gradients_of_the_q_loss(seed):
    compiled, reference, batch, rows, length = random_case(seed, q_values=True)
    assert_same_gradient(compiled, reference, batch, Loss("q"), rows, length)


@pytest.mark.slow
@pytest.mark.parametrize(("index", "observed", "model"), [(n, *case) for n, case in enumerate(IMAGES * 2)])
def test_convolutions(index, observed, model):
    q_values = index % 4 == 3
    compiled, reference, batch, rows, length = case = random_case(400 + index, q_values, observed, **model)
    assert_same_predictions(*case)
    for loss in [Loss("q")] if q_values else [Loss("ratio", clip=0.2, entropy=0.1), Loss(None)]:
        assert_same_gradient(compiled, reference, batch, loss, rows, length)


@pytest.mark.parametrize("hidden_key", ["a", "b"])
def test_a_critic_that_sees_more(hidden_key):
    compiled, reference, batch, rows, length = case = random_case(
        501, False, Dict(BESIDE), critic_only=[hidden_key]
    )
    assert_same_predictions(*case)
    assert_same_gradient(compiled, reference, batch, Loss("ratio", clip=0.2), rows, length)


@pytest.mark.parametrize("seed", range(600, 612))
def test_the_fisher_product_is_the_second_derivative_of_the_kl(seed):
    observed, model = IMAGES[seed % len(IMAGES)] if seed % 3 == 0 else (None, {})
    *runners, batch, rows, length = random_case(seed, False, observed, **model)
    graph, products = runners[0].network.graph, []
    architecture, outputs = runners[0].network.architecture, copy(graph.outputs["outputs"])
    divergence = policy_of(architecture, outputs).kl_from(
        policy_of(architecture, load("outputs", outputs.width))
    )
    runners[0].engine.forward((("outputs", outputs),), runners[0].arguments(batch), rows, length)
    vector = random_weights(runners[0].network, np.random.default_rng(seed))
    for runner in runners:
        steps = runner.arguments(batch), rows, length
        products.append(runner.engine.curvature(divergence, outputs, "policy", *steps)(vector))
    assert_close(*products, tolerance=2e-3)
    assert products[1] @ vector > 0 or batch.interface.actions.logits == len(batch.interface.actions.sizes)


@pytest.mark.parametrize("seed", range(300, 306))
def test_invalid_steps_do_not_touch_the_gradient(seed):
    compiled, _, batch, rows, length = random_case(seed)
    loss = Loss("ratio", clip=0.2, entropy=0.1)
    batch.valid[-2, -1] = False
    differentiate(compiled, batch, loss, rows, length)
    before = compiled.engine.gradient.copy()
    for targets in (batch.advantages, batch.returns, batch.log_probs):
        targets[~batch.valid[:-1]] = np.nan
    differentiate(compiled, batch, loss, rows, length)
    np.testing.assert_array_equal(compiled.engine.gradient, before)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("no_rows", [False, True])
def test_no_valid_step_gives_no_gradient(seed, no_rows):
    *runners, batch, rows, length = random_case(seed)
    for runner in runners:
        differentiate(runner, batch, Loss(), rows, length)
        assert runner.engine.gradient.any()
    batch.valid[:] = no_rows
    for runner in runners:
        assert differentiate(runner, batch, Loss(), rows[:0] if no_rows else rows, length)["samples"] == 0
        assert not runner.engine.gradient.any()


def test_a_huge_ratio_stays_finite():
    compiled, reference, batch, rows, length = random_case(102)
    batch.log_probs[::2] = -500
    assert_same_gradient(compiled, reference, batch, Loss("ratio", clip=0.2), rows, length)
    assert np.isfinite(compiled.engine.gradient).all()


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_gradients_flow_back_through_time_but_not_across_an_episode_start(compiled, memory):
    rng = np.random.default_rng(0)
    network = network_for(Box(-9, 9, (2,)), hidden=(), memory=memory, memory_size=5)
    runner = Runner(network, random_weights(network, rng), random_scaling(network, rng), compiled)
    runner.scaling.mean[:] = 0
    batch = random_batch(runner, 6, 1, rng)
    # Only the first step has anything in feature 0, and only the last is trained on.
    batch.features[:, 0, 0], batch.valid[:, 0] = np.arange(7) == 0, np.arange(7) == 5
    for restart in (False, True):
        batch.starts[:, 0] = (np.arange(7) == 3) & restart
        differentiate(runner, batch, Loss(), batch.rows[0], 6)
        from_cue = network.graph.layout.views(runner.engine.gradient)["actor.memory.0.input.weight"][:, 0]
        assert from_cue.any() != restart
