"""Densities and losses against their literal forms in `torch.distributions`, in double precision."""

import dataclasses

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import distributions
from torch.distributions import Beta, Categorical, Normal, TransformedDistribution, kl_divergence
from toy_batches import assert_close, network_for, random_batch, random_weights

from sounder import Loss
from sounder._agent.runner import Runner
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.operations.rows import load
from sounder._kernels.sampling import DISTRIBUTIONS
from sounder._learning.objectives import Objectives, Tables
from sounder._models.distributions import policy_of
from sounder.learning import Steps

SIZES, CONTINUOUS = (4, 2, 2, 3), 2
LOGITS = sum(SIZES)


class Literal:
    """A row of `outputs` has the logits, the means and the log deviations."""

    def __init__(self, kind, outputs, masks):
        self.kind, self.masks = kind, masks
        logits, mean, log_std = outputs.split([LOGITS, CONTINUOUS, CONTINUOUS], dim=1)
        self.choices = [Categorical(logits=part) for part in logits.masked_fill(~masks, -1e9).split(SIZES, 1)]
        self.base = self.numbers = Normal(mean, log_std.exp())
        if kind == "squashed":
            self.numbers = TransformedDistribution(self.base, distributions.TanhTransform())
        elif kind == "beta":
            mode, concentration = (mean.tanh() + 1) / 2, 1 / self.base.variance
            self.base = Beta(1 + mode * concentration, 1 + (1 - mode) * concentration)
            self.numbers = TransformedDistribution(self.base, distributions.AffineTransform(-1, 2))

    def log_prob(self, actions):
        chosen = sum(part.log_prob(actions[:, k]) for k, part in enumerate(self.choices))
        return chosen + self.numbers.log_prob(actions[:, len(SIZES) :]).sum(1)

    def entropy(self):
        numbers = self.base.entropy() + np.log(2) * (self.kind == "beta")
        if self.kind == "squashed":  # Plus the mean log slope of tanh, as a sum over a fine grid.
            z = torch.linspace(-8, 8, 401, dtype=torch.float64)[:, None, None]
            slopes = -2 * (self.base.mean + self.base.stddev * z).cosh().log()
            numbers = numbers + ((-z * z / 2).softmax(0) * slopes).sum(0)
        return sum(part.entropy() for part in self.choices) + numbers.sum(1)

    def saturation(self):
        log_probs = torch.cat([part.logits for part in self.choices], 1)
        barrier = -(log_probs * self.masks).sum(1) / self.masks.sum(1)
        beyond = (self.base.mean.abs() - 1).relu() * (self.kind == "gaussian")
        return barrier + 20 * beyond.square().sum(1)

    def kl_from(self, old):
        return sum(map(kl_divergence, old.choices, self.choices)) + kl_divergence(old.base, self.base).sum(1)


class Case:
    """A batch, and new outputs and values for it that are read from tables, so that no network is in the way."""

    def __init__(self, kind, compiled):
        rng = np.random.default_rng(0)
        network = network_for(Box(-9, 9, (5,)), SIZES, CONTINUOUS, masks=True, hidden=(8,), distribution=kind)
        weights = random_weights(network, rng)
        network.graph.layout.views(weights)["log_std"][:] = -1.2, -0.3
        self.runner = Runner(network, weights, network.new_scaling(normalise=False), compiled)
        batch = random_batch(self.runner, 10, 6, rng)
        self.rows, self.arrays = batch.rows[:-1].ravel(), dict(self.runner.arguments(batch).arrays)
        for name in ("outputs", "values"):
            old = self.arrays[name]
            self.arrays[f"new_{name}"] = old + 0.15 * rng.standard_normal(old.shape, np.float32)
        self.inputs = {name: load(name, self.arrays[name].shape[1]) for name in ("new_outputs", "new_values")}
        heads = dict(zip(("outputs", "values"), self.inputs.values(), strict=True))
        self.runner.graph, self.batch = dataclasses.replace(network.graph, outputs=heads), batch
        self.steps, self.policy = (
            Steps(network.architecture, self.runner.graph),
            policy_of(network.architecture, heads["outputs"]),
        )
        self.outputs, self.values = (self.tensor(name).requires_grad_() for name in self.inputs)
        masks = self.tensor("masks").bool()
        self.new, self.old = Literal(kind, self.outputs, masks), Literal(kind, self.tensor("outputs"), masks)

    def tensor(self, name):
        return torch.tensor(self.arrays[name][self.rows], dtype=torch.float64).squeeze(1)

    def compute(self, value):
        self.arrays["found"] = np.zeros((len(self.rows), value.width), np.float32)
        self.runner.engine.forward((("found", value),), Arguments(self.arrays, 6), self.rows)
        return self.arrays["found"].squeeze()


@pytest.fixture(params=[True, False], ids=["compiled", "pytorch"])
def compiled(request):
    return request.param


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_log_probability_entropy_and_kl_equal_pytorchs(kind, compiled):
    case = Case(kind, compiled)
    actions, steps = case.tensor("actions"), case.steps
    with torch.no_grad():
        for found, expected in (
            (case.tensor("log_probs"), case.old.log_prob(actions)),
            (case.compute(steps.log_probs.value), case.new.log_prob(actions)),
            (case.compute(steps.entropy.value), case.new.entropy()),
            (case.compute(steps.policy.kl_from(steps.old_policy).value), case.new.kl_from(case.old)),
        ):
            np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 if kind == "gaussian" else 2e-4)


