"""Draws of actions. Their densities are in tests/networks/test_losses.py."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Beta, Normal

from sounder._kernels.sampling import DISTRIBUTIONS, GREEDY, SAMPLE, Choices, choose
from sounder._specs.actions import ActionLayout

LAYOUT = ActionLayout(spaces.Tuple([spaces.Discrete(4), spaces.Discrete(2), spaces.Box(0, 10, (2,))]))
OUTPUTS = np.float32([1, 5, -1, 0, 0.3, -0.3, 0.2, -0.1, -1, 0])
"""Six logits, two means, two log deviations."""
MASK = np.array([1, 0, 1, 1, 1, 1], bool)
DRAWS = 40_000


def draw(epsilon, outputs=OUTPUTS, mask=MASK, rows=DRAWS, distribution="gaussian"):
    actions, env_actions = np.zeros((rows, 4), "f"), np.zeros((rows, 2), "f")
    streams = np.random.default_rng(0).integers(2**30, size=rows, dtype="u8")
    tables = np.zeros((rows, 1), "f"), np.tile(mask, (rows, 1)), np.tile(outputs, (rows, 1)), actions
    kind = DISTRIBUTIONS.index(distribution)
    choices = Choices(LAYOUT.sizes, LAYOUT.bounds, kind, *tables, np.ones(rows, bool))
    failed = choose(choices, 0, streams, epsilon, env_actions)
    return actions, env_actions, failed


def frequencies(column, options):
    return np.bincount(column.astype(int), minlength=options) / len(column)


def test_draws_follow_the_policy_and_are_independent():
    actions, env_actions, failed = draw(SAMPLE)
    first, second = np.split(np.exp(OUTPUTS[:6]) * MASK, [4])
    assert failed == -1
    assert not (actions[:, 0] == 1).any()
    np.testing.assert_allclose(frequencies(actions[:, 0], 4), first / first.sum(), atol=0.01)
    np.testing.assert_allclose(frequencies(actions[:, 1], 2), second / second.sum(), atol=0.01)
    noise = (actions[:, 2:] - OUTPUTS[6:8]) / np.exp(OUTPUTS[8:])
    below = (noise[:, :, None] < [-2, -1, 0, 1, 2]).mean(0)
    np.testing.assert_allclose(below, [[0.0228, 0.1587, 0.5, 0.8413, 0.9772]] * 2, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(actions.T), np.eye(4), atol=0.02)
    np.testing.assert_allclose(env_actions, (5 + 5 * actions[:, 2:]).clip(0, 10), atol=1e-5)


@pytest.mark.parametrize("distribution", ["squashed", "beta"])
def test_bounded_draws_follow_pytorchs(distribution):
    torch.manual_seed(0)
    mean, deviation = torch.tensor(OUTPUTS[6:8]), torch.tensor(OUTPUTS[8:]).exp()
    if distribution == "squashed":
        expected = Normal(mean, deviation).sample((DRAWS,)).tanh()
    else:
        mode = (mean.tanh() + 1) / 2
        expected = 2 * Beta(1 + mode / deviation**2, 1 + (1 - mode) / deviation**2).sample((DRAWS,)) - 1
    actions, env_actions, _ = draw(SAMPLE, distribution=distribution)
    shares = np.linspace(0.05, 0.95, 7)
    below = (actions[:, 2:] < np.quantile(expected, shares, axis=0)[:, None]).mean(1)
    np.testing.assert_allclose(below.T, [shares] * 2, atol=0.015)
    np.testing.assert_allclose(env_actions, 5 + 5 * actions[:, 2:], atol=1e-5)
    np.testing.assert_allclose(
        draw(GREEDY, rows=1, distribution=distribution)[0][0, 2:], mean.tanh(), rtol=1e-6
    )


@pytest.mark.parametrize("distribution", ["squashed", "beta"])
@pytest.mark.parametrize("epsilon", [SAMPLE, GREEDY])
def test_a_bounded_draw_never_touches_its_bounds(distribution, epsilon):
    outputs = np.float32([*OUTPUTS[:6], 500, -500, -12, -12])
    actions, _, failed = draw(epsilon, outputs, rows=100, distribution=distribution)
    assert failed == -1
    assert (np.abs(actions[:, 2:]) < 1).all()
    np.testing.assert_allclose(actions[:, 2:], [[1, -1]] * 100, atol=1e-5)


def test_greedy_takes_the_best_legal_action_and_the_mean():
    actions, env_actions, _ = draw(GREEDY, rows=1)
    np.testing.assert_allclose(actions[0], [0, 0, 0.2, -0.1])
    np.testing.assert_allclose(env_actions[0], [6, 4.5])


def test_epsilon_explores_evenly_among_legal_actions():
    np.testing.assert_allclose(frequencies(draw(0.3)[0][:, 0], 4), [0.8, 0, 0.1, 0.1], atol=0.01)


@pytest.mark.parametrize("epsilon", [SAMPLE, GREEDY, 1.0])
def test_a_row_that_cannot_act_is_reported(epsilon):
    assert draw(epsilon, mask=np.arange(6) < 4, rows=1)[2] == 0
    assert draw(epsilon, outputs=OUTPUTS * np.float32(np.nan), rows=1)[2] == 0


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("epsilon", [SAMPLE, GREEDY])
def test_a_mean_that_is_not_a_number_is_reported(distribution, epsilon):
    outputs = np.float32([*OUTPUTS[:6], np.nan, 0, 0, 0])
    assert draw(epsilon, outputs, rows=1, distribution=distribution)[2] == 0
