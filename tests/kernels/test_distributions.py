import numpy as np
import pytest
import torch
from gymnasium import spaces
from sounder._kernels.distributions import choose, score
from sounder._kernels.records import Samples
from sounder._models.autograd_loss import Distribution
from sounder._models.network import GREEDY, SAMPLE
from torch.distributions import Categorical, Normal, kl_divergence

from sounder._envs.actions import ActionLayout

LAYOUT = ActionLayout(spaces.Tuple([spaces.Discrete(4), spaces.Discrete(2), spaces.Box(0, 10, (2,))]))
OUTPUTS = np.float32([1, 5, -1, 0, 0.3, -0.3, 0.2, -0.1, -1, 0])
"""Six logits, two means, two log deviations."""
MASK = np.array([1, 0, 1, 1, 1, 1], bool)
DRAWS = 40_000


def draw(epsilon, outputs=OUTPUTS, mask=MASK, rows=DRAWS):
    actions, commands = np.zeros((rows, 4), "f"), np.zeros((rows, 2), "f")
    streams = np.random.default_rng(0).integers(2**30, size=rows, dtype="u8")
    masks, outputs, unread = np.tile(mask, (rows, 1)), np.tile(outputs, (rows, 1)), [np.zeros(0, "f")] * 3
    samples = Samples(LAYOUT.sizes, masks, actions, outputs, *unread, np.ones(rows, bool))
    failed = choose(np.zeros((rows, 1), "f"), samples, 0, LAYOUT.bounds, streams, epsilon, commands)
    return actions, commands, failed


def frequencies(column, options):
    return np.bincount(column.astype(int), minlength=options) / len(column)


def pytorchs(outputs, masks):
    logits = outputs[:, :6].masked_fill(~masks, -torch.inf)
    normal = torch.distributions.Independent(Normal(outputs[:, 6:8], outputs[:, 8:].exp()), 1)
    return Categorical(logits=logits[:, :4]), Categorical(logits=logits[:, 4:]), normal


def test_log_probability_entropy_and_kl_equal_pytorchs():
    rng = np.random.default_rng(0)
    new, old = torch.tensor(rng.normal(size=(2, 50, 10)), dtype=torch.float32)
    masks, actions = torch.tensor(np.tile(MASK, (50, 1))), torch.tensor(draw(SAMPLE, rows=50)[0])
    parts, ours = pytorchs(new, masks), Distribution(LAYOUT, new, masks)
    expected = sum(
        map(lambda part, a: part.log_prob(a), parts, (actions[:, 0], actions[:, 1], actions[:, 2:]))
    )
    compiled = np.zeros(50, "f")
    score(new.numpy(), masks.numpy(), LAYOUT.sizes, actions.numpy(), compiled)
    np.testing.assert_allclose(compiled, expected, rtol=1e-5)
    torch.testing.assert_close(ours.log_prob(actions), expected)
    torch.testing.assert_close(ours.entropy(), sum(part.entropy() for part in parts))
    kl = sum(map(kl_divergence, pytorchs(old, masks), parts))
    torch.testing.assert_close(ours.kl_from(Distribution(LAYOUT, old, masks)), kl, rtol=1e-4, atol=1e-5)


def test_draws_follow_the_policy_and_are_independent():
    actions, commands, failed = draw(SAMPLE)
    first, second, _ = pytorchs(torch.tensor(OUTPUTS)[None], torch.tensor(MASK)[None])
    assert failed == -1
    assert not (actions[:, 0] == 1).any()
    np.testing.assert_allclose(frequencies(actions[:, 0], 4), first.probs[0], atol=0.01)
    np.testing.assert_allclose(frequencies(actions[:, 1], 2), second.probs[0], atol=0.01)
    noise = (actions[:, 2:] - OUTPUTS[6:8]) / np.exp(OUTPUTS[8:])
    below = (noise[:, :, None] < [-2, -1, 0, 1, 2]).mean(0)
    np.testing.assert_allclose(below, [[0.0228, 0.1587, 0.5, 0.8413, 0.9772]] * 2, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(actions.T), np.eye(4), atol=0.02)
    np.testing.assert_allclose(commands, (5 + 5 * actions[:, 2:]).clip(0, 10), atol=1e-5)


def test_greedy_takes_the_best_legal_action_and_the_mean():
    actions, commands, _ = draw(GREEDY, rows=1)
    np.testing.assert_allclose(actions[0], [0, 0, 0.2, -0.1])
    np.testing.assert_allclose(commands[0], [6, 4.5])


def test_epsilon_explores_evenly_among_legal_actions():
    np.testing.assert_allclose(frequencies(draw(0.3)[0][:, 0], 4), [0.8, 0, 0.1, 0.1], atol=0.01)


@pytest.mark.parametrize("epsilon", [SAMPLE, GREEDY, 1.0])
def test_a_row_that_cannot_act_is_reported(epsilon):
    assert draw(epsilon, mask=np.arange(6) < 4, rows=1)[2] == 0
    assert draw(epsilon, outputs=OUTPUTS * np.float32(np.nan), rows=1)[2] == 0
