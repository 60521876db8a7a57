"""What a function gets and reads stays live, and what cannot compile is right all the same."""

import abc
import collections
import copy
import dataclasses
import logging
import math
import multiprocessing
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from toy_loops import assert_same, mlp

import sounder
from sounder import ConfigError

Pair = collections.namedtuple("Pair", "x y")
SCALE = 1.0


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor
    weight: float


def test_nests_arrays_and_numbers_go_in_and_come_out(counts):
    def function(record, pair, *, flags, mode):
        total = record.x * record.weight + pair.x.sum() + pair.y["deep"][0]
        return {
            "total": Pair(total, None),
            "best": total.max(1),
            "kept": flags & (mode == "keep"),
            "count": 3,
        }

    compiled, rng = sounder.compile(function, strict=True), np.random.default_rng(0)
    for n in range(4):
        x, doubles, pixels = (
            torch.randn(5, 2),
            rng.random(3)[::-1],
            rng.integers(256, size=(5, 2), dtype=np.uint8),
        )
        flags, weight = rng.random(5) < 0.5, np.float32(n)
        found = compiled(Record(x, weight), Pair(doubles, {"deep": [pixels]}), flags=flags, mode="keep")
        total = x * n + doubles.sum() + torch.tensor(pixels)
        torch.testing.assert_close(found["total"].x, total)
        assert (found["total"].y, found["count"], found["kept"].tolist()) == (None, 3, flags.tolist())
        assert torch.equal(found["best"].indices, total.argmax(1))
    assert (counts["traces"], counts["played"]) == (1, 3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_array_is_changed_only_where_the_function_changes_it(dtype, counts):
    function = sounder.compile(lambda x, y: x.mul_(2) + y, strict=True)
    for _ in range(4):
        x, y = np.ones(3, dtype), np.full(3, 0.1, dtype)
        function(x, y)
        assert (x.tolist(), y.tolist()) == ([2, 2, 2], [dtype(0.1)] * 3)
    assert counts["played"] == 3


def test_one_tensor_as_two_arguments_is_not_taken_for_two():
    function, x = sounder.compile(lambda a, b: a + (a is b)), torch.zeros(1)
    assert [function(x, x if n > 2 else x.clone()).item() for n in range(6)] == [0, 0, 0, 1, 1, 1]


NUMBERS = {
    "arithmetic": (lambda x, c: x * (1 - c) ** 2 + 3 / c - c * x, 1),
    "bounds": (lambda x, c: x.clamp(1 - c, 1 + c) + x.clamp(0, c) + torch.clip(x, max=c), 1),
    "cancelling": (lambda x, c: x / (1 - (1 - 1e-9 * c)) * 1e-9, 1),
    "distribution": (lambda x, c: torch.distributions.Normal(x, c).sample() + torch.tensor(c), 1),
    "comparison": (lambda x, c: torch.where(x < c, x, c), 1),
    "branch": (lambda x, c: x + c if isinstance(c, float) and c > 0.5 else x * max(c, 0.25), 3),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_changes_needs_no_new_trace(name, counts):
    def loop(compile):
        function = compile(NUMBERS[name][0])
        return [function(torch.randn(4, 3), c / 20) for c in range(1, 20)]

    assert_same(loop, 1e-5)
    assert counts["traces"] == NUMBERS[name][1]


def test_a_whole_number_that_is_a_size_gets_a_trace_for_each_value(counts):
    def loop(compile):
        function = compile(lambda x, n: sum(x.view(n, -1)[k] * n for k in range(n)))
        return [function(torch.randn(12), 2 + n % 2) for n in range(8)]

    assert_same(loop)
    assert (counts["traces"], counts["played"]) == (2, 6)


def test_globals_closures_attributes_and_items_stay_live(counts, monkeypatch):
    def loop(compile):
        net, table, step = mlp(2, 4, 1), torch.zeros(50, 2), 0
        settings, items, net.offset = types.SimpleNamespace(gain=1.0), {"state": (torch.zeros(1), 0.0)}, 0.0

        def function(rows):
            extra = items["state"][0] * items["state"][1] if step % 2 else net.offset
            return net(table[rows]) * SCALE * settings.gain + extra

        function = compile(function)
        for step in range(40):
            monkeypatch.setitem(globals(), "SCALE", 1 + step / 10)
            table, settings.gain, net.offset = torch.randn(50, 2), 1 / (1 + step), 0.1 * step
            items["state"] = torch.randn(1), step / 3
            yield function(torch.randint(50, (6,)))

    assert_same(loop)
    assert counts["traces"] == 3
    assert counts["played"] >= 33


def test_modes_are_followed_and_set(counts):
    def loop(compile):
        net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout())
        forward, acting = compile(net), compile(lambda x: net.eval()(x))
        for n in range(12):
            net.train(n % 2 == 0)
            yield forward(torch.randn(5, 2)), acting(torch.randn(5, 2)), torch.tensor(net[2].training)
        yield net

    assert_same(loop)
    assert counts["traces"] == 4


def test_state_that_the_function_does_not_mention_may_change_freely(counts):
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.memory, self.steps = mlp(2, 1), np.zeros(100_000), []

        @sounder.compile
        def act(self, x):
            return self.net(x)

    agent, x = Agent(), torch.ones(2)
    for n in range(5):
        agent.memory[n], agent.steps = n, [*agent.steps, "step"]
        torch.testing.assert_close(agent.act(x), agent.net(x).detach())
    assert (counts["traces"], counts["played"]) == (1, 4)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float


class Abstract(abc.ABC):  # noqa: B024
    gain = None


def _by_computed_name():
    held = types.SimpleNamespace(gain1=1.0)
    return lambda: getattr(held, f"gain{1}"), lambda gain: setattr(held, "gain1", gain)


def _in_attribute(held, name):
    setattr(held, name, 1.0)
    return (lambda: held.gain) if name == "gain" else (lambda: held.value), lambda gain: setattr(
        held, name, gain
    )


def _in_a_transposed_weight():
    weight = torch.tensor([[1.0, 1.0], [3.0, 1.0]])
    return lambda: weight[0, 1], lambda _: setattr(weight, "data", weight.data.T)


def _imported_inside():
    def read():
        import toy_loops

        return toy_loops.GAIN

    return read, lambda gain: vars(__import__("toy_loops")).update(GAIN=gain)


HIDING_PLACES = {
    "slots": lambda: _in_attribute(Slotted(1.0), "gain"),
    "abstract base": lambda: _in_attribute(Abstract(), "gain"),
    "process value": lambda: _in_attribute(multiprocessing.Value("d"), "value"),
    "computed name": _by_computed_name,
    "transposed": _in_a_transposed_weight,
    "import": _imported_inside,
}


@pytest.mark.parametrize("name", HIDING_PLACES)
def test_a_change_between_two_checks_is_noticed(name, monkeypatch):
    monkeypatch.setattr("toy_loops.GAIN", 1.0, raising=False)
    read, write = HIDING_PLACES[name]()
    function = sounder.compile(lambda x: x * read(), strict=True)
    assert [function(torch.ones(1)).item() for _ in range(3)] == [1, 1, 1]
    write(3.0)
    assert [function(torch.ones(1)).item() for _ in range(2)] == [3, 3]


class Normaliser(nn.Module):
    """It assigns a buffer and a number that it reads, and a distribution that only others read."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))
        self.net, self.count = mlp(2, 3), 0

    def forward(self, x):
        self.count += 1
        self.mean = self.mean + (x.mean(0) - self.mean) / self.count
        self.policy = torch.distributions.Categorical(logits=self.net(x - self.mean))
        return self.policy.entropy().mean()


def test_what_the_function_assigns_is_assigned(counts):
    def loop(compile):
        net = Normaliser()
        step = compile(net, torch.optim.Adam(net.parameters()))
        for n in range(30):
            yield step(torch.randn(5 + n % 2, 2)), net.policy.sample(), torch.tensor(net.count)
        yield net

    assert_same(loop)
    assert counts["played"] >= 22


def test_a_target_follows_through_out_and_through_new_data(counts):
    def loop(compile):
        source, (first, second) = (
            torch.randn(3),
            (nn.Parameter(x) for x in torch.zeros(2, 3).clone().unbind()),
        )
        second.data = second.data.clone()

        def follow():
            torch.add(first.data.mul_(0.9), source, alpha=0.1, out=first.data)
            second.data = 0.9 * second.data + 0.1 * source

        follow, before = compile(follow), []
        for _ in range(6):
            before.append(second.data)
            follow()
        return before, first, second

    assert_same(loop)
    assert counts["played"] == 5


def test_tensors_that_share_memory_or_have_gaps_are_changed_as_pytorch_changes_them():
    def loop(compile):
        function = compile(lambda x, y: x.contiguous().mul_(2) + y)
        for n in range(7):
            x, y = torch.randn(2, 3, 3).clone().unbind()
            x, y = {4: (x, x), 5: (x.T, y.clone())}.get(n, (x, y.clone()))
            yield function(x, y), x

    assert_same(loop)


@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_draw_from_a_generator_object_is_not_frozen_and_tracing_takes_none(generator):
    def loop(compile):
        rng = generator(0)
        function = compile(lambda x: x + (rng.random() < 0.1))
        return [function(torch.zeros(1)) for _ in range(40)]

    assert_same(loop, 0, compiles=False)


def test_an_iterator_loses_no_item_and_a_log_no_line(caplog):
    items = iter(torch.arange(3.0))
    function = sounder.compile(lambda: next(items) * 2)
    assert [function().item() for _ in range(3)] == [0, 2, 4]
    function = sounder.compile(lambda x: (logging.getLogger("mine").warning("called"), x)[1])
    for _ in range(3):
        function(torch.ones(1))
    assert caplog.messages.count("called") == 3


def test_a_compiled_function_calls_another_without_a_gradient(counts):
    def loop(compile):
        net, gain = mlp(2, 4, 1), [1.0]
        goal = sounder.compile(lambda x: gain[0] * net(-x))
        step = compile(lambda x: (net(x) - goal(x)).square().mean(), torch.optim.SGD(net.parameters(), 0.1))
        for n in range(6):
            gain[0] = 0.1 * n
            yield step(torch.randn(4, 2))

    assert_same(loop)


def test_whole_numbers_that_outgrow_their_bound_stay_exact(caplog):
    function = sounder.compile(lambda n: n * 3 + 1)
    for n in (1, 2, 3, 100_000, 100_001, 100_002, 2**40 + 1, 2**40 + 3):
        assert function(torch.tensor([n, 0])).tolist() == [3 * n + 1, 1]
    assert not function.compiled
    assert "whole numbers" in caplog.text


def _appending(net, x, seen=[]):  # noqa: B006
    seen.append(1)
    return net(x).mean() * (1 + 0 * len(seen))


def _penalty(net, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(net(x).sum(), x, create_graph=True)[0].square().sum()


REFUSED = {
    "reads a tensor's numbers": lambda net, x: net(x).mean() if x.sum() > 0 else net(x).sum(),
    "picks elements by a mask": lambda net, x: net(x)[x[:, 0] > -1].mean(),
    "draws random numbers from NumPy": lambda net, x: net(x).mean() * (1 + 0 * random.random()),
    "changes": _appending,
    "uses autograd itself": _penalty,
    "needs the precision of float64": lambda net, x: (net(x) - x.double()).mean(),
    "draws with _sample_dirichlet": lambda net, x: (
        torch.distributions.Beta(net(x).exp(), 1.0).rsample().mean()
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_compile_trains_eagerly_after_one_line(cause, caplog):
    def loop(compile):
        net = mlp(2, 4, 1)
        step = compile(
            lambda x: REFUSED[cause](net, x), torch.optim.Adam(net.parameters()), max_grad_norm=0.1
        )
        yield from [step(torch.randn(5 + n % 2, 2)) for n in range(6)]
        yield net

    assert_same(loop, 0, compiles=False)
    (line,) = caplog.messages
    assert f"Not compiled: your function {cause}" in line
    assert "test_calls.py:" in line
    with pytest.raises(ConfigError, match=cause):
        assert_same(loop)


def test_what_only_the_first_call_changes_does_not_count(counts):
    def loop(compile):
        cache = {}
        function = compile(lambda x: x * cache.setdefault("mask", torch.arange(3)))
        return [function(torch.randn(3)) for _ in range(4)]

    assert_same(loop)
    assert counts["played"] == 2


@pytest.mark.parametrize("cause", ["reads mean, which keeps changing", "needs a number in Python"])
def test_what_keeps_changing_is_given_up(cause, caplog, counts):
    def loop(compile):
        mean = np.zeros(2, np.float32)
        function = compile(lambda x, c: x * math.exp(c) - torch.from_numpy(mean))
        for n in range(20):
            mean += "mean" in cause
            yield function(torch.randn(2), 0.0 if "mean" in cause else n / 10)

    assert_same(loop, 1e-6, compiles=False)
    assert (counts["traces"], len(caplog.messages), cause in caplog.text) == (8, 1, True)


def test_a_check_finds_what_no_guard_can_see(tmp_path, caplog):
    (file := tmp_path / "gain").write_text("1")
    name = str(file)
    function = sounder.compile(lambda x: x * float(np.loadtxt(name)))
    function(torch.ones(2))
    file.write_text("2")
    assert [function(torch.ones(2))[0].item() for _ in range(10)][-3:] == [2, 2, 2]
    assert not function.compiled
    assert "gives other numbers than its graph does" in caplog.text


def test_a_size_at_which_the_function_acts_otherwise_gets_its_own_graph():
    def loop(compile):
        function = compile(lambda x: x.squeeze() * (2 if len(x) > 30 else 1))
        return [function(torch.randn(size, 2)) for size in (5, 5, 40, 40, 40, 1, 1, 1)]

    assert_same(loop)


@pytest.mark.parametrize(
    ("function", "bad", "error"),
    [
        (lambda x, a: x.gather(1, a), (torch.ones(2, 3), torch.tensor([[0], [3]])), "out of bounds"),
        (lambda x, a: x.multinomial(1), (torch.zeros(2, 3), torch.zeros(2, 1).long()), "invalid multinomial"),
        (
            lambda x, a: torch.distributions.Categorical(logits=x).sample(),
            (torch.full((2, 3), math.nan), torch.zeros(2, 1).long()),
            "Expected parameter logits",
        ),
    ],
)
def test_bad_data_raises_what_pytorch_raises(function, bad, error, monkeypatch):
    # PyTorch's exporter turns these checks off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    function = sounder.compile(function, strict=True)
    for _ in range(2):
        function(torch.ones(2, 3), torch.zeros(2, 1).long())
    with pytest.raises((RuntimeError, ValueError), match=error):
        function(*bad)
    assert function.compiled


def test_mistakes_get_their_own_messages(caplog):
    net = mlp(2, 1)
    optimizer, x = torch.optim.SGD(net.parameters(), 0.1), torch.ones(3, 2)
    with pytest.raises(ConfigError, match=r"loss first.*shape \(3, 1\)"):
        sounder.compile(net, optimizer)(x)
    with pytest.raises(ConfigError, match="no gradient for any parameter"):
        sounder.compile(lambda x: copy.deepcopy(net)(x).sum(), optimizer)(x)
    other = mlp(2, 1)
    with pytest.raises(ConfigError, match="no gradient for any parameter"):
        sounder.compile(lambda x: other(x).sum(), optimizer)(x)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        sounder.compile(net)(x.T)
    with pytest.raises(ConfigError, match="needs an optimizer"):
        sounder.compile(net, max_grad_norm=1)
    with pytest.raises(ConfigError, match="max_grad_norm"):
        sounder.compile(net, optimizer, max_grad_norm=0)
    with pytest.raises(ConfigError, match="optimizer must be"):
        sounder.compile(net, net.parameters())
    assert not caplog.messages


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    def loop(compile):
        net = mlp(2, 4, 1)
        step = compile(lambda x: (net(x) - torch.rand(1)).square().mean(), torch.optim.Adam(net.parameters()))
        for n in range(6):
            x = torch.randn(4, 2)
            with mode() if n % 4 < 2 and compile.__name__ != "eager" else torch.enable_grad():
                result = step(x)
            yield result
        yield net

    assert_same(loop)


def test_results_are_the_callers_to_keep_and_threads_may_share_a_function():
    function = sounder.compile(lambda x: x.repeat(50, 1).tanh().mean(0), strict=True)
    inputs = torch.randn(300, 1, 64)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(function, inputs))
    torch.testing.assert_close(torch.stack(results), inputs[:, 0].tanh())


def test_a_copy_has_its_own_module():
    net, x = mlp(2, 1), torch.ones(2)
    function = sounder.compile(net)
    before = function(x)
    twin = pickle.loads(pickle.dumps(function))
    net[0].bias.data += 1
    torch.testing.assert_close([twin(x), twin(x), function(x)], [before, before, before + 1])
