import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from torch import nn
from toy_batches import differentiate, network_for, random_batch, random_weights

from sounder import Loss
from sounder._agent.runner import Runner


@pytest.mark.parametrize("compiled", [True, False])
@pytest.mark.parametrize(("kind", "make"), [("lstm", nn.LSTM), ("gru", nn.GRU)])
def test_memory_is_pytorchs_layer_restarted_at_episode_starts(kind, make, compiled):
    rng = np.random.default_rng(0)
    network = network_for(Box(-9, 9, (3,)), hidden=(), memory=kind, memory_size=5)
    weights, views = random_weights(network, rng), network.graph.layout.views
    runner = Runner(network, weights, network.new_scaling(normalise=False), compiled)
    batch = random_batch(runner, 7, 2, rng, invalid=0)
    batch.starts[:] = False
    batch.starts[4, 1] = True
    ours = {name: torch.tensor(view) for name, view in views(weights).items()}
    theirs = make(3, 5)
    theirs.weight_ih_l0.data = ours["critic.memory.0.input.weight"]
    theirs.bias_ih_l0.data = ours["critic.memory.0.input.bias"]
    theirs.weight_hh_l0.data = ours["critic.memory.0.recurrent.weight"]
    theirs.bias_hh_l0.data = ours.get("critic.memory.0.recurrent.bias", torch.zeros(20))

    x, state = torch.tensor(batch.features[:-1]), torch.tensor(batch.states[:1, :, network.state // 2 :])
    hidden = theirs(x, state.chunk(2, dim=2) if kind == "lstm" else state)[0].clone()
    hidden[4:, 1] = theirs(x[4:, 1])[0]
    values = hidden @ ours["value.weight"][0] + ours["value.bias"]
    (values - torch.tensor(batch.returns)).square().mean().backward()

    np.testing.assert_allclose(runner.predict(batch)[1][:-1], values.detach(), atol=1e-5)
    for t in range(7):
        runner.act(batch, t, np.zeros(2, np.uint64), 0.0, np.zeros((2, 0), np.float32))
    np.testing.assert_allclose(batch.states[1:, :, network.state // 2 :][..., :5], hidden.detach(), atol=1e-5)
    differentiate(runner, batch, Loss(None, value=1), batch.rows[0], 7)
    found = views(runner.engine.gradient)
    np.testing.assert_allclose(found["critic.memory.0.recurrent.weight"], theirs.weight_hh_l0.grad, atol=1e-5)
    np.testing.assert_allclose(found["critic.memory.0.input.weight"], theirs.weight_ih_l0.grad, atol=1e-5)
