"""The optimizer's kernel, and its twin that stays on a device, against PyTorch's optimizers."""

from unittest import mock

import numpy as np
import pytest
import torch
from toy_envs import Walk
from toy_training import pinned, small, train, weights

from sounder._compiler.engines.optimizer import GroupOptions, Optimizer, Rule, TargetUpdate, optimizer_fields
from sounder._compiler.engines.pytorch.resident import ResidentOptimizer
from sounder._compiler.graph import Graph
from sounder._compiler.layout import Layout
from sounder._workers.block import Block

SIZE, RATE = 48, 0.01


def optimizer_on(arrays, rule="adam", epsilon=1e-5, max_norm=np.inf, weight_decay=0.0, slot=0):
    layout, totals = Layout(), np.zeros(3)
    for name in "abc":
        layout.add(name, (SIZE // 3,))
    graph = Graph({}, layout, {"all": ("a", "b", "c"), "ends": ("a", "c")})
    return Optimizer(graph, arrays, Rule(rule, epsilon, max_norm, weight_decay), totals, slot), totals


def by_the_kernel(optimizer, gradients, group="all", rate=RATE):
    for gradient in gradients:
        optimizer.apply(gradient, group, rate)


def on_a_device(optimizer, gradients, group="all", rate=RATE):
    for part in np.array_split(gradients, 2):  # The second update goes on from what the first put back.
        weights = torch.tensor(optimizer.state.weights)
        resident = ResidentOptimizer(optimizer, weights, torch.tensor)
        for gradient in part:
            resident.apply(torch.tensor(gradient), group, rate)
        resident.put_back()
        optimizer.state.weights[:] = weights.numpy()


@pytest.fixture(params=[by_the_kernel, on_a_device])
def descend(request):
    return request.param


def gradients(count=30):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(count, SIZE)) * rng.uniform(0.01, 1, (count, 1))).astype(np.float32)


@pytest.mark.parametrize("max_norm", [np.inf, 2.0])
@pytest.mark.parametrize(
    ("rule", "epsilon", "decay", "make"),
    [
        ("adam", 1e-3, 0, lambda weights: torch.optim.Adam(weights, RATE, eps=1e-3)),
        ("adam", 1e-3, 3, lambda weights: torch.optim.AdamW(weights, RATE, eps=1e-3, weight_decay=3)),
        ("sgd", 1e-3, 0, lambda weights: torch.optim.SGD(weights, RATE)),
        # PyTorch has epsilon outside the root, so the two agree only without it.
        ("rmsprop", 1e-30, 0, lambda weights: torch.optim.RMSprop(weights, RATE, alpha=0.99, eps=0)),
    ],
)
def test_steps_equal_pytorchs(rule, epsilon, decay, make, max_norm, descend):
    arrays, expected = Block(optimizer_fields(SIZE)).arrays, torch.zeros(SIZE, requires_grad=True)
    optimizer, totals = optimizer_on(arrays, rule, epsilon, max_norm, decay)
    descend(optimizer, gradients())
    reference = make([expected])
    for gradient in gradients():
        expected.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([expected], max_norm)
        reference.step()
    np.testing.assert_allclose(arrays["weights"], expected.detach(), atol=2e-6)
    np.testing.assert_allclose(totals, [30, np.linalg.norm(gradients(), axis=1).sum(), 0], rtol=1e-5)


def muon_on(shapes, weights=0.0):
    layout = Layout()
    for name, (shape, order) in shapes.items():
        layout.add(name, shape, order)
    arrays = Block(optimizer_fields(layout.size)).arrays
    arrays["weights"][:] = weights
    graph = Graph({}, layout, {"all": tuple(shapes)})
    return Optimizer(graph, arrays, Rule("muon", 1e-8, np.inf, 2.0), np.zeros(3)), layout


def test_muon_steps_narrow_matrices_by_a_polynomial_of_their_singular_values_and_the_rest_as_adam(descend):
    narrow = {"first": ((40, 5), (1, 0)), "own": ((33, 7), None), "kernel": ((6, 3, 3, 3), (2, 3, 1, 0))}
    others = {"bias": ((40,), None), "head": ((3, 40), None), "wide": ((70, 65), None)}
    optimizer, layout = muon_on(narrow | others, weights=1)
    steps = np.random.default_rng(0).normal(size=(6, layout.size)).astype(np.float32)
    descend(optimizer, steps)
    for name, found in layout.views(optimizer.state.weights).items():
        expected, momentum = torch.ones(found.shape, dtype=torch.float64), 0
        adam = torch.optim.AdamW([expected], RATE, weight_decay=2)
        for step in steps:
            expected.grad = gradient = torch.tensor(layout.views(step)[name]).double().contiguous()
            if name in others:
                adam.step()
                continue
            momentum = 0.95 * momentum + gradient
            u, s, v = torch.linalg.svd((gradient + 0.95 * momentum).flatten(1), full_matrices=False)
            s = s / s.norm()
            for _ in range(4):
                s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
            direction = 0.2 * max(len(u), v.shape[1]) ** 0.5 * (u * s) @ v
            expected.copy_((1 - 2 * RATE) * expected - RATE * direction.view(found.shape))
        np.testing.assert_allclose(found, expected, atol=3e-6, err_msg=name)