def squashed_draws(mean, log_std, noise):
    """Actions and their log densities."""
    network = network_for(Box(-1, 1, (1,)), (), continuous=1, distribution="squashed")
    engine = Runner(network, network.initial_weights(0), network.new_scaling(normalise=False)).engine
    arrays = {name: np.float32(noise)[:, None] for name in ("noise", "action", "density")}
    arrays["outputs"] = np.tile(np.float32([mean, log_std]), (len(noise), 1))
    drawn = policy_of(network.architecture, load("outputs", 2)).continuous.draw(load("noise"))
    engine.forward(
        tuple(zip(("action", "density"), drawn, strict=True)), Arguments(arrays, 1), np.arange(len(noise))
    )
    return arrays["action"][:, 0], arrays["density"][:, 0]


@pytest.mark.parametrize(("mean", "log_std"), [(0, 0), (0.7, -2), (-1.5, -0.5)])
def test_a_squashed_draw_has_the_density_of_its_closed_form_which_integrates_to_one(mean, log_std):
    actions, found = squashed_draws(mean, log_std, noise := np.linspace(-5, 5, 2001))
    points = mean + np.exp(log_std) * noise
    expected = -0.5 * noise**2 - log_std - 0.5 * np.log(2 * np.pi) + 2 * np.log(np.cosh(points))
    np.testing.assert_allclose([actions, found], [np.tanh(points), expected], atol=2e-5)
    assert np.trapezoid(np.exp(found), actions) == pytest.approx(1, abs=2e-3)


def test_that_density_does_not_overflow_at_the_bounds():
    _, found = squashed_draws(200, 0, [0])
    assert found[0] == pytest.approx(400 - 2 * np.log(2) - 0.5 * np.log(2 * np.pi))


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_the_moments_are_those_of_pytorchs_draws(kind):
    case = Case(kind, compiled=True)
    torch.manual_seed(0)
    draws, (mean, deviation) = case.new.numbers.sample((8000,)), case.policy.continuous.moments()
    np.testing.assert_allclose(case.compute(mean), draws.mean(0), atol=0.04)
    np.testing.assert_allclose(case.compute(deviation), draws.std(0), rtol=0.12)


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
@pytest.mark.parametrize(
    "loss",
    [
        Loss("likelihood", entropy=0.3, value=0.2),
        Loss("ratio", clip=0.2, entropy=0.1, saturation=0.4),
        Loss("ratio", kl=2.0, value=1.5),
        Loss(None, value=0.8),
    ],
    ids=["likelihood", "clipped", "penalised", "critic"],
)
def test_a_loss_its_statistics_and_its_gradient_are_the_papers(loss, kind, compiled):
    case = Case(kind, compiled)
    advantages, log_probs = case.tensor("advantages"), case.new.log_prob(case.tensor("actions"))
    ratios, kl = (log_probs - case.tensor("log_probs")).exp(), case.new.kl_from(case.old)
    expected = {"value_loss": (case.values - case.tensor("returns")) ** 2}
    total = loss.value * expected["value_loss"] + 0 * log_probs
    if loss.policy:
        surrogate = torch.minimum(
            ratios * advantages, ratios.clamp(1 - loss.clip, 1 + loss.clip) * advantages
        )
        expected["policy_loss"] = -(advantages * log_probs if loss.policy == "likelihood" else surrogate)
        expected["entropy"], expected["kl"] = case.new.entropy(), kl if loss.kl else ratios - 1 - ratios.log()
        expected["clip_fraction"] = ((ratios - 1).abs() > loss.clip).double()
        total = total + expected["policy_loss"] - loss.entropy * expected["entropy"] + loss.kl * kl
        total = total + loss.saturation * case.new.saturation()
    valid = case.tensor("valid").bool()
    total[valid].mean().backward()

    tables = Tables(Arguments(case.arrays, 6), case.batch)
    objective, names = Objectives(case.runner, None, print).of(loss, {}, tables)
    objective.inputs.update({f"slope of {name}": value for name, value in case.inputs.items()})
    case.arrays |= {f"slope of {name}": np.zeros_like(case.arrays[name]) for name in case.inputs}
    sums = np.zeros(2 + len(names))
    count = case.runner.engine.differentiate(objective, Arguments(case.arrays, 6), case.rows, 1, sums)

    assert count == valid.sum()
    for name, each in (expected | {"loss": total}).items():
        assert sums[1 + ("loss", *names).index(name)] / count == pytest.approx(
            each[valid].mean().item(), abs=2e-4
        ), name
    assert_close(case.tensor("slope of new_outputs").numpy(), case.outputs.grad.numpy(), tolerance=5e-4)
    assert_close(case.tensor("slope of new_values").numpy(), case.values.grad.numpy())


def test_action_values_are_the_mean_over_parts_and_the_best_is_legal():
    case = Case("gaussian", compiled=True)
    parts, actions = case.outputs[:, :LOGITS].detach().split(SIZES, 1), case.tensor("actions").long()
    chosen = [part.gather(1, actions[:, [k]])[:, 0] for k, part in enumerate(parts)]
    masks = case.tensor("masks").bool().split(SIZES, 1)
    best = [part.masked_fill(~mask, -np.inf).amax(1) for part, mask in zip(parts, masks, strict=True)]
    discrete = case.policy.discrete
    np.testing.assert_allclose(
        case.compute(discrete.q_value(case.steps.actions.value)), sum(chosen) / 4, atol=1e-6
    )
    np.testing.assert_allclose(case.compute(discrete.best_value()), sum(best) / 4, atol=1e-6)
