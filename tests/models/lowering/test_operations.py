"""One expression at a time, against PyTorch. `x` is `[batch, 4, 6]`, and `w` a parameter of `[4, 6]`."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium.spaces import Box, Discrete
from torch import nn
from toy_batches import assert_close

from sounder import Model
from sounder._agent.lowering import example_batch, lowered_network
from sounder._agent.runner import Runner
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.objective import Objective
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.rows import load
from sounder._models.architecture import architecture_for
from sounder._specs import structure
from sounder._specs.interface import Interface

MASK = torch.tensor([True, False, True, True, False, True])


def assigned(x, w):
    y = torch.ones(len(x), 5, 6)
    y[:, 1:] = x
    y[:, 2, ::2] *= w[0, :3]
    y[:, [0, 3]] = x[:, :2].exp()
    y[y > 1.5] = 0.25
    y[:, 0].zero_()
    y[:, 4, 0].fill_(3)
    return y.clamp_(max=1).add_(1, alpha=2)


def without_gradient(x, w):
    with torch.no_grad():
        scale = x.abs().amax(2, keepdim=True)
    return x / scale + (x * w).detach() + w.data * x


def one_by_one(x, w):
    return torch.stack([(sample @ w.T).tanh() for sample in x])


def frames(x):
    return x.reshape(-1, 2, 3, 4).repeat(1, 1, 2, 2).cumsum(3).cumsum(2)


def place(x):
    return x[:, :, 0].argmax(1)


EXPRESSIONS = {
    "trigonometry": lambda x, w: (
        x.sin() + x.cos() + (x / 4).tan() + x.atan() + torch.atan2(x, w) + torch.atan2(w, x)
    ),
    "inverses": lambda x, w: (
        (x / 9).asin() + (x / 9).acos() + (x / 9).atanh() + x.asinh() + x.sinh() + x.cosh()
    ),
    "logarithms": lambda x, w: (
        x.abs().log() + x.abs().log2() + x.abs().log10() + x.exp2() + x.expm1() + x.erf()
    ),
    "powers": lambda x, w: (
        x**2 + x**3 + x.abs() ** 0.5 + (1 + x * x) ** -2 + x.abs() ** 1.7 + 2**x + (1 + x * x) ** w
    ),
    "rounding": lambda x, w: (
        x * (x.floor() + x.ceil() + x.round() + x.trunc() + x.long() + x.sign()) + x % 0.7 + x.fmod(0.3)
    ),
    "division": lambda x, w: (
        x * (x.detach() // 0.3 + torch.div(x, 0.3, rounding_mode="trunc")) + 1 / (2 + x * x) - (3 - x)
    ),
    "logic": lambda x, w: x * (((x > 0) & (x <= w)) | ~(x >= -1) ^ (x != 2)) + x * (x.bool() + (x < 0)),
    "choices": lambda x, w: (
        torch.where(x > w, x, -w) + x.clamp(w, w + 1) + x.clamp_min(0) + torch.max(x, w) + x.lerp(w, 0.3)
    ),
    "activations": lambda x, w: sum(
        f(3 * x)
        for f in (
            F.relu6,
            F.selu,
            F.celu,
            F.mish,
            F.hardswish,
            F.hardsigmoid,
            F.softsign,
            F.logsigmoid,
            F.softshrink,
            F.tanhshrink,
            F.hardtanh,
        )
    ),
    "huge inputs": lambda x, w: sum(
        f(300 * x) for f in (F.softplus, F.mish, F.logsigmoid, F.selu, F.silu, F.gelu)
    ),
    "gates": lambda x, w: F.glu(x) + F.prelu(x, w[:, 0])[..., :3] + F.gelu(x, approximate="tanh")[..., 3:],
    "not a number": lambda x, w: (
        x * torch.nan_to_num(x.detach().log(), nan=2.0) + x * x.detach().sqrt().isnan()
    ),
    "sums": lambda x, w: (
        x.sum(1, keepdim=True) + x.mean((1, 2), keepdim=True) + x.cumsum(1) + x.prod(2, keepdim=True)
    ),
    "spreads": lambda x, w: (
        x.var(1)
        + x.std(1, unbiased=False)
        + x.norm(dim=1)
        + x.norm(1, dim=1)
        + x.norm(3, dim=1)
        + torch.std_mean(x, 1)[0]
    ),
    "zero length": lambda x, w: (
        F.normalize(x.relu()[..., :1], dim=2) + x.relu()[..., :2].norm(dim=2, keepdim=True)
    ),
    "extremes": lambda x, w: (
        x.amax(1) + x.amin(1) + x.max(1).values + x.min(1)[0] * x.argmin(1) + x.logsumexp(1)
    ),
    "ties": lambda x, w: (x.round() + x - x.detach()).max(2)[0] + (x.round() + x - x.detach()).amax(2),
    "any and all": lambda x, w: x * (x > 1).any(2, keepdim=True) + x * (x > -1).all(1, keepdim=True),
    "softmax": lambda x, w: x.softmax(1) + x.log_softmax(2) + x.masked_fill(~MASK, -math.inf).softmax(2),
    "sorting": lambda x, w: (
        x.sort(2)[0][..., :2]
        + x.topk(2)[0] * x.topk(2, largest=False)[1]
        + x.sort(dim=1, descending=True)[0][..., :2]
    ),
    "norms": lambda x, w: (
        F.layer_norm(x, (4, 6), w, -w)
        + F.rms_norm(x, (6,), w[0], 1e-6)
        + F.group_norm(x, 2)
        + F.instance_norm(x, weight=w[:, 0])
    ),
    "movement": lambda x, w: (
        x.flip(1)
        + x.roll(2, 2)
        + x.tril()
        + x.transpose(1, 2).reshape(-1, 4, 6)
        + x[:, [3, 3, 0, 1]]
        + x[..., :2].repeat_interleave(3, 2)
    ),
    "padding": lambda x, w: (
        sum(F.pad(x, (1, 2), mode) for mode in ("reflect", "replicate", "circular"))
        + F.pad(x, (3, 0), value=2.5)
    ),
    "fixed mask": lambda x, w: x[:, :, MASK] + torch.diag_embed(x[:, :, 0]) + x.unfold(2, 4, 2)[:, :, 1],
    "assignment": assigned,
    "no gradient": without_gradient,
    "a loop over the batch": one_by_one,
    "batch last": lambda x, w: (w @ x.permute(2, 1, 0).reshape(6, -1)).relu().reshape(16, -1).T,
    "products": lambda x, w: (
        x @ x.mT + w @ x.mT + (x @ w[0])[..., None] + torch.einsum("bij,ij,k->bik", x, w, w[:, 0])
    ),
    "ensemble": lambda x, w: torch.baddbmm(
        w[:, None, :2], x.transpose(0, 1), w[..., None].expand(4, 6, 2)
    ).transpose(0, 1),
    "bilinear": lambda x, w: F.bilinear(x[:, 0, :2], x[:, 1, :3], w.reshape(4, 2, 3), w[:, 0]),
    "distances": lambda x, w: (
        F.cosine_similarity(x, w[None], dim=2)
        + F.pairwise_distance(x, w)
        + F.smooth_l1_loss(x, w.expand_as(x), reduction="none").sum(2)
    ),
    "all distances": lambda x, w: torch.cdist(x, w[None]) + torch.cdist(x, x, p=1),
    "cross product": lambda x, w: torch.linalg.cross(x[..., :3], x[..., 3:]),
    "gather": lambda x, w: (
        x.gather(2, x.argmax(2, keepdim=True)) + x.gather(1, place(x)[:, None, None].expand(-1, 4, 1))
    ),
    "rows by index": lambda x, w: (
        x[torch.arange(len(x)), place(x)] + w[place(x)] + w[place(x) - 4] + w.index_select(0, place(x))
    ),
    "two indices": lambda x, w: (
        w[place(x), x[:, 0].argmax(1)][:, None] + w[:, place(x)].T + x[torch.arange(len(x)), :, place(x)]
    ),
    "embedding": lambda x, w: (
        F.embedding(x[..., :4].argmax(2), w, padding_idx=1) + F.embedding(torch.arange(4), w)
    ),
    "one hot": lambda x, w: (
        x * F.one_hot(x.argmax(2), 6) + torch.zeros_like(x).scatter(2, x.topk(2)[1], x[..., :2])
    ),
    "scatter and reduce": lambda x, w: sum(
        x.scatter_reduce(1, index, (x * w)[:, :3], how, include_self=own)
        for index in (x[:, :3, :4].argmax(2, keepdim=True).expand(-1, -1, 6), x.argsort(1)[:, :3] // 2)
        for how, own in (("sum", False), ("mean", True), ("mean", False), ("amax", True), ("amin", False))
    ),
    "scatter": lambda x, w: (
        x.scatter_add(1, x.argmax(1, keepdim=True), (x * w)[:, :1])
        + x.index_add(1, torch.tensor([0, 0]), x[:, 2:])
    ),
    "convolution": lambda x, w: F.conv2d(frames(x), w.reshape(2, 2, 2, 3), w[0, :2], (2, 1), (1, 2), (1, 2)),
    "groups": lambda x, w: F.conv2d(frames(x), w.reshape(4, 1, 2, 3), groups=2, padding=1),
    "transposed": lambda x, w: F.conv_transpose2d(frames(x), w.reshape(2, 3, 2, 2), w[0, :3], 2, 1, 1),
    "several frames": lambda x, w: F.conv1d(x.reshape(-1, 2, 6), w.reshape(4, 2, 3), padding="same").reshape(
        len(x), -1
    ),
    "max pooling": lambda x, w: (
        F.max_pool2d(frames(x), 3, 2, 1)
        + F.max_pool2d(frames(x), (3, 2), 2, ceil_mode=True)
        + F.adaptive_max_pool2d(frames(x), (3, 4))
    ),
    "mean pooling": lambda x, w: (
        F.avg_pool2d(frames(x), 3, 2, 1, count_include_pad=False) + F.adaptive_avg_pool2d(frames(x), (3, 4))
    ),
    "pooling in a line": lambda x, w: F.max_pool1d(x, 2) + F.avg_pool1d(x, 2) + F.adaptive_avg_pool1d(x, 3),
    "resampling": lambda x, w: sum(
        F.interpolate(frames(x), (7, 9), mode=mode) for mode in ("nearest", "bilinear", "bicubic")
    ),
    "patches": lambda x, w: torch.cat(
        [F.unfold(frames(x), 3, padding=1).flatten(1), F.pixel_unshuffle(frames(x), 2).flatten(1)], 1
    ),
    "all masked": lambda x, w: F.scaled_dot_product_attention(x, x, x, (x[..., :1] > 0).expand(-1, 4, 4)),
    "distributions": lambda x, w: (
        torch.distributions.Categorical(logits=x).entropy()
        + torch.distributions.Normal(x, w.exp()).log_prob(w).sum(2)
    ),
}


def network_of(expression):
    class Encoder(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.w, self.gain = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.ones(4, 6))

        def forward(self, x):
            return expression(x * self.gain, self.w).flatten(1)

    interface = Interface(*map(structure.describe, (Box(-2, 2, (4, 6)), Discrete(2))))
    return lowered_network(architecture_for(interface, Model(encoder=Encoder, hidden=())))


@pytest.mark.slow
@pytest.mark.usefixtures("unfused")
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_has_pytorchs_values_and_gradients(name):
    network = network_of(EXPRESSIONS[name])
    assert network.refusal is None
    batch, weights, width = (
        example_batch(network, 1, 7),
        network.initial_weights(0),
        network.graph.outputs["encoded"].width,
    )
    slopes, results = np.random.default_rng(0).standard_normal((7, width), np.float32), []
    for compiled in (True, False):
        runner = Runner(network, weights, network.new_scaling(normalise=False), compiled)
        encoded, found = runner.graph.outputs["encoded"], np.zeros_like(slopes)
        arguments = Arguments({**runner.arguments(batch).arrays, "found": found, "slopes": slopes}, 7)
        runner.engine.forward((("found", encoded),), arguments, batch.rows[0])
        objective = Objective((add_up(encoded * load("slopes", width)),), "all")
        runner.engine.differentiate(objective, arguments, batch.rows[0], 1, np.zeros(2))
        results.append((found, runner.engine.gradient))
    for found, expected in zip(*results, strict=True):
        assert np.isfinite(expected).all()
        assert_close(found, expected, tolerance=1e-4)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, slope: -slope)


def hooked(x, w):
    if x.requires_grad:
        x.register_hook(lambda slope: slope / 2)
    return x


REFUSED = {
    "branch": (lambda x, w: x if x.sum() > 0 else -x, "reads a tensor's numbers"),
    "item": (lambda x, w: x * w[0, 0].item(), "reads a tensor's numbers"),
    "numpy": (lambda x, w: x * bool(x.detach().numpy().max() < 99), "reads a tensor's numbers"),
    "list": (
        lambda x, w: x + torch.tensor([row[0, 0] for row in x.detach()])[:, None, None],
        "reads a tensor's numbers",
    ),
    "noise": (lambda x, w: x + 1e-9 * torch.randn_like(x), "draws random numbers, with randn_like"),
    "dropout": (lambda x, w: F.dropout(x, 0.1), "draws random numbers"),
    "numpy's noise": (lambda x, w: x * (np.random.random() < 2), "draws random numbers"),
    "batch statistics": (lambda x, w: x - x.mean(0), "mixes the samples"),
    "batch norm": (lambda x, w: F.batch_norm(x, None, None, training=True), "mixes the samples"),
    "neighbour": (lambda x, w: x.roll(1, 0), "mixes the samples"),
    "attention over the batch": (lambda x, w: x[:, 0] @ x[:, 0].T @ x[:, 1], "mixes the samples"),
    "place in the batch": (lambda x, w: x + torch.arange(len(x))[:, None, None], "by its place in the batch"),
    "size of the batch": (lambda x, w: x / len(x), "size of the batch"),
    "large batches": (lambda x, w: x * (1 + (len(x) > 16)), "gives other"),
    "single samples": (lambda x, w: x * (1 + (len(x) == 1)), "gives other"),
    "no kernel": (lambda x, w: x.tanh().erfinv(), "uses erfinv"),
    "data's shape": (lambda x, w: x + 0 * x[x > 0].sum(), "shape depends on the data"),
    "half": (lambda x, w: x.half().float(), "rounds to torch.float16"),
    "own backward": (lambda x, w: Reversed.apply(x), "backward pass of its own"),
    "hook": (hooked, "register_hook"),
    "changed parameter": (lambda x, w: x * w.data.clamp_(-1, 1), "changes a parameter"),
    "print": (lambda x, w: print(x.shape) or x, "prints"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_graph_cannot_do_is_refused_with_its_cause_and_file(name):
    expression, cause = REFUSED[name]
    network = network_of(expression)
    assert network.compiled_graph() is None
    assert cause in network.refusal
    assert f"{__file__}:" in network.refusal


def test_a_refusal_names_the_line():
    expression, _ = REFUSED["no kernel"]
    assert network_of(expression).refusal.endswith(f"({__file__}:{expression.__code__.co_firstlineno})")
