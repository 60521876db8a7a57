import copy
import io
import os
import random
import sys

import numpy as np
import pytest
import torch
import torch.multiprocessing as multiprocessing
from torch import nn

from sounder import ConfigError, seed_worker
from sounder.optim import SharedAdam, SharedRMSprop

TWINS = pytest.mark.parametrize(
    ("kind", "twin"), [(SharedAdam, torch.optim.Adam), (SharedRMSprop, torch.optim.RMSprop)]
)


def models(count):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    return [copy.deepcopy(model) for _ in range(count)]


def backward(model, batch):
    model(torch.randn(5, 3, generator=torch.Generator().manual_seed(batch))).square().mean().backward()


def train_alone(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        backward(model, batch)
        optimizer.step()


def train_by_push(local, optimizer, batches):
    for batch in batches:
        optimizer.pull(local)
        backward(local, batch)
        optimizer.push(local)


def train_by_alias(shared, local, optimizer, batches):
    """The common hand-written loop."""
    for batch in batches:
        local.load_state_dict(shared.state_dict())
        optimizer.zero_grad()
        backward(local, batch)
        for own, common in zip(local.parameters(), shared.parameters(), strict=True):
            if common.grad is not None:
                break
            common._grad = own.grad
        optimizer.step()


def assert_same(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict())


@TWINS
@pytest.mark.parametrize("loop", ["alone", "push", "alias"])
def test_each_update_applies_its_own_gradient_as_pytorch_does(kind, twin, loop):
    shared, local, reference = models(3)
    backward(shared, 99)
    optimizer = kind(shared.share_memory().parameters(), lr=0.01, weight_decay=0.1).share_memory()
    if loop == "alone":
        train_alone(shared, optimizer, range(6))
    elif loop == "push":
        train_by_push(local, optimizer, range(6))
    else:
        train_by_alias(shared, local, optimizer, range(6))
    train_alone(reference, twin(reference.parameters(), lr=0.01, weight_decay=0.1), range(6))
    assert_same(shared, reference)


def test_channels_last_weights_are_updated_as_pytorch_does():
    shared = nn.Conv2d(3, 2, 2).to(memory_format=torch.channels_last)
    reference, images = copy.deepcopy(shared), torch.randn(2, 3, 4, 4)
    for model, kind in ((shared, SharedAdam), (reference, torch.optim.Adam)):
        optimizer = kind(model.parameters(), lr=0.1)
        model(images).square().sum().backward()
        optimizer.step()
    assert_same(shared, reference)


def test_the_papers_rmsprop_has_eps_under_the_root():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = SharedRMSprop([weight], lr=1.0, alpha=0.75, eps=5.0, eps_inside=True)
    weight.grad = torch.tensor([4.0])
    optimizer.step()
    assert weight.item() == pytest.approx(-4 / 3)  # The average is 16 / 4, and sqrt(4 + 5) is 3.


def take_turns(rank, shared, optimizer, turns):
    torch.set_num_threads(1)
    local = copy.deepcopy(shared)
    turns[rank].wait()
    if rank == 0:
        train_by_push(local, optimizer, range(3))
        optimizer.param_groups[0]["lr"] = 0.002
        turns[1].set()
    else:
        train_by_alias(shared, local, optimizer, range(3, 6))


def run(processes):
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


@pytest.mark.slow
@pytest.mark.parametrize("method", [pytest.param("fork", marks=pytest.mark.posix), "spawn"])
def test_processes_share_weights_moments_count_and_learning_rate(method, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)  # A spawned process imports this file.
    shared, reference = models(2)
    optimizer = SharedAdam(shared.parameters(), lr=0.01, lock=True)
    context = multiprocessing.get_context(method)
    turns = [context.Event(), context.Event()]
    turns[0].set()
    workers = [context.Process(target=take_turns, args=(rank, shared, optimizer, turns)) for rank in range(2)]
    assert run(workers) == [0, 0]

    twin = torch.optim.Adam(reference.parameters(), lr=0.01)
    train_alone(reference, twin, range(3))
    twin.param_groups[0]["lr"] = 0.002
    train_alone(reference, twin, range(3, 6))
    assert_same(shared, reference)
    torch.testing.assert_close(optimizer.state_dict()["state"], twin.state_dict()["state"], check_dtype=False)
    assert optimizer.param_groups[0]["lr"] == 0.002


def die_holding_the_lock(optimizer):
    with optimizer._lock:
        os._exit(3)


def push_ones(optimizer):
    torch.set_num_threads(1)
    local = nn.Parameter(torch.zeros(20_000))
    for _ in range(300):
        optimizer.pull([local])
        assert local.min() == local.max()
        local.grad = torch.ones(20_000)
        optimizer.push([local])


def test_the_lock_loses_no_update_and_outlives_its_holder(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    weight = nn.Parameter(torch.zeros(20_000))
    # With no memory of past gradients, a gradient of 1 moves each weight by exactly the learning rate.
    optimizer = SharedRMSprop([weight], lr=1.0, alpha=0.0, eps=0.0, lock=True)
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    jobs = die_holding_the_lock, push_ones, push_ones
    assert run([context.Process(target=job, args=[optimizer]) for job in jobs]) == [3, 0, 0]
    assert set(weight.tolist()) == {-600}
    assert optimizer.state[weight]["step"] == 600


@TWINS
@pytest.mark.parametrize("own", [True, False], ids=["own", "pytorchs"])
def test_a_saved_state_continues_in_the_same_shared_memory(kind, twin, own):
    first, second, local = models(3)
    optimizer = (kind if own else twin)(first.parameters(), lr=0.01)
    train_alone(first, optimizer, range(3))
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)

    restored = kind(second.parameters(), lr=0.5)
    step = restored.state[second[0].weight]["step"]
    second.load_state_dict(first.state_dict())
    restored.load_state_dict(torch.load(file, weights_only=True))
    train_alone(first, optimizer, range(3, 6))
    train_by_push(local, restored, range(3, 6))
    assert_same(second, first)
    assert step == 6


@pytest.mark.parametrize(
    ("kind", "twin", "options"),
    [
        (SharedAdam, torch.optim.Adam, {"maximize": True}),
        (SharedAdam, torch.optim.Adam, {"decoupled_weight_decay": True}),
        (SharedAdam, torch.optim.AdamW, {"maximize": True}),
        (SharedRMSprop, torch.optim.RMSprop, {"maximize": True}),
    ],
)
def test_the_options_in_a_loaded_state_apply(kind, twin, options):
    first, second, local = models(3)
    optimizer = twin(first.parameters(), lr=0.01, weight_decay=0.5, **options)
    train_alone(first, optimizer, range(3))
    second.load_state_dict(first.state_dict())
    restored = kind(second.parameters())
    restored.load_state_dict(optimizer.state_dict())
    train_alone(first, optimizer, range(3, 6))
    train_by_push(local, restored, range(3, 6))
    assert_same(second, first)


@TWINS
def test_a_groups_option_applies_until_a_state_without_it_is_loaded(kind, twin):
    shared, reference = models(2)
    optimizer = kind([{"params": shared.parameters(), "maximize": True}])
    train_alone(shared, optimizer, range(3))
    train_alone(reference, twin(reference.parameters(), maximize=True), range(3))
    assert_same(shared, reference)
    optimizer.load_state_dict(kind(models(1)[0].parameters()).state_dict())
    train_alone(shared, optimizer, range(3))
    train_alone(reference, twin(reference.parameters()), range(3))
    assert_same(shared, reference)


@pytest.mark.parametrize(
    ("kind", "twin", "name", "value"),
    [
        (SharedAdam, torch.optim.Adam, "amsgrad", True),
        (SharedRMSprop, torch.optim.RMSprop, "momentum", 0.9),
        (SharedRMSprop, torch.optim.RMSprop, "centered", True),
    ],
)
def test_an_option_that_cannot_apply_is_refused(kind, twin, name, value):
    (model,) = models(1)
    with pytest.raises(ConfigError, match=f"has no {name}"):
        kind(model.parameters()).load_state_dict(twin(model.parameters(), **{name: value}).state_dict())
    with pytest.raises(ConfigError, match=f"has no {name}"):
        kind([{"params": model.parameters(), name: value}])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 10),
        lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    ],
)
def test_schedulers_work_as_on_pytorchs_adam(schedule):
    shared, local, reference = models(3)
    optimizer, twin = SharedAdam(shared.parameters()), torch.optim.Adam(reference.parameters())
    schedulers = [schedule(optimizer), schedule(twin)]
    for batch in range(5):
        train_by_push(local, optimizer, [batch])
        train_alone(reference, twin, [batch])
        for scheduler in schedulers:
            scheduler.step()
    assert_same(shared, reference)


