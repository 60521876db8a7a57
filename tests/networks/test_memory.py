import pytest
import torch
from sounder._models.memory import Memory
from torch import nn


@pytest.mark.parametrize(("kind", "make"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_memory_is_pytorchs_layer_restarted_at_episode_starts(kind, make):
    torch.manual_seed(0)
    ours, theirs = Memory(kind, 3, 5), make(3, 5)
    theirs.weight_ih_l0.data, theirs.bias_ih_l0.data = ours.input.weight.data, ours.input.bias.data
    theirs.weight_hh_l0.data = ours.recurrent.weight.data
    theirs.bias_hh_l0.data = torch.zeros(20) if kind == "lstm" else ours.recurrent.bias.data
    x, state, starts = torch.randn(7, 2, 3), torch.randn(2, ours.state_size), torch.zeros(7, 2, dtype=bool)
    starts[4, 1] = True

    found, last = ours(x.flatten(0, 1), state, starts)

    expected = theirs(x, state[None].chunk(2, dim=2) if kind == "lstm" else state[None])[0].clone()
    expected[4:, 1] = theirs(x[4:, 1])[0]
    torch.testing.assert_close(found.unflatten(0, (7, 2)), expected)
    torch.testing.assert_close(last[:, :5], expected[-1])
    gradients = [
        torch.autograd.grad(outputs.square().sum(), weight)[0]
        for outputs, weight in ((found, ours.recurrent.weight), (expected, theirs.weight_hh_l0))
    ]
    torch.testing.assert_close(*gradients)
