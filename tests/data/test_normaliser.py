import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from toy_batches import network_for
from toy_envs import Endless, Match, Walk
from toy_training import joined, pinned, train, weights

from sounder._data.normaliser import Moments


@pytest.mark.parametrize(
    ("algo", "workers"), [pytest.param("dppo", 2, marks=pytest.mark.slow), ("impala", 1), ("a3c", 1)]
)
def test_statistics_are_those_of_every_step_of_every_worker(algo, workers):
    def run(algo, **options):
        return train(Walk, pinned(algo, lr=0, normalize_observations=True), 2048, **options).agent

    batches = []
    # A Hogwild hook sees only some batches, so the steps are read from the same run under A2C.
    if algo == "a3c":
        run("a2c", on_update=lambda update: batches.append(update.batch))
    agent = run(algo, workers=workers, on_update=None if batches else lambda u: batches.append(u.batch))
    observations, scaling = joined(batches, "observations").reshape(-1, 3), agent._policy.scaling
    assert agent._policy.moments.count == 2048
    np.testing.assert_allclose(scaling.mean, observations.mean(0), atol=0.02 if algo == "a3c" else 1e-5)
    np.testing.assert_allclose(scaling.scale, 1 / observations.std(0), rtol=0.02 if algo == "a3c" else 1e-4)


def test_a_pixel_is_scaled_by_its_own_variance_and_the_mean_of_all():
    scaling = network_for(Box(0, 255, (1, 8, 8), np.uint8)).new_scaling(normalise=True)
    moments = Moments.empty(64)
    moments.count, moments.squares[:2] = 10, (10 * 63, 10 * 1)  # The mean variance of the 64 is 1.
    scaling.fit_inputs(moments)
    np.testing.assert_allclose(1 / scaling.scale, 2 * np.sqrt([64, 2] + [1] * 62), rtol=1e-6)


def test_one_hot_inputs_are_left_alone_and_constants_are_only_centred():
    space = Dict(a=Discrete(2), b=Box(7, 7, (1,)))
    scaling = train(Match(space)).agent._policy.scaling
    assert (scaling.mean.tolist(), scaling.scale.tolist()) == ([0, 0, 7], [1, 1, 1])


def test_normalised_rewards_make_their_unit_irrelevant():
    plain, huge = (train(lambda unit=unit: Endless(5, unit)).agent for unit in (1.0, 4096.0))
    np.testing.assert_allclose(weights(huge), weights(plain), atol=1e-5)
    assert huge.value([0]) == pytest.approx(4096 * plain.value([0]), rel=1e-4)