def test_named_parameters_are_matched_by_name_in_any_groups():
    def groups(model):
        named = list(model.named_parameters())
        return [{"params": named[2:], "lr": 0.1}, {"params": named[:1]}]

    shared, local, reference = models(3)
    train_by_push(local, SharedAdam(groups(shared)), range(3))
    train_alone(reference, torch.optim.Adam(groups(reference)), range(3))
    assert_same(shared, reference)


def test_mistakes_are_named():
    (shared,) = models(1)
    optimizer = SharedAdam(shared.parameters())
    with pytest.raises(ConfigError, match="do not match"):
        optimizer.pull(nn.Linear(3, 3))
    with pytest.raises(ConfigError, match="shared model itself"):
        optimizer.push(shared)
    with pytest.raises(ConfigError, match="does not fit"):
        optimizer.load_state_dict(SharedRMSprop(shared.parameters()).state_dict())
    with pytest.raises(ConfigError, match="lr must be"):
        SharedAdam(shared.parameters(), lr=-1)
    with pytest.raises(ConfigError, match="on the CPU"):
        SharedAdam(nn.Linear(1, 1, device="meta").parameters())


def test_workers_get_streams_that_repeat_and_differ():
    def draws(seed, rank):
        return seed_worker(seed, rank), random.random(), np.random.random(), torch.rand(1).item()

    assert draws(0, 1) == draws(0, 1)
    for stream in zip(draws(0, 0), draws(0, 1), draws(1, 0), strict=True):
        assert len(set(stream)) == 3
