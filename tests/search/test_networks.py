"""The LSTM, and users' own modules."""

import numpy as np
import pytest

import sounder
from sounder import ConfigError, Controller, Permutation, SounderError

TARGET = np.array([1, 2, 0, 3, 1, 0])
SIZES = [2, 3, 4, 4, 2, 1]


def search(function, space, budget, **settings):
    return sounder.search(function, space, budget=budget, seed=0, progress=False, **settings)


def matches(choice):
    return (choice == TARGET).sum()


@pytest.fixture
def module(torch):
    """Makes a module that returns `finish` of its weights, which start at 0."""

    class Module(torch.nn.Module):
        def __init__(self, finish, shape=(6, 4)):
            super().__init__()
            self.weights, self.finish = torch.nn.Parameter(torch.zeros(shape)), finish

        def forward(self):
            return self.finish(self.weights)

    return Module


def test_the_lstm_learns_a_rule_between_neighbours_that_independent_logits_miss(torch):
    def links(choice):
        return (choice[1:] == (choice[:-1] + 1) % 4).sum()

    assert search(links, [4] * 30, 1000, network="lstm").best_score == 29
    assert search(links, [4] * 30, 1000).best_score < 29


def test_the_lstm_handles_ragged_sizes_and_orders(torch):
    assert matches(search(matches, SIZES, 300, network="lstm").mode) == 6
    result = search(lambda order: (order == np.arange(5)).sum(), Permutation(5), 300, network="lstm")
    assert result.mode.tolist() == [0, 1, 2, 3, 4]
    assert (np.sort(result.choices) == np.arange(5)).all()


def test_the_lstm_follows_its_seed_and_leaves_the_global_generator_alone(torch):
    before = torch.get_rng_state()
    first = search(matches, SIZES, 60, network="lstm")
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(1)
    with torch.no_grad():
        assert np.array_equal(search(matches, SIZES, 60, network="lstm").choices, first.choices)


@pytest.mark.parametrize(
    ("finish", "outputs"),
    [
        pytest.param(lambda table: table, None, id="table"),
        pytest.param(lambda table: table[None], "logits", id="batch-of-one"),
        pytest.param(lambda table: table.softmax(-1), "probs", id="probabilities"),
        pytest.param(
            lambda table: [row[:size] for row, size in zip(table, SIZES, strict=True)], None, id="list"
        ),
    ],
)
def test_a_module_that_is_a_table_of_logits_searches_as_the_default_does(module, finish, outputs):
    own = search(matches, SIZES, 200, network=module(finish), outputs=outputs, lr=0.1)
    assert np.array_equal(own.choices, search(matches, SIZES, 200, lr=0.1).choices)


@pytest.mark.parametrize("width", [4, 512])
def test_the_default_learning_rate_suits_small_and_large_modules(torch, width):
    nn, target = torch.nn, np.random.default_rng(0).integers(4, size=30)
    network = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Dropout(0.5), nn.Linear(width, 120))
    result = search(
        lambda choice: (choice == target).sum(), [4] * 30, 1500, network=network, inputs=np.ones(8)
    )
    assert result.best_score == 30
    assert network(torch.ones(8)).view(30, 4).argmax(-1).tolist() == target.tolist()


def test_a_modules_weights_are_its_own_until_the_first_update(torch):
    network = torch.nn.Linear(3, sum(SIZES))
    before = network.weight.clone()
    Controller(SIZES, network=network, inputs=torch.ones(3))
    assert torch.equal(network.weight, before)


def test_an_option_that_the_module_rules_out_is_never_chosen(torch, module):
    network = module(lambda table: table.masked_fill(torch.arange(4) == 1, -torch.inf))
    result = search(matches, [4] * 6, 400, network=network)
    assert not (np.array(result.choices) == 1).any()
    assert matches(result.mode) == 4


@pytest.mark.parametrize(
    ("finish", "outputs", "message"),
    [
        (lambda table: table.T, None, r"shape \[6, 4\] or \[24\].*not shape \[4, 6\]"),
        (lambda table: (table, None), None, "must return a tensor"),
        (lambda table: table.softmax(-1), None, "look like probabilities"),
        (lambda table: table, "probs", "not probabilities"),
        (lambda table: table.detach(), None, "does not depend on any weight"),
        (lambda table: table / 0, None, "returned NaN"),
    ],
)
def test_a_wrong_output_is_explained(module, finish, outputs, message):
    with pytest.raises(SounderError, match=message):
        Controller([4] * 6, network=module(finish), outputs=outputs)


def test_a_missing_input_or_a_class_is_explained(torch):
    with pytest.raises(ConfigError, match="could not be called with these inputs"):
        Controller([4], network=torch.nn.Linear(3, 4))
    with pytest.raises(ConfigError, match="Module instance"):
        Controller([4], network=torch.nn.Linear)
