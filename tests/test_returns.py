"""Each function against a slow, literal form of its paper's sum."""

import numpy as np
import pytest

from sounder import ConfigError, returns

GAMMA = 0.9


class Trajectory:
    def __init__(self, seed, steps=14):
        rng = np.random.default_rng(seed)
        self.rewards, self.values, self.log_ratios, finals = rng.normal(size=(4, steps))
        self.terminated, self.truncated = rng.random((2, steps)) < 0.15
        self.ended = self.terminated | self.truncated
        self.next_values = np.where(self.ended, finals, np.append(self.values[1:], rng.normal()))
        self.futures = np.where(self.terminated, 0, self.next_values)
        self.deltas = self.rewards + GAMMA * self.futures - self.values
        self.arguments = self.rewards, self.values, self.next_values, self.terminated, self.truncated

    def rest(self, start):
        """The steps from `start` to the end of its episode or of the trajectory."""
        last = next((t for t in range(start, len(self.ended)) if self.ended[t]), len(self.ended) - 1)
        return range(start, last + 1)


@pytest.mark.parametrize("seed", range(8))
def test_n_step(seed):
    path = Trajectory(seed)
    expected = [
        sum(GAMMA ** (t - s) * path.rewards[t] for t in rest) + GAMMA ** len(rest) * path.futures[rest[-1]]
        for s, rest in enumerate(map(path.rest, range(14)))
    ]
    np.testing.assert_allclose(returns.n_step(path.rewards, *path.arguments[2:], gamma=GAMMA), expected)


@pytest.mark.parametrize("decay", [0, 0.7, 1])
@pytest.mark.parametrize("seed", range(4))
def test_gae(seed, decay):
    path = Trajectory(seed)
    expected = [sum((GAMMA * decay) ** (t - s) * path.deltas[t] for t in path.rest(s)) for s in range(14)]
    np.testing.assert_allclose(returns.gae(*path.arguments, gamma=GAMMA, gae_lambda=decay), expected)


@pytest.mark.parametrize(("rho_max", "c_max"), [(1, 1), (2.5, 0.8)])
@pytest.mark.parametrize("seed", range(8))
def test_vtrace(seed, rho_max, c_max):
    path = Trajectory(seed)
    rhos, cs = (np.minimum(np.exp(path.log_ratios), cap) for cap in (rho_max, c_max))
    targets = [
        path.values[s]
        + sum(GAMMA ** (t - s) * cs[s:t].prod() * rhos[t] * path.deltas[t] for t in path.rest(s))
        for s in range(14)
    ]
    following = [targets[s + 1] if len(path.rest(s)) > 1 else path.futures[s] for s in range(14)]
    found = returns.vtrace(*path.arguments, path.log_ratios, gamma=GAMMA, rho_max=rho_max, c_max=c_max)
    np.testing.assert_allclose(found.targets, targets)
    np.testing.assert_allclose(
        found.advantages, rhos * (path.rewards + GAMMA * np.array(following) - path.values)
    )


def test_vtrace_on_policy_is_gae():
    path, settings = Trajectory(0), {"gamma": GAMMA, "gae_lambda": 0.8}
    found = returns.vtrace(*path.arguments, np.zeros(14), **settings)
    expected = returns.gae(*path.arguments, **settings)
    np.testing.assert_allclose(found.advantages, expected)
    np.testing.assert_allclose(found.targets, expected + path.values)


def test_columns_are_independent_and_keep_their_shape_and_precision():
    paths = [Trajectory(seed) for seed in range(6)]
    stacked = [
        np.stack(part, 1).reshape(14, 2, 3) for part in zip(*(p.arguments for p in paths), strict=True)
    ]
    found = returns.gae(stacked[0].astype(np.float32), *stacked[1:], gamma=GAMMA, gae_lambda=0.5)
    assert (found.shape, found.dtype) == ((14, 2, 3), np.float32)
    for column, path in zip(found.reshape(14, 6).T, paths, strict=True):
        np.testing.assert_allclose(
            column, returns.gae(*path.arguments, gamma=GAMMA, gae_lambda=0.5), atol=1e-5
        )


def test_lists_and_read_only_arrays_are_accepted():
    found = returns.n_step([1, 1], np.broadcast_to(10.0, 2), [0, 0], [0, 0], gamma=0.5)
    assert found.tolist() == [4, 6]


def test_a_wrong_shape_is_named():
    with pytest.raises(ConfigError, match=r"next_values has shape \(3,\)"):
        returns.n_step([1, 1], [0, 0, 0], [0, 0], [0, 0], gamma=0.5)
    with pytest.raises(ConfigError, match="at least one step"):
        returns.n_step([], [], [], [], gamma=0.5)
