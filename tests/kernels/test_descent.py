import numpy as np
import pytest
import torch
from sounder._models.optimizer import Optimizer, optimizer_fields

from sounder._workers.block import Block

SIZE, RATE = 37, 0.01


def optimizer_on(arrays, rule="adam", epsilon=1e-5, max_norm=np.inf, slot=0):
    totals = np.zeros(3)
    return Optimizer(arrays, rule, epsilon, max_norm, totals, slot), totals


def gradients(count=30):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(count, SIZE)) * rng.uniform(0.01, 1, (count, 1))).astype(np.float32)


@pytest.mark.parametrize("max_norm", [np.inf, 2.0])
@pytest.mark.parametrize(
    ("rule", "epsilon", "make"),
    [
        ("adam", 1e-3, lambda weights: torch.optim.Adam(weights, RATE, eps=1e-3)),
        ("sgd", 1e-3, lambda weights: torch.optim.SGD(weights, RATE)),
        # PyTorch has epsilon outside the root, so the two agree only without it.
        ("rmsprop", 1e-30, lambda weights: torch.optim.RMSprop(weights, RATE, alpha=0.99, eps=0)),
    ],
)
def test_steps_equal_pytorchs(rule, epsilon, make, max_norm):
    arrays, expected = Block(optimizer_fields(SIZE)).arrays, torch.zeros(SIZE, requires_grad=True)
    (optimizer, totals), reference = optimizer_on(arrays, rule, epsilon, max_norm), make([expected])
    for gradient in gradients():
        optimizer.apply(gradient, RATE)
        expected.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_([expected], max_norm)
        reference.step()
    np.testing.assert_allclose(arrays["weights"], expected.detach(), atol=2e-6)
    np.testing.assert_allclose(totals, [30, np.linalg.norm(gradients(), axis=1).sum(), 0], rtol=1e-5)


def test_rmsprop_has_epsilon_inside_the_root():
    arrays = Block(optimizer_fields(1)).arrays
    optimizer_on(arrays, "rmsprop", epsilon=0.16)[0].apply(np.array([3], np.float32), 1.0)
    assert arrays["weights"][0] == pytest.approx(-3 / (0.01 * 9 + 0.16) ** 0.5)


def test_two_writers_share_one_count_and_one_set_of_moments():
    alone, shared = Block(optimizer_fields(SIZE)).arrays, Block(optimizer_fields(SIZE, 2)).arrays
    for index, gradient in enumerate(gradients()):
        optimizer_on(alone)[0].apply(gradient, RATE)
        optimizer_on(shared, slot=index % 2)[0].apply(gradient, RATE)
    np.testing.assert_array_equal(shared["weights"], alone["weights"])
    assert shared["counts"].tolist() == [15, 15]


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_gradient_that_is_not_finite_is_refused_and_counted(poison):
    block, gradient = Block(optimizer_fields(SIZE)), gradients(1)[0]
    optimizer, totals = optimizer_on(block.arrays)
    gradient[20] = poison
    optimizer.apply(gradient, RATE)
    assert not block.bytes.any()
    assert totals.tolist() == [0, 0, 1]
