"""Where parts depend on each other, estimates along one path are held to an enumeration of all paths."""

import itertools

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_batches import assert_close, differentiate, random_weights

import sounder
from sounder._agent.runner import Runner
from sounder._models.architecture import architecture_for
from sounder._models.network import build_network
from sounder._models.torch_module import module_on
from sounder._specs import structure
from sounder._specs.interface import Interface

SIZES = (3, 4, 2)
SPANS = (slice(0, 3), slice(3, 7), slice(7, 9))
FEATURES = np.float32([0.3, -1])


def allowed(chosen):
    """Only after a first choice of 0 is the last part free."""
    return np.arange(SIZES[len(chosen)]) <= (
        chosen[0] + 1 if len(chosen) == 1 else 9 * (chosen[:1] in ((), (0,)))
    )


PATHS = [p for p in itertools.product(*map(range, SIZES)) if all(allowed(p[:k])[p[k]] for k in range(3))]
MASKS = np.array([np.concatenate([allowed(path[:k]) for k in range(3)]) for path in PATHS])


@pytest.fixture(scope="module")
def network():
    described = map(structure.describe, (spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete(SIZES)))
    return build_network(architecture_for(Interface(*described, next_masks=True), sounder.Model(hidden=(8,))))


def enumerated(network, weights):
    """Return the module, its outputs on each path, and each path's log probability."""
    module, paths = module_on(network, weights), torch.tensor(PATHS)
    features = torch.tensor(FEATURES).expand(len(PATHS), -1)
    outputs = module(features, features[:, :0], features[:, :0], torch.ones(1, len(PATHS)), paths)[0]
    logits = outputs.masked_fill(~torch.tensor(MASKS), -torch.inf)
    chosen = (logits[:, span].log_softmax(1).gather(1, paths[:, k, None]) for k, span in enumerate(SPANS))
    return module, outputs.detach().numpy(), sum(chosen)[:, 0]


ESTIMATES = {
    "entropy": (lambda steps: steps.entropy, lambda new, old: -(new.exp() * new).sum()),
    "kl": (lambda steps: steps.policy.kl_from(steps.old_policy), lambda new, old: old.exp() @ (old - new)),
    "reverse": (
        lambda steps: steps.old_policy.kl_from(steps.policy),
        lambda new, old: new.exp() @ (new - old),
    ),
}


@pytest.mark.parametrize(("name", "moved"), [("entropy", False), *((name, True) for name in ESTIMATES)])
def test_estimates_and_their_gradients_are_unbiased(network, name, moved):
    rng, (estimate, exact) = np.random.default_rng(0), ESTIMATES[name]
    before = random_weights(network, rng)
    weights = random_weights(network, rng) if moved else before
    (_, outputs, old), (module, _, new) = (enumerated(network, each) for each in (before, weights))
    assert old.exp().sum().item() == pytest.approx(1)
    (wanted := exact(new, old.detach())).backward()

    batch = network.blank_batch(1, len(PATHS))
    batch.features[:], batch.masks[:], batch.actions[:], batch.outputs[:] = FEATURES, MASKS, PATHS, outputs
    batch.valid[:], batch.advantages[:] = True, old.exp().detach().numpy() * len(PATHS)
    runner = Runner(network, weights, network.new_scaling(normalise=False))
    sums = differentiate(runner, batch, lambda steps: steps.advantages * estimate(steps), batch.rows[0], 1)

    assert sums["loss"] / len(PATHS) == pytest.approx(wanted.item(), rel=1e-4)
    for key, gradient in network.graph.layout.views(runner.engine.gradient).items():
        if (expected := module.named[key].grad) is not None:
            assert_close(gradient, expected.numpy(), key)


def test_actions_are_drawn_with_the_probabilities_that_they_are_scored_by(network):
    weights, draws = random_weights(network, np.random.default_rng(1)), 4000
    log_probs = enumerated(network, weights)[2].detach().numpy()
    runner, batch = (
        Runner(network, weights, network.new_scaling(normalise=False)),
        network.blank_batch(1, draws),
    )
    batch.features[:], batch.masks[:], batch.valid[:] = FEATURES, True, True
    streams = np.random.default_rng(0).integers(2**63, size=draws, dtype="u8")
    assert runner.act(batch, 0, streams, -1.0, np.zeros((draws, 0), "f"), lambda *x: allowed(x[-1])) == -1
    runner.score(batch)

    drawn = [PATHS.index(tuple(action)) for action in batch.actions[0].tolist()]
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=len(PATHS)) / draws, np.exp(log_probs), atol=0.025
    )
    assert_close(batch.log_probs[0], log_probs[drawn])
    np.testing.assert_array_equal(batch.masks[0], MASKS[drawn])
