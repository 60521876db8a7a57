"""The mathematics, against answers worked out another way."""

import itertools

import numpy as np
import pytest

from sounder import Permutation
from sounder._search.networks import PositionTable, SuccessorTable
from sounder._search.reinforce import Adam, Baseline, log_softmax, logit_gradient
from sounder._search.spaces import read_space

SPACES = [
    pytest.param([2, 3, 1], PositionTable, id="sizes"),
    pytest.param(Permutation(3), PositionTable, id="order-by-position"),
    pytest.param(Permutation(3), SuccessorTable, id="order-by-successor"),
]


def random_network(given, kind):
    space = read_space(given)
    network = kind(space)
    network.move(np.random.default_rng(0).normal(size=network.size))
    every = itertools.permutations(range(3)) if space.distinct else itertools.product(*map(range, given))
    return space, network, np.array(list(every))


def probabilities(space, network, rows):
    logs = log_softmax(network.forward(rows), space.allowed(rows))
    logs = np.broadcast_to(logs, (len(rows), *logs.shape[1:]))
    return np.exp(np.take_along_axis(logs, rows[..., None], axis=-1).sum(axis=(1, 2)))


def numerical_gradient(network, objective):
    slopes = []
    for step in 1e-6 * np.eye(network.size):
        network.move(step)
        above = objective()
        network.move(-2 * step)
        slopes.append((above - objective()) / 2e-6)
        network.move(step)
    return slopes


@pytest.mark.parametrize(("given", "kind"), SPACES)
def test_choices_are_drawn_with_the_probabilities_that_are_learnt_from(given, kind):
    space, network, every = random_network(given, kind)
    drawn = network.sample(np.random.default_rng(1).random((40_000, 3)))
    shares = [(drawn == row).all(axis=1).mean() for row in every]
    assert sum(shares) == pytest.approx(1)
    assert shares == pytest.approx(probabilities(space, network, every), abs=0.01)


@pytest.mark.parametrize("uniform", [0.0, np.nextafter(1, 0)])
@pytest.mark.parametrize(("given", "kind"), SPACES)
def test_the_ends_of_the_unit_interval_give_a_choice_in_the_space(given, kind, uniform):
    _, network, every = random_network(given, kind)
    assert network.sample(np.full((1, 3), uniform))[0].tolist() in every.tolist()


@pytest.mark.parametrize(("given", "kind"), SPACES)
def test_the_expected_gradient_is_that_of_the_expected_score(given, kind):
    space, network, every = random_network(given, kind)
    scores = np.random.default_rng(2).normal(size=len(every))
    # Weighting each possible choice by its probability turns the mean over a batch into an expectation.
    advantages = len(every) * probabilities(space, network, every) * scores
    gradient, _ = logit_gradient(network.forward(every), space.allowed(every), every, advantages, 0.0)
    found = network.backward(gradient)
    expected = numerical_gradient(network, lambda: probabilities(space, network, every) @ scores)
    assert found == pytest.approx(expected, abs=1e-7)


def test_the_entropy_and_its_gradient_are_those_of_the_whole_choice():
    space, network, every = random_network([2, 3, 1], PositionTable)

    def entropy():
        chances = probabilities(space, network, every)
        return -chances @ np.log(chances)

    gradient, found = logit_gradient(network.forward(every), space.exists, every, np.zeros(len(every)), 1.0)
    assert found == pytest.approx(entropy())
    assert network.backward(gradient) == pytest.approx(numerical_gradient(network, entropy), abs=1e-7)


def test_leave_one_out_compares_each_score_with_the_mean_of_the_others():
    excess = np.array([1 - (2 + 6) / 2, 2 - (1 + 6) / 2, 6 - (1 + 2) / 2])
    baseline = Baseline(moving=False)
    baseline.advantages(np.array([100.0, 200.0]))
    assert baseline.advantages(np.array([1.0, 2.0, 6.0])) == pytest.approx(excess / excess.std())


def test_the_moving_average_compares_with_earlier_batches():
    baseline = Baseline(moving=True)
    baseline.advantages(np.array([0.0, 2.0]))
    at_the_old_mean, above, far_above = baseline.advantages(np.array([1.0, 2.0, 4.0]))
    assert at_the_old_mean == 0
    assert far_above == pytest.approx(3 * above)
    assert above > 0


@pytest.mark.parametrize("moving", [False, True])
@pytest.mark.parametrize("score", [0.0, 0.1, np.nan])
def test_equal_scores_give_no_advantage(moving, score):
    baseline = Baseline(moving)
    for _ in range(3):
        assert baseline.advantages(np.full(7, score)).tolist() == [0] * 7


def test_a_failure_ranks_below_scores_that_are_all_alike():
    first, failed, last = Baseline(moving=False).advantages(np.array([5.0, np.nan, 5.0]))
    assert failed < 0 < first == last


def test_adam_is_pytorchs(torch):
    weights, adam, ours = torch.zeros(5, dtype=torch.float64), Adam(5), np.zeros(5)
    reference = torch.optim.Adam([weights], lr=1.0, betas=(0.5, 0.99), maximize=True)
    for step, gradient in enumerate(np.random.default_rng(0).normal(size=(6, 5)), 1):
        weights.grad = torch.tensor(gradient)
        reference.step()
        ours += adam.direction(gradient, step)
    assert ours == pytest.approx(weights.numpy())


def test_a_huge_penalty_teaches_what_a_failure_does():
    penalised, failed = (Baseline(False).advantages(np.array([3, 1, bad, 2])) for bad in (-1e9, np.nan))
    np.testing.assert_array_equal(penalised, failed)
    assert penalised[0] - penalised[1] > 1
