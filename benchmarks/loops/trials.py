"""Each function is one trial, in a fresh process. A time includes loading the compiler and tracing."""

import functools
import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.multiprocessing as mp
from torch import Tensor
from torch.distributions import Categorical, Distribution

import sounder
from examples import hand_written_a3c, single_file_ppo
from sounder.optim import SharedAdam


def _eager(function: Callable[..., Any], optimizer: Any = None, max_grad_norm: float | None = None) -> Any:
    """Stand in for `sounder.compile`, in the fastest way that we found."""
    if optimizer is None:
        return torch.inference_mode()(function)
    own = [x for group in optimizer.param_groups for x in group["params"]]

    def step(*arguments: Tensor) -> Tensor:
        parameters = getattr(optimizer, "_pulled", None) or own
        for x in parameters:
            x.grad = None
        (loss := function(*arguments)).backward(inputs=parameters)
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
        optimizer.step() if parameters is own else optimizer.push(parameters)
        return loss

    return step


def _begin(compiled: bool) -> float:
    """Choose a side, and return when it started. With `strict`, no row falls back to PyTorch unseen."""
    torch.optim.SGD(
        [torch.zeros(1, requires_grad=True)]
    ).step()  # The first optimizer imports more of PyTorch.
    started = time.perf_counter()
    torch.set_num_threads(1)
    Distribution.set_default_validate_args(False)
    sounder.compile = functools.partial(sounder.compile, strict=True) if compiled else _eager
    return started


def _ppo_step(compile: Any, seed: int) -> tuple[Callable[[], Any], list[Tensor]]:
    torch.manual_seed(seed)
    actor, critic = single_file_ppo.mlp(2, 0.01), single_file_ppo.mlp(1, 1.0)
    parameters = [*actor.parameters(), *critic.parameters()]

    def loss(
        observations: Tensor, actions: Tensor, old: Tensor, advantages: Tensor, returns: Tensor
    ) -> Tensor:
        policy = Categorical(logits=actor(observations))
        ratio = (policy.log_prob(actions) - old).exp()
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        surrogate = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        errors = critic(observations)[:, 0] - returns
        return 0.5 * errors.square().mean() - surrogate - 0.01 * policy.entropy().mean()

    step = compile(loss, torch.optim.Adam(parameters, 3e-4, eps=1e-5, fused=True), max_grad_norm=0.5)
    batch = torch.randn(64, 4), torch.randint(2, (64,)), -0.5 - 0.4 * torch.rand(64), *torch.randn(2, 64)
    return functools.partial(step, *batch), parameters


def minibatch(compiled: bool, seed: int) -> dict[str, Any]:
    """The mean time of a call over two seconds, checks included, and how far the weights are from eager's after 30."""
    _begin(compiled)
    (step, weights), (twin, wanted) = (_ppo_step(each, seed) for each in (sounder.compile, _eager))
    for _ in range(30):
        step(), twin()
    difference = max((a - b).abs().max().item() for a, b in zip(weights, wanted, strict=True))
    started, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < 2:
        step()
        calls += 1
    return {"seconds_per_call": seconds / calls, "weight_difference": difference}


def example(file: str, compiled: bool, seed: int, steps: int) -> dict[str, Any]:
    started = _begin(compiled)
    returns = importlib.import_module(f"examples.{file}").train(seed, steps)
    return {"seconds": time.perf_counter() - started, "return": float(statistics.fmean(returns[-20:]))}


def _work(rank: int, compiled: bool, seconds: Tensor, *rest: Any) -> None:
    started = _begin(compiled)
    hand_written_a3c.work(rank, *rest)
    seconds[rank] = time.perf_counter() - started


def a3c(compiled: bool, seed: int, steps: int) -> dict[str, Any]:
    """The time of the slower worker, from when it has imported PyTorch."""
    torch.manual_seed(seed)
    model, seconds = hand_written_a3c.ActorCritic(), torch.zeros(hand_written_a3c.WORKERS).share_memory_()
    optimizer = SharedAdam(model.parameters(), lr=3e-3)
    mp.spawn(_work, (compiled, seconds, seed, steps, model, optimizer), len(seconds))
    score = statistics.fmean(hand_written_a3c.greedy_return(model, each) for each in range(10))
    return {"seconds": seconds.max().item(), "return": score}
