"""A running normaliser inside a module learns from what is collected, and every copy of the agent has it."""

import runpy

import numpy as np
import pytest
import torch
from torch import nn
from toy_modules import Small
from toy_numbers import CENTRE, Far
from toy_training import pinned, small, train

import sounder

SEEN = np.float32([101, -52])


class Counting(nn.Module):
    """Its buffers are changed in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        if self.training:
            self.update(x)
        return (x - self.mean).float()

    def update(self, x):
        self.count += len(x)
        self.mean += (x - self.mean).sum(0) / self.count


class Rebinding(Counting):
    """It has more digits, a count that is no tensor, and a mean that starts as one number."""

    def __init__(self):
        nn.Module.__init__(self)
        self.register_buffer("mean", torch.zeros((), dtype=torch.float64))
        self.count = 0

    def update(self, x):
        self.count += len(x)
        self.mean = self.mean + (x - self.mean).sum(0) / self.count


class InParameter(Counting):
    def __init__(self):
        nn.Module.__init__(self)
        self.mean, self.count = nn.Parameter(torch.zeros(2), requires_grad=False), 0


class InNumpy(nn.Module):
    class Moments:
        def __init__(self):
            self.total, self.count = np.zeros(2), 1e-9

    def __init__(self):
        super().__init__()
        self.moments = self.Moments()

    def forward(self, x):
        if self.training:
            self.moments.total += x.numpy().sum(0)
            self.moments.count += len(x)
        return x - self.mean

    @property
    def mean(self):
        return torch.tensor(self.moments.total / self.moments.count).float()


class InDicts(Counting):
    """It keeps a dict for each key of an observation."""

    mean = property(lambda self: self.by_key["place"]["total"] / self.by_key["place"]["count"])

    def __init__(self):
        nn.Module.__init__(self)
        self.by_key = {"place": {"total": torch.zeros(2), "count": torch.tensor(1e-9)}}

    def update(self, x):
        moments = self.by_key["place"]
        moments["total"] = moments["total"] + x.sum(0)
        moments["count"] += len(x)


class Always(Counting):
    def forward(self, x):
        self.update(x)
        return x - self.mean


class AlwaysRebinding(Rebinding):
    def forward(self, x):
        self.update(x)
        return (x - self.mean).float()


class BatchNorm(nn.BatchNorm1d):
    mean = property(lambda self: self.running_mean)

    def __init__(self):
        super().__init__(2)


def with_normaliser(kind):
    class Network(Small):
        def __init__(self, *spaces):
            super().__init__(*spaces)
            self.normaliser = kind()

        def read(self, x):
            return super().read(self.normaliser(x))

    return Network


def run_with(model, algo="ppo", steps=256, **options):
    return train(Far, pinned(algo, normalize_observations=False), steps, model=model, **options)


def assert_learnt(agent):
    chances = agent.probabilities(SEEN)
    np.testing.assert_allclose(agent.module.normaliser.mean, CENTRE, atol=0.5)
    np.testing.assert_allclose(agent.probabilities(SEEN), chances, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [Counting, Rebinding, InParameter, InDicts, BatchNorm, InNumpy, Always, AlwaysRebinding]
)
def test_every_kind_learns_and_is_saved_and_the_first_ratio_is_one(kind, tmp_path):
    model, compiles = with_normaliser(kind), kind not in (InNumpy, Always, AlwaysRebinding)
    run = run_with(model, out=tmp_path, compiled=compiles or None)
    assert max(row["first_ratio_error"] for row in run.metrics) < 1e-4
    assert "inactive_layers" not in [finding.code for finding in run.findings]
    loaded = sounder.load(tmp_path, model=None if compiles else model)
    np.testing.assert_allclose(loaded.probabilities(SEEN), run.agent.probabilities(SEEN), atol=1e-6)
    torch.testing.assert_close(loaded.state_dict(), run.agent.state_dict())
    assert_learnt(run.agent)
    assert_learnt(sounder.load(tmp_path, model=model))


@pytest.mark.parametrize("algo", ["a3c", "dppo", "impala", "dqn"])
def test_it_learns_under_every_scheme(algo):
    assert_learnt(run_with(with_normaliser(Counting), algo).agent)


def test_workers_and_both_engines_have_the_same_statistics():
    model = with_normaliser(Counting)
    run = run_with(model, step_timeout=600)  # That gives the one worker a process of its own.
    assert max(row["first_ratio_error"] for row in run.metrics) < 1e-4
    assert run.agent.state_dict()["normaliser.count"] == 256
    wanted = run_with(model, compiled=False).agent.state_dict()
    torch.testing.assert_close(run.agent.state_dict(), wanted, atol=1e-3, rtol=1e-3)


def test_a_resumed_run_goes_on_counting_and_a_copy_does_not(tmp_path):
    model, agents = with_normaliser(Counting), []
    run_with(model, out=tmp_path, on_update=lambda update: agents.append(update.agent))
    assert [agent.state_dict()["normaliser.count"] for agent in agents] == [64, 128, 192, 256]
    with pytest.raises(sounder.ConfigError, match="Name that again"):
        run_with(None, init=tmp_path)
    run = sounder.resume(tmp_path, env=Far, model=model, on_update=id, steps=384, progress=False)
    assert run.agent.state_dict()["normaliser.count"] == 384


def test_an_export_has_the_statistics(tmp_path):
    model = small(encoder=lambda space: nn.Sequential(Counting(), nn.Linear(2, 4)))
    agent = run_with(model, steps=64).agent
    exported = runpy.run_path(agent.export(tmp_path / "policy.py"))["Policy"]()
    seen = CENTRE + 5 * np.random.default_rng(0).standard_normal((40, 2), np.float32)
    actions = [agent.act(each) for each in seen]
    assert len(set(actions)) == 2
    assert [exported.act(each) for each in seen] == actions


@pytest.mark.parametrize("freeze", [nn.Module.eval, lambda layer: layer.running_mean.fill_(1)])
def test_a_layer_that_was_frozen_or_pretrained_stays(freeze):
    def frozen():
        freeze(layer := BatchNorm())
        return layer

    assert run_with(with_normaliser(frozen)).agent.state_dict()["normaliser.num_batches_tracked"] == 0


def test_a_batch_norm_after_a_layer_that_learns_stays_and_is_named():
    run = run_with(with_normaliser(lambda: nn.Sequential(nn.Linear(2, 2), BatchNorm())))
    assert run.agent.state_dict()["normaliser.1.num_batches_tracked"] == 0
    assert "normaliser.1 (BatchNorm)" in str(run.findings)


def test_a_buffer_that_starts_as_none_is_reported():
    class Unset(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", None)

        def forward(self, x):
            if self.training:
                self.mean = x.mean(0)
            return x if self.mean is None else x - self.mean

    assert "normaliser.mean" in str(run_with(with_normaliser(Unset), steps=64).findings)
