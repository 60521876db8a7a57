"""The same loop twice, once eager and once compiled."""

import itertools

import torch
from torch import nn

import sounder
from sounder._compiler.torch_internals import tensors_in


def mlp(*sizes, between=nn.Tanh):
    layers = [each for pair in itertools.pairwise(sizes) for each in (nn.Linear(*pair), between())]
    return nn.Sequential(*layers[:-1])


def eager(function, optimizer=None, *, max_grad_norm=None, strict=False):
    """What `sounder.compile` stands for, as a user would write it."""
    optimizers = optimizer if isinstance(optimizer, list) else [optimizer] if optimizer else []

    def call(*arguments, **named):
        with torch.set_grad_enabled(bool(optimizers)):
            result = function(*arguments, **named)
        if optimizers:
            for each in optimizers:
                each.zero_grad()
            tensors_in(result)[0].backward()
            if max_grad_norm:
                parameters = [
                    x for each in optimizers for group in each.param_groups for x in group["params"]
                ]
                nn.utils.clip_grad_norm_(parameters, max_grad_norm)
            for each in optimizers:
                each.step()
        return result

    return call


def assert_same(loop, tolerance=1e-4, compiles=True):
    """`loop(compile)` yields tensors, nests of them or modules. Return the functions that it compiled."""
    made = []

    def compile(*arguments, **named):
        made.append(sounder.compile(*arguments, **{"strict": compiles} | named))
        return made[-1]

    def results(each):
        torch.manual_seed(0)
        found = [x.state_dict() if isinstance(x, nn.Module) else x for x in loop(each)]
        return [*(x.detach().clone() for x in tensors_in(found)), torch.rand(1)]

    wanted, found = results(eager), results(compile)
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert [each.compiled for each in made] == [compiles] * len(made)
    return made
