"""The optimizer's state stays its own, whichever of a kernel and PyTorch takes the step."""

import copy
import io
import types
import warnings

import pytest
import torch
import torch.multiprocessing as mp
from torch import optim
from toy_loops import assert_same, mlp

import sounder
from sounder.optim import SharedAdam, SharedRMSprop


class Doubling(optim.SGD):
    def step(self):
        super().step()
        super().step()


IN_A_KERNEL = {
    "adam": lambda p: optim.Adam(p, 1e-2, (0.8, 0.9), 1e-4, weight_decay=0.1),
    "fused": lambda p: optim.Adam(p, torch.tensor(1e-2), fused=True, maximize=True),
    "adamw": lambda p: optim.AdamW(p, 1e-2, weight_decay=0.5),
    "rmsprop": lambda p: optim.RMSprop(p, 1e-3, 0.9, 1e-3, weight_decay=0.1),
    "sgd": lambda p: optim.SGD(p, 0.05, weight_decay=0.1),
    "momentum": lambda p: optim.SGD(p, 0.05, momentum=0.9, dampening=0.3),
    "nesterov": lambda p: optim.SGD(p, 0.05, momentum=0.9, nesterov=True),
    "shared adam": lambda p: SharedAdam(p, 1e-2, weight_decay=0.1, lock=True),
    "shared rmsprop": lambda p: SharedRMSprop(p, 1e-3, eps=0.1, eps_inside=True),
}
BY_ITSELF = {
    "amsgrad": lambda p: optim.Adam(p, 1e-2, amsgrad=True),
    "centered": lambda p: optim.RMSprop(p, 1e-3, momentum=0.5, centered=True),
    "adagrad": lambda p: optim.Adagrad(p, 1e-2),
    "subclass": lambda p: Doubling(p, 0.05),
}


def regression(compile, make=optim.Adam):
    net = mlp(3, 8, 2)
    optimizer = make([{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 3e-3}])
    step = compile(lambda x: (net(x) - x[:, :2].sin()).square().mean(), optimizer, max_grad_norm=0.4)
    return net, optimizer, lambda count: [step(torch.randn(16, 3)) for _ in range(count)]


@pytest.mark.parametrize("name", [*IN_A_KERNEL, *BY_ITSELF])
def test_an_optimizer_with_groups_and_a_scheduler_ends_in_the_same_state(name, monkeypatch, counts):
    def loop(compile):
        net, optimizer, train = regression(compile, (IN_A_KERNEL | BY_ITSELF)[name])
        scheduler = optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 10)
        for _ in range(10):
            yield train(3)
            scheduler.step()
        yield from (net, optimizer.state_dict()["state"])

    own_steps, step = [], sounder._loops.descent.Descent.step
    monkeypatch.setattr("sounder._loops.descent.Descent.step", lambda self: own_steps.append(step(self)))
    with warnings.catch_warnings(action="error"):
        assert_same(loop)
    assert (counts["played"], len(own_steps)) == (28, 2 if name in IN_A_KERNEL else 30)


def rebind(net, optimizer):
    for x in net.parameters():
        x.data = 0.5 * x.data


