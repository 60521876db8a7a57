"""What a module does only on observations that come late in an episode."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from toy_modules import Small
from toy_numbers import Late
from toy_training import pinned, train

import sounder
from sounder._compiler.tracing.rules.table import RULES


def reading(function):
    class Network(Small):
        def read(self, x):
            return super().read(function(x).float().reshape(-1, 1))

    return Network


def run_on(number, model, steps=128, when=10, **options):
    algo = pinned("ppo", normalize_observations=False)
    return train(lambda: Late(number, when), algo, steps, model=model, **options)


def assert_is_its_module(agent, number):
    chances = agent.probabilities([number])
    wanted = agent.module(torch.tensor([[float(number)]]))[0].softmax(1)[0].detach()
    np.testing.assert_allclose(chances, wanted, atol=1e-5)


def cropped(x):
    world = torch.arange(16.0).reshape(1, 1, 4, 4).expand(len(x), -1, -1, -1) / 8
    return F.grid_sample(world, (x - 0.6).expand(-1, 2)[:, None, None], align_corners=True)


FUNCTIONS = {
    "floor division": (lambda x: x // 0.1 - 9, 1, True),
    "small hash": (lambda x: x.long() * 7 % 4, 42411, True),
    "logarithm": (lambda x: (x + 1).log2().long() == 13, 8191, True),
    "large hash": (lambda x: x.long() * 4099 % 4, 42411, False),
    "large constant": (lambda x: (x > 0).long() + 2**24 + 1 == 2**24 + 2, 1, False),
    "wrapping bytes": (lambda x: ((x < 1).byte() - 1) / 255, 1, False),
    "float64": (lambda x: x.double() + 1e9 - 1e9, 1, False),
    "crop": (cropped, 1.2, None),
    "pool's indices": (
        lambda x: F.max_pool1d(F.pad(x, (1, 0))[:, None], 2, return_indices=True)[1],
        1,
        False,
    ),
    "cast inside a sum": (lambda x: x.expand(-1, 2).sum(1, dtype=torch.long), 0.7, False),
    "new tensor": (lambda x: x.new_tensor([row[0] for row in x]), 1, False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_nothing_is_frozen_or_rounded_even_if_training_never_shows_it(name, caplog):
    function, number, compiles = FUNCTIONS[name]
    assert_is_its_module(run_on(0, reading(function), 64).agent, number)
    assert compiles in (None, "Not compiled" not in caplog.text)


TABLE = torch.arange(6.0).reshape(2, 3)
INDICES = {
    "one hot": (lambda i: F.one_hot(i, 3).sum(2), 3),
    "hidden by a comparison": (lambda i: F.embedding(i, TABLE)[..., 0] > 1, 2),
    "into the next row": (lambda i: TABLE[0 * i, i], 3),
    "negative": (lambda i: TABLE[0].index_select(0, i[:, 0]), -1),
    "scatter": (lambda i: torch.zeros(len(i), 3).scatter(1, i, 1.0)[:, 0], 3),
    "division by zero": (lambda i: 6 % (i.clamp(0, 1) - 1), 1),
}


@pytest.mark.parametrize("name", INDICES)
def test_an_index_out_of_range_is_an_error(name):
    function, number = INDICES[name]
    agent = run_on(0, reading(lambda x: function(x.long())), 64, compiled=True).agent
    with pytest.raises(sounder.SounderError, match="not finite"):
        agent.act([number])


def test_so_it_is_in_an_extra_loss():
    def extra_loss(context):
        return (F.one_hot(context.observations.long(), 3)[:, 0, 0] * context.values).mean()

    with pytest.raises(RuntimeError, match="Class values"):
        run_on(3, Small, 256, extra_loss=extra_loss)


@pytest.fixture
def wrong_rule(monkeypatch):
    """A fault in the compiler, which shows on any observation but zero."""
    monkeypatch.setitem(RULES, "sin", RULES["tanh"])


@pytest.mark.slow
@pytest.mark.usefixtures("wrong_rule")
def test_a_graph_that_differs_in_play_is_given_up_for_good(caplog, tmp_path):
    model = reading(torch.sin)
    run = run_on(3, model, 256, when=30, out=tmp_path)
    assert "No longer compiled: your network gives other numbers" in caplog.text
    for agent in (run.agent, sounder.load(tmp_path, model=model)):
        assert_is_its_module(agent, 3)
    with pytest.raises(sounder.ConfigError, match="Name that again"):
        sounder.load(tmp_path)


@pytest.mark.usefixtures("wrong_rule")
@pytest.mark.slow
def test_workers_give_it_up_too_at_a_checkpoint(caplog, tmp_path):
    run = run_on(3, reading(torch.sin), 320, step_timeout=600, out=tmp_path, checkpoint_seconds=1e-9)
    errors = [row["first_ratio_error"] for row in run.metrics]
    assert "No longer compiled" in caplog.text
    assert len(errors) == 5
    assert max(errors) < 1e-4


@pytest.mark.usefixtures("wrong_rule")
def test_so_is_an_extra_loss(caplog):
    run_on(3, Small, extra_loss=lambda context: (context.observations[:, 0].sin() * context.values).mean())
    assert "No longer compiled: extra_loss gives other numbers" in caplog.text


def test_a_setting_that_changes_only_in_workers_is_named():
    settings = {"scale": 1.0, "steps": 0}

    class Cooling(Late):
        def step(self, action):
            settings.update(scale=1 / (1 + self.time // 20), steps=self.time)
            return super().step(action)

    with pytest.raises(
        sounder.ConfigError, match="reads scale of settings, which has changed inside a worker"
    ):
        train(Cooling, steps=320, step_timeout=600, model=reading(lambda x: x * settings["scale"]))
