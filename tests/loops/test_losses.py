"""Thirty compiled steps leave the same results, weights, buffers and generator as thirty eager ones."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn
from toy_loops import assert_same, mlp

pytestmark = pytest.mark.usefixtures("unfused")

STEPS = 30


def ppo(net, x, action, y):
    policy = D.Categorical(logits=net(x))
    ratio = (policy.log_prob(action) + 1.1).exp()
    advantage = (y - y.mean()) / (y.std() + 1e-8)
    with torch.no_grad():
        clipped = ((ratio - 1).abs() > 0.2).float().mean()
    loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
    return loss - 0.01 * policy.entropy().mean(), {"clipped": clipped, "ratios": ratio}


def squashed(net, x, action, y):
    out = net(x)
    policy = D.TransformedDistribution(D.Normal(out[:, 0], out[:, 1].exp()), D.TanhTransform(cache_size=1))
    sample = policy.rsample()
    return (0.2 * policy.log_prob(sample) + (sample - y).square()).mean()


def beta(net, x, action, y):
    policy = D.Beta(*(F.softplus(net(x)[:, :2]) + 0.5).unbind(1))
    return -(policy.log_prob(y.sigmoid()) + 0.1 * policy.entropy()).mean()


def returns_over_rows(net, x, action, y):
    values, running, total = net(x)[:, 0], torch.zeros(()), 0
    for t in reversed(range(len(x))):
        running = y[t] + 0.9 * running
        total = total + (running - values[t]) ** 2
    return total / len(x)


def changes_its_argument(net, x, action, y):
    y -= y.mean()
    return F.smooth_l1_loss(net(x).gather(1, action[:, None]).squeeze(), y)


LOSSES = {
    "ppo": ppo,
    "squashed": squashed,
    "beta": beta,
    "in place": changes_its_argument,
    "rows by arange": lambda net, x, a, y: F.mse_loss(net(x)[torch.arange(len(a)), a], y),
    "kl": lambda net, x, a, y: D.kl_divergence(D.Normal(net(x), 0.5), D.Normal(x[:, :3], 1.0)).sum(1).mean(),
    "gumbel": lambda net, x, a, y: (F.gumbel_softmax(net(x), hard=True) * x[:, :3]).sum(),
    "entropy and hits": lambda net, x, a, y: (F.cross_entropy(net(x), a), net(x).argmax(1) == a),
    "smoothing noise": lambda net, x, a, y: (
        net(x + (0.2 * torch.randn_like(x)).clamp(-0.3, 0.3)).amax(1).mean()
    ),
    "extremes": lambda net, x, a, y: net(x).max() - net(x).min() + net(x).var(0).sum(),
    "whole numbers": lambda net, x, a, y: ((1 - (a > 1).long()) * net(x)[:, 0] * (2 * a + 1)).mean(),
}
OF_ONE_SHAPE = {
    "returns over rows": returns_over_rows,
    "length": lambda net, x, a, y: net(x).square().sum() / len(x),
    "neighbours": lambda net, x, a, y: (
        (net(x)[:-1, 0] - y[1:] - 0.9 * net(x)[1:, 0].detach()).square().mean()
    ),
    "contrastive": lambda net, x, a, y: F.cross_entropy(net(x) @ x[:, :3].T, torch.arange(len(x))),
    "softmax over the batch": lambda net, x, a, y: (y.softmax(0) * net(x)[:, 0]).sum(),
}


def training(loss, network=lambda: mlp(4, 16, 3)):
    def loop(compile):
        net = network()
        optimizer = torch.optim.Adam(net.parameters(), 1e-3, eps=1e-5)
        step = compile(lambda *batch: loss(net, *batch), optimizer, max_grad_norm=0.5)
        for n in range(STEPS):
            size = 20 if n % 4 == 3 else 32
            batch = torch.randn(size, 4), torch.randint(3, (size,)), torch.randn(size)
            yield step(*batch), batch
        yield net
        yield [x.grad for x in net.parameters()]

    return loop


@pytest.mark.parametrize("name", [*LOSSES, *OF_ONE_SHAPE])
def test_a_loss_trains_as_it_does_eagerly(name, counts):
    assert_same(training((LOSSES | OF_ONE_SHAPE)[name]))
    assert counts["traces"] == (1 if name in LOSSES else 2)
    assert counts["played"] >= STEPS - 4


class Noisy(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("noise", torch.zeros_like(self.weight))

    def forward(self, x):
        return F.linear(x, self.weight * (1 + 0.1 * self.noise.normal_()), self.bias)


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.unused = nn.Parameter(torch.randn(2, 4, 3)), nn.Parameter(torch.ones(2))

    def forward(self, x):
        return torch.bmm(x.expand(2, -1, -1), self.weight).min(0).values


NETWORKS = {
    "dropout": lambda: nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.ReLU(), nn.Linear(16, 3)),
    "batch norm": lambda: nn.Sequential(
        nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)
    ),
    "images": lambda: nn.Sequential(
        *(nn.Linear(4, 50), nn.Unflatten(1, (2, 5, 5)), nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3)),
        *(nn.Dropout2d(0.2), nn.ELU(), nn.Flatten(), nn.Linear(27, 3)),
    ).to(memory_format=torch.channels_last),
    "lazy": lambda: nn.Sequential(nn.LazyLinear(8), nn.LayerNorm(8), nn.Linear(8, 3)),
    "noisy": lambda: Noisy(4, 3),
    "ensemble": Ensemble,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_trains_in_the_mode_that_it_is_in(name, counts):
    assert_same(training(ppo, NETWORKS[name]))
    assert (counts["traces"], counts["played"] >= STEPS - 5) == (1, True)


@pytest.mark.parametrize("layer", [nn.LSTMCell, nn.GRU])
def test_a_loop_over_time_takes_any_number_of_sequences(layer, counts):
    def loop(compile):
        net = nn.ModuleList([layer(3, 8), nn.Linear(8, 1)])

        def loss(x, ended, state):
            if layer is nn.GRU:
                outputs, _ = net[0](x, state[None])
                return net[1](outputs).square().mean(), outputs
            state, outputs = (state, state), []
            for t in range(len(x)):
                state = net[0](x[t], tuple(each * ~ended[t, :, None] for each in state))
                outputs.append(state[0])
            return net[1](torch.stack(outputs)).square().mean(), torch.stack(outputs)

        step = compile(loss, torch.optim.RMSprop(net.parameters(), 1e-3, eps=1e-5))
        for n in range(STEPS):
            size = 4 + 2 * (n % 2)
            yield step(torch.randn(5, size, 3), torch.rand(5, size) < 0.2, torch.randn(size, 8))
        yield net

    assert_same(loop)
    assert counts["traces"] == 1


def test_an_actor_and_a_critic_share_a_trunk_and_a_target_follows(counts):
    def loop(compile):
        net = nn.ModuleDict({"trunk": mlp(3, 8), "actor": mlp(8, 8, 1), "critic": mlp(9, 8, 1)})
        target, log_alpha = copy.deepcopy(net), torch.zeros(1, requires_grad=True)

        def value(of, x, action):
            return of["critic"](torch.cat([of["trunk"](x), action], 1))

        def act(x):
            return D.Normal(net["actor"](net["trunk"](x)), log_alpha.exp()).rsample().tanh()

        def critic_loss(x, action, reward):
            with torch.no_grad():
                goal = reward + 0.9 * value(target, x.flip(1), act(x))
            return F.mse_loss(value(net, x, action), goal)

        def follow():
            for ours, theirs in zip(target["trunk"].parameters(), net["trunk"].parameters(), strict=True):
                ours.data.copy_(0.9 * ours.data + 0.1 * theirs.data)
            torch._foreach_lerp_(list(target["critic"].parameters()), list(net["critic"].parameters()), 0.1)

        def adam(*names):
            return torch.optim.Adam([x for name in names for x in net[name].parameters()], eps=1e-5)

        steps = [
            compile(critic_loss, adam("trunk", "critic")),
            compile(lambda x, *_: -value(net, x, act(x)).mean(), [adam("trunk"), adam("actor")]),
            compile(lambda x, *_: (log_alpha.exp() * act(x).detach()).mean(), torch.optim.Adam([log_alpha])),
        ]
        follow = compile(follow)
        for _ in range(STEPS):
            batch = torch.randn(16, 3), torch.randn(16, 1), torch.randn(16, 1)
            yield [step(*batch) for step in steps], follow()
        yield from (net, target, log_alpha)

    assert_same(loop)
    assert counts["traces"] == 4


SAMPLERS = {
    "categorical": lambda x: D.Categorical(logits=x).sample(),
    "several": lambda x: x.exp().multinomial(2),
    "one hot": lambda x: D.OneHotCategoricalStraightThrough(logits=x).rsample(),
    "normal": lambda x: D.Normal(x, x.exp()).sample((2,)),
    "normal of numbers": lambda x: (torch.normal(x, 0.5), torch.normal(1.0, 2.0, x.shape)),
    "bernoulli": lambda x: D.Bernoulli(logits=x).sample(),
    "uniform": lambda x: D.Uniform(x, x + 2).sample(),
    "laplace": lambda x: D.Laplace(x, 1.0).sample(),
    "exponential": lambda x: D.Exponential(x.exp()).sample(),
    "epsilon greedy": lambda x: torch.where(
        torch.rand(len(x)) < 0.5, torch.randint(3, (len(x),)), x.argmax(1)
    ),
    "transposed": lambda x: F.dropout(x.T, 0.5) + torch.rand_like(x.T),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("size", [1, 40])
def test_draws_are_those_of_eager_code(name, size, counts):
    def loop(compile):
        draw = compile(SAMPLERS[name])
        return [draw(torch.randn(size, 3)) for _ in range(6)]

    assert_same(loop, 1e-5)
    assert counts["played"] == 5


def test_a_generator_of_the_users_own_is_drawn_from(counts):
    def loop(compile):
        generator = torch.Generator().manual_seed(5)
        draw = compile(lambda x: x + torch.randn(x.shape, generator=generator))
        return [draw(torch.zeros(4, 2)) for _ in range(4)], generator.get_state()

    assert_same(loop, 0)
    assert counts["played"] == 3


@pytest.mark.parametrize("function", [torch.lgamma, torch.digamma])
def test_the_gamma_functions_and_their_slopes_are_right_on_both_sides_of_zero(function):
    def loop(compile):
        x = nn.Parameter(torch.cat([torch.logspace(-3, 5, 30), torch.tensor([-0.3, -1.5, -7.8])]))
        step = compile(lambda: (function(x).sum(), function(x)), torch.optim.SGD([x], 0))
        return [(step()[1], x.grad.clone()) for _ in range(2)]

    assert_same(loop, 2e-5)