def reload(net, optimizer):
    torch.save([net.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    state["param_groups"][0]["lr"] = 0.02
    net.load_state_dict({name: 2 * x for name, x in weights.items()})
    optimizer.load_state_dict(state)


def step_eagerly(net, optimizer):
    net(torch.ones(3)).sum().backward()  # On top of the last step's gradient.
    optimizer.step()
    optimizer.zero_grad()


def replace_a_layer(net, optimizer):
    net[2] = torch.nn.Linear(8, 2)
    optimizer.add_param_group({"params": net[2].parameters()})


def patch_the_step(net, optimizer):
    optimizer.step = types.MethodType(lambda self: [optim.Adam.step(self) for _ in range(2)], optimizer)
    optim.lr_scheduler.StepLR(optimizer, 1)


CHANGES = {
    "rebind": rebind,
    "reload": reload,
    "eager step": step_eagerly,
    "new layer": replace_a_layer,
    "freeze": lambda net, _: net[0].weight.requires_grad_(not net[0].weight.requires_grad),
    "forget all": lambda _, optimizer: optimizer.state.clear(),
    "forget one": lambda net, optimizer: optimizer.state.update({net[0].bias: {}}),
    "share": lambda net, optimizer: [
        net.share_memory(),
        optimizer.state[net[0].bias]["exp_avg"].share_memory_(),
    ],
    "betas": lambda _, optimizer: optimizer.param_groups[1].update(betas=(0.5, 0.6), eps=0.1),
    "hook": lambda net, optimizer: optimizer.register_step_post_hook(lambda *_: net[0].bias.data.mul_(0.9)),
    "patched step": patch_the_step,
    "forward hook": lambda net, _: net[0].register_forward_hook(lambda _, x, y: 2 * y),
    "activation": lambda net, _: net.__setitem__(1, torch.nn.ReLU()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_what_is_done_between_calls_takes_effect(name, counts):
    def loop(compile):
        net, optimizer, train = regression(compile)
        for _ in range(2):
            yield train(10)
            CHANGES[name](net, optimizer)
        yield from (train(10), net)

    assert_same(loop)
    assert counts["played"] >= 24
    assert counts["traces"] == {"new layer": 3, "freeze": 2, "forward hook": 3, "activation": 3}.get(name, 1)


def test_a_hook_on_a_gradient_that_comes_later_is_honoured():
    def loop(compile):
        net, _, train = regression(compile)
        yield train(3)
        net[0].weight.register_hook(torch.zeros_like)
        yield from (train(3), net)

    assert_same(loop, compiles=False)


def test_an_eager_graph_from_before_a_step_knows_that_its_weights_have_changed():
    net, _, train = regression(sounder.compile)
    train(2)
    stale = net(torch.ones(3, requires_grad=True)).sum()
    train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def _work(model, optimizer, uses_copy, played):
    torch.set_num_threads(1)
    local = copy.deepcopy(model) if uses_copy else model
    step = sounder.compile(
        lambda x: (local(x) - x @ torch.tensor([[1.0], [-2]])).square().mean(), optimizer, strict=True
    )
    for _ in range(600):
        if uses_copy:
            optimizer.pull(local)
        step(torch.randn(16, 2))
    played += step.compiled


@pytest.mark.slow
def test_two_processes_train_one_model_through_a_copy_and_directly():
    torch.manual_seed(0)
    model, played = torch.nn.Linear(2, 1), torch.zeros(2).share_memory_()
    optimizer = SharedAdam(model.parameters(), lr=0.02, lock=True)
    context = mp.get_context("spawn")
    workers = [context.Process(target=_work, args=(model, optimizer, n, played[n])) for n in (0, 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert (played.tolist(), optimizer.state[model.weight]["step"].item()) == ([1, 1], 1200)
    torch.testing.assert_close(model.weight.detach(), torch.tensor([[1.0, -2]]), atol=0.02, rtol=0)


def test_a_step_on_a_pulled_copy_is_a_push(counts):
    def loop(compile):
        shared = mlp(3, 8, 1)
        optimizer, local = SharedAdam(shared.parameters(), 1e-2), copy.deepcopy(shared)
        step = sounder.compile(lambda x: local(x).square().mean(), optimizer, max_grad_norm=0.1, strict=True)
        for n in range(12):
            if n % 3 == 0:
                optimizer.pull(local)
            if compile.__name__ == "eager" or n == 5:
                local(torch.randn(8, 3)).square().mean().backward()
                torch.nn.utils.clip_grad_norm_(local.parameters(), 0.1)
                optimizer.push(local)
            else:
                step(torch.randn(8, 3))
        return shared, local

    assert_same(loop)
    assert counts["played"] == 9
