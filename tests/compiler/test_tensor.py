"""A loss on graph tensors has the shape, the numbers and the gradient that it has on PyTorch's."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from toy_graphs import Parameters, Sketch

from sounder import ConfigError
from sounder._compiler import tensor
from sounder._compiler.engines.compiled import program, programs
from sounder._compiler.engines.compiled.engine import CompiledEngine
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.engines.optimizer import GroupOptions, Optimizer, Rule, optimizer_fields
from sounder._compiler.engines.pytorch.engine import PyTorchEngine
from sounder._compiler.graph import Graph
from sounder._compiler.layout import Layout
from sounder._compiler.objective import Objective
from sounder._compiler.operations.elementwise import clamp, exp, minimum
from sounder._compiler.operations.movement import columns, take
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.rows import load
from sounder._compiler.operations.sources import parameter
from sounder._compiler.tensor import Tensor
from sounder._workers.block import Block

STEPS, SHAPES = 150, {"x": (3, 4), "y": (4,), "z": ()}


def quantile_huber(t):
    chosen = t.x.gather(1, t.pick[:, None, None].expand(-1, 1, 4)).squeeze(1)
    error = t.y.detach()[:, None, :] - chosen[:, :, None]
    huber = t.m.where(error.abs() < 1, 0.5 * error**2, error.abs() - 0.5)
    return ((t.array([0.1, 0.4, 0.6, 0.9])[:, None] - (error < 0).float()).abs() * huber).mean(2).sum(1)


PROGRAMS = {
    "broadcasting": lambda t: (
        (t.x + t.y[:, None]) * t.z[:, None, None] / (2 + t.w.abs()) - t.array([[1], [2], [3]])
    ),
    "from the right": lambda t: 1 - 2 / (1 + t.y.exp()) + 2**t.y + t.array([1, 2, 3, 4]) * -t.y,
    "powers": lambda t: t.y**2 + t.y.abs() ** 0.5 + t.y.pow(3) + t.y.square().sqrt() + abs(t.y).log1p().log(),
    "activations": lambda t: t.y.tanh() + t.y.sigmoid() * t.y.relu() + t.y.sin() * t.y.cos() * t.y.sign(),
    "bounds": lambda t: t.y.clamp(-1, 0.5) + t.y.clamp(max=0) + t.y.minimum(t.w) * t.y.max(t.x[:, 0]),
    "truths": lambda t: t.y.where((t.y >= 0) & ~(t.y > 1) | (t.y <= -1), t.w).masked_fill(
        t.y.sign() != t.w.sign(), 3
    ),
    "operators by name": lambda t: (
        t.y.add(1).mul(t.w).sub(t.y.clone().neg()).div(t.y.exp().rsqrt()) * t.y.gt(0) + t.y.exp().reciprocal()
    ),
    "one bound": lambda t: t.y.clamp_min(-1) * t.y.clamp_max(0.5) + torch.nn.functional.softplus(3 * t.y),
    "running sums": lambda t: t.x.cumsum(1) * t.x.cumsum(-1),
    "rounding": lambda t: t.y * t.y.long() + t.y.floor() - 2 * t.y.ceil(),
    "functions": lambda t: torch.cat(
        [torch.where(t.y > 0, torch.exp(t.y), torch.minimum(t.y, t.w)), t.y], dim=1
    ),
    "equality": lambda t: (t.pick == 1).float() * t.z,
    "slices": lambda t: t.x[:, 1:, ::2] + t.x[..., None, 0][:, :2] + t.x[:, -1, None, [3, 0]] + t.w[None, :2],
    "views": lambda t: (
        t.x.transpose(1, 2).reshape(t.x.shape[0], 2, -1).unsqueeze(1).permute(0, 3, 1, 2).flatten(2)
    ),
    "squeezing": lambda t: t.x.view(-1, 1, 12, 1).squeeze() * t.z.unsqueeze(-1).expand(-1, 12),
    "joining": lambda t: t.m.cat(
        [t.x, t.m.stack(t.x.unbind(1)[:2], 2).transpose(1, 2)[..., :3].sum(1)[..., None]], -1
    ),
    "sums": lambda t: t.x.sum(1) * t.x.mean((1, 2), keepdim=True)[:, 0] + t.w.sum(),
    "extremes": lambda t: t.x.amax(1) + t.x.amin(-1, keepdim=True)[:, 0] + t.x.min(1).values * t.x.argmax(1),
    "spread": lambda t: t.x.var(1) + t.x.std(2, unbiased=False).sum(1, keepdim=True) + t.x.max(1)[1],
    "softmax": lambda t: t.x.softmax(1) * t.x.log_softmax(-1) + t.x.logsumexp(1, keepdim=True),
    "gather": lambda t: (
        t.x.gather(1, t.x.argmin(1, keepdim=True)) + t.x.gather(2, t.x.argmax(2, keepdim=True))
    ),
    "quantile Huber": quantile_huber,
    "advantages": lambda t: (t.z - t.z.mean()) / t.z.std() * t.y[:, 0],
    "TD3+BC": lambda t: -(t.z / t.z.abs().mean().detach()).mean() + (t.y - t.w).square().mean(),
    "columns of the batch": lambda t: t.y * t.x.sum(0)[1] / 100 + t.y.var(0, keepdim=True) + t.x.amax((0, 1)),
    "not linear": lambda t: (
        t.y.mean() * t.z.exp().mean().log() + t.x.std() + t.w.mean() * t.y.sum() - t.z.min()
    ),
    "softmax over the batch": lambda t: t.z.softmax(0) * t.y.sum(1),
}


def engine_on(kind, graph, weights, cores=3):
    if kind is CompiledEngine:
        return CompiledEngine(graph, weights, cores)
    return PyTorchEngine(graph, weights, functools.partial(Parameters, graph.layout))


@pytest.fixture(params=[CompiledEngine, PyTorchEngine])
def kind(request, monkeypatch):
    monkeypatch.setattr(program, "_SHARD_COST", 1)
    return request.param


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_means_what_it_does_in_pytorch(name, kind):
    sketch = Sketch(0)
    valid = sketch.arrays["valid"] = sketch.rng.random((STEPS, 1)) < 0.8
    data = {key: sketch.normal(STEPS, *shape) for key, shape in SHAPES.items()}
    picks, weights = sketch.rng.integers(3, size=STEPS), sketch.normal(4)
    ours = {key: Tensor(sketch.input(data[key].reshape(STEPS, -1)), shape) for key, shape in SHAPES.items()}
    ours |= {
        "w": Tensor(sketch.parameter(weights)),
        "pick": Tensor(sketch.table(np.float32(picks[:, None])), ()),
    }
    theirs = {key: torch.tensor(x[valid[:, 0]], requires_grad=True) for key, x in data.items()}
    theirs |= {"w": torch.tensor(weights, requires_grad=True), "pick": torch.tensor(picks[valid[:, 0]])}
    found = PROGRAMS[name](SimpleNamespace(**ours, m=tensor, array=np.float32))
    expected = PROGRAMS[name](SimpleNamespace(**theirs, m=torch, array=torch.tensor))
    assert found.shape == tuple(-1 if n == valid.sum() else n for n in expected.shape)

    mixture = sketch.normal(*found.shape[1:]) if found.ndim else 1.0
    loss = (expected * torch.tensor(mixture)).mean()
    slopes = torch.autograd.grad(loss, [theirs[key] for key in (*SHAPES, "w")], materialize_grads=True)
    written = {key: np.zeros((STEPS, x.width), "f") for key, x in {"y": found.value, **sketch.inputs}.items()}
    engine, arguments = engine_on(kind, *sketch.graph()), Arguments(sketch.arrays | written, STEPS)
    objective = Objective(((found * mixture).mean().value,), "all", inputs=sketch.inputs)
    engine.differentiate(objective, arguments, np.arange(9), 1, np.zeros(2))  # The next needs more room.
    engine.differentiate(objective, arguments, np.arange(STEPS), 1, sums := np.zeros(2))
    engine.forward((("y", found.value),), arguments, np.arange(STEPS))
    assert sums[1] / sums[0] == pytest.approx(loss.item(), rel=1e-4, abs=1e-6)
    for table, wanted in zip(written.values(), (expected.detach(), *slopes), strict=False):
        wanted = wanted.reshape(-1, table.shape[1]).expand(valid.sum(), -1)
        np.testing.assert_allclose(table[valid[:, 0]], wanted, rtol=2e-4, atol=2e-5 * wanted.abs().max())
    np.testing.assert_allclose(engine.gradient[:4], slopes[-1], rtol=2e-4, atol=1e-6)


def test_a_tensor_adds_nothing_to_the_graph_that_values_would_not():
    x, a, pick = load("x", 12), load("a"), load("pick")
    wide, each = Tensor(x, (3, 4)), Tensor(a, ())
    ratio = each.exp()
    assert ratio.minimum(ratio.clamp(0.8, 1.2) * each).value is minimum(exp(a), clamp(exp(a), 0.8, 1.2) * a)
    assert (wide * each[:, None, None]).square().sum(-1).value is add_up((x * a) * (x * a), 4)
    assert wide.transpose(1, 2).unsqueeze(1)[..., 1].flatten(1).float().value is columns(x, 4, 4)
    assert wide.gather(1, Tensor(pick, (1, 1)).expand(-1, 1, 4)).value is take(x, pick, 4)


def test_a_closing_mean_costs_nothing():
    layout = Layout()
    layout.add("w", (1,))
    graph, error = Graph({}, layout, {"all": ("w",)}), Tensor(load("a") - parameter("w", 1), ())
    closed, plain = (
        programs.gradient_program(graph, Objective((loss.value,), "all"), 1, 64)
        for loss in (0.5 * error.square().mean() - error.mean(), 0.5 * error.square() - error)
    )
    assert (closed.cost, closed.most_steps) == (plain.cost, None)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda x: x.cumprod(1), "no 'cumprod'. They have: abs, "),
        (lambda x: x[:, 0] - x[:, :1], r"Tensor\[batch\] and Tensor\[batch, 1\] do not broadcast"),
        (lambda x: x[:, 0] * np.ones(4), "do not broadcast"),
        (lambda x: x[0], "must stay whole and first"),
        (lambda x: x[:, 0][..., 0], "must stay whole and first"),
        (lambda x: x.view(-1, 2), "must stay whole and first"),
        (lambda x: x.transpose(0, 1), "must stay whole and first"),
        (lambda x: x.sum() / x.shape[0], "is not a number"),
        (lambda x: x.sum() / len(x), "is not a number"),
        (lambda x: x.sum(2), "no axis 2"),
        (lambda x: x if x.mean() > 0 else -x, "cannot branch"),
    ],
)
def test_a_mistake_is_named(mistake, words):
    with pytest.raises(ConfigError, match=words):
        mistake(Tensor(load("x", 4)))


def test_each_term_trains_the_groups_that_it_names_at_their_own_rates_and_periods(kind):
    layout = Layout()
    for name in "abc":
        layout.add(name, (1,))
    graph = Graph({}, layout, {"all": ("a", "b", "c")} | {name: (name,) for name in "abc"})
    arrays, sums = Block(optimizer_fields(layout.size)).arrays, np.zeros(2)
    engine = engine_on(kind, graph, arrays["weights"])
    engine.optimizer = Optimizer(graph, arrays, Rule("sgd", 0, np.inf), np.zeros(3))
    engine.optimizer.configure({"a": GroupOptions(period=3), "c": GroupOptions(lr_scale=2)})
    total = sum(map(graph.parameter, "abc")) * load("x")
    objective = Objective((total, 10 * total, 100 * total), "all", owners=("a", ("b", "c"), "c"))
    arguments = Arguments({"x": np.ones((600, 1), "f"), "valid": np.arange(600)[:, None] // 100 != 1}, 600)
    engine.train(objective, arguments, np.arange(600), np.arange(7) * 100, 1, sums, 1.0)
    assert arrays["weights"][::16] == pytest.approx([-2, -5 * 10, -5 * 2 * 110], rel=1e-5)
    assert (sums[0], arrays["counts"][0]) == (500, 5)