def test_muon_leaves_a_matrix_with_no_gradient_to_its_decay(descend):
    optimizer, layout = muon_on({"first": ((8, 4), None)}, weights=1)
    descend(optimizer, np.zeros((2, layout.size), np.float32))
    assert optimizer.state.weights == pytest.approx((1 - 2 * RATE) ** 2)


@pytest.mark.parametrize("rule", ["adam", "muon", "sgd"])
def test_sparsity_shrinks_the_named_weights_after_each_step_and_stops_at_zero(rule, descend):
    layout = Layout()
    layout.add("plain", (16,))
    layout.add("sparse", (8, 4))
    arrays, graph = Block(optimizer_fields(SIZE)).arrays, Graph({}, layout, {"all": ("plain", "sparse")})
    descend(Optimizer(graph, arrays, Rule(rule, 1e-3, np.inf, 0, {"sparse": 0.2}), np.zeros(3)), gradients())
    expected = torch.zeros(SIZE)
    reference = (
        torch.optim.SGD([expected], RATE) if rule == "sgd" else torch.optim.Adam([expected], RATE, eps=1e-3)
    )
    for gradient in gradients():
        expected.grad = torch.tensor(gradient)
        reference.step()
        expected[16:] = expected[16:].sign() * (expected[16:].abs() - 0.2 * RATE).relu()
    np.testing.assert_allclose(arrays["weights"], expected, atol=2e-6)
    assert (arrays["weights"][16:] == 0).any()


def test_rmsprop_has_epsilon_inside_the_root(descend):
    arrays = Block(optimizer_fields(SIZE)).arrays
    descend(optimizer_on(arrays, "rmsprop", epsilon=0.16)[0], np.full((1, SIZE), 3, np.float32), rate=1.0)
    assert arrays["weights"] == pytest.approx(-3 / (0.01 * 9 + 0.16) ** 0.5)


@pytest.mark.parametrize("rule", ["adam", "rmsprop", "sgd"])
def test_weight_decay_shrinks_the_stepped_group_and_nothing_else(rule, descend):
    arrays = Block(optimizer_fields(SIZE)).arrays
    arrays["weights"][:] = 1
    descend(optimizer_on(arrays, rule, weight_decay=10)[0], np.zeros((5, SIZE), np.float32), "ends")
    np.testing.assert_allclose(arrays["weights"], np.repeat([0.9**5, 1, 0.9**5], SIZE // 3), rtol=1e-6)


def test_each_group_has_its_own_rate_and_period_and_a_target_follows_its_steps(descend):
    arrays, target = Block(optimizer_fields(SIZE)).arrays, np.zeros(SIZE, np.float32)
    optimizer, _ = optimizer_on(arrays)
    optimizer.configure({"ends": GroupOptions(lr_scale=3, period=4)}, TargetUpdate(target, 0.1))
    descend(optimizer, gradients())
    for place, (scale, period) in enumerate([(3, 4), (1, 1), (3, 4)]):
        own, expected = slice(16 * place, 16 * place + 16), torch.zeros(16, requires_grad=True)
        reference, following = torch.optim.Adam([expected], scale * RATE, eps=1e-5), torch.zeros(16)
        for gradient in gradients()[::period, own]:
            expected.grad = torch.tensor(gradient)
            reference.step()
            following = following.lerp(expected.detach(), 0.1)
        np.testing.assert_allclose(arrays["weights"][own], expected.detach(), atol=2e-6)
        np.testing.assert_allclose(target[own], following, atol=2e-6)


def test_two_writers_share_one_count_and_one_set_of_moments():
    alone, shared = Block(optimizer_fields(SIZE)).arrays, Block(optimizer_fields(SIZE, 2)).arrays
    for index, gradient in enumerate(gradients()):
        optimizer_on(alone)[0].apply(gradient, "all", RATE)
        optimizer_on(shared, slot=index % 2)[0].apply(gradient, "all", RATE)
    np.testing.assert_array_equal(shared["weights"], alone["weights"])
    assert shared["counts"].tolist() == [15, 15]


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_gradient_that_is_not_finite_is_refused_and_counted(poison, descend):
    block, poisoned = Block(optimizer_fields(SIZE)), gradients(1)
    optimizer, totals = optimizer_on(block.arrays)
    poisoned[0, 20] = poison
    descend(optimizer, poisoned)
    assert not block.bytes.any()
    assert totals.tolist() == [0, 0, 1]


def test_muon_gives_the_same_steps_when_threads_share_a_matrix():
    algo, model = pinned("dqn", optimizer="muon", minibatch=512, lr=1e-3), small(hidden=(64, 64, 64))
    found = []
    for cores in (1, 3):
        with mock.patch("sounder._training.planning.learner_cores", return_value=cores):
            found.append(weights(train(Walk, algo, 192, model=model).agent))
    np.testing.assert_allclose(*found, atol=2e-4)
    assert not np.array_equal(*found)  # The sums were rounded differently, so the work was shared.
