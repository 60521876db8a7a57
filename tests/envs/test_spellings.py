"""On random spaces, every way to spell a value gives what the clean form gives."""

import copy
import enum
import string
from collections import OrderedDict
from decimal import Decimal

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from toy_envs import leaves, require_member
from toy_training import train, weights

import sounder
from sounder._specs.text import hashed_words


class Colour(enum.Enum):
    RED = 1


KEYS = ["z", "a", 3, np.int64(7), (0, 1)]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_space(rng, observed, depth=0):
    """Observations include sentences, stacks of frames, large offsets and keys that are objects."""
    if depth < 2 and rng.random() < (0.8, 0.25)[depth]:
        parts = [random_space(rng, observed, depth + 1) for _ in range(rng.integers(2, 4))]
        keys = KEYS + [Colour.RED] * observed
        keys = [keys[n] for n in rng.permutation(len(keys))]
        return (
            spaces.Tuple(parts) if rng.random() < 0.3 else spaces.Dict(list(zip(keys, parts, strict=False)))
        )
    options = [
        spaces.Discrete(int(rng.integers(2, 5)), start=int(rng.integers(-2, 3))),
        spaces.MultiDiscrete(rng.integers(2, 4, 2)),
        spaces.MultiBinary(int(rng.integers(1, 4))),
        spaces.Box(-2, 3, pick(rng, [(), (3,), (2, 2)]), pick(rng, [np.float32, np.float64, np.int16])),
    ]
    if observed:
        options += [
            spaces.Box(0, 255, (6, 6, 3), np.uint8),
            spaces.Text(12, charset=string.ascii_lowercase + " "),
            spaces.Box(0, 255, (2, 6, 5, 3), np.uint8),
            spaces.Box(1.7e9, 1.7e9 + 1, (2,), np.float64),
        ]
    return pick(rng, options)


def spelt(value, rng):
    """The same numbers, written some other way."""
    if isinstance(value, dict):
        keys = list(value)
        return pick(rng, [dict, OrderedDict])(
            (keys[n], spelt(value[keys[n]], rng)) for n in rng.permutation(len(keys))
        )
    if isinstance(value, tuple):
        return pick(rng, [tuple, list])(spelt(part, rng) for part in value)
    if isinstance(value, str):
        return pick(rng, [str, np.str_])(value)
    ways = [
        np.ndarray.tolist,
        torch.tensor,
        lambda array: torch.tensor(array.astype(float), requires_grad=True),
        lambda array: array.astype(object),
        lambda array: array.astype(np.float64),
        lambda array: np.array(array, order="F"),
        lambda array: np.vectorize(Decimal, [object])(array.astype(float)),
    ]
    return pick(rng, ways)(np.array(value))


def random_mask(space, rng):
    if isinstance(space, spaces.Dict):
        return {key: random_mask(part, rng) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(random_mask(part, rng) for part in space)
    if isinstance(space, spaces.Discrete):
        return np.int8(np.arange(space.n) != rng.integers(space.n))
    if isinstance(space, spaces.MultiDiscrete):
        return tuple(random_mask(part, rng) for part in map(spaces.Discrete, space.nvec))
    return rng.integers(3, size=space.shape, dtype=np.int8) if isinstance(space, spaces.MultiBinary) else None


class Clean(gym.Env):
    """Random observations, and a reward that depends on every part of the action."""

    def __init__(self, observation_space, action_space, masked):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.masked = masked

    def look(self):
        self.mask = random_mask(self.action_space, self.np_random) if self.masked else None
        return self.observation_space.sample(), {"action_mask": self.mask} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        self.t = 0
        return self.look()

    def step(self, action):
        require_member(self.action_space, action)
        self.t += 1
        reward = float(
            np.float32(sum(np.sum(part, dtype=float) for _, part in leaves(self.action_space, action)))
        )
        observation, info = self.look()
        terminated = self.np_random.random() < 0.2
        return observation, reward, terminated, self.t == 4, info | {"score": reward}


class Respelt(gym.Wrapper):
    def __init__(self, *arguments):
        super().__init__(Clean(*arguments))
        self.rng = np.random.default_rng(0)
        if self.env.masked:
            self.action_masks = lambda: self.env.mask

    def reset(self, **arguments):
        return spelt(self.env.reset(**arguments)[0], self.rng), pick(self.rng, [None, {}, []])

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = {"score": spelt(np.array([info["score"]]), self.rng)}
        return (
            None if terminated else spelt(observation, self.rng),
            *(spelt(np.array(value), self.rng) for value in (reward, terminated, truncated)),
            pick(self.rng, [info, [info], *[None] * (not (terminated or truncated))]),
        )


def both_forms(seed):
    rng = np.random.default_rng(seed)
    arguments = random_space(rng, True), random_space(rng, False)
    masked = seed % 2 and not all(
        isinstance(leaf, spaces.Box) for leaf, _ in leaves(arguments[1], arguments[1])
    )
    return (lambda: Clean(*arguments, masked)), (lambda: Respelt(*arguments, masked)), rng


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_training_acting_saving_and_evaluating_agree(seed, tmp_path):
    clean, respelt, rng = both_forms(seed)
    expected, found = (train(env, "a2c", 32, envs=2) for env in (clean, respelt))
    np.testing.assert_array_equal(weights(found.agent), weights(expected.agent))
    assert found.metrics[-1]["info/score"] == expected.metrics[-1]["info/score"]
    loaded, env = sounder.load(found.agent.save(tmp_path / "agent")), clean()
    for episode in range(3):
        observation, other = env.reset(seed=episode)[0], {"mask": env.mask} if env.masked else {}
        action = loaded.act(spelt(observation, rng), **other)
        assert data_equivalence(action, expected.agent.act(observation, **other), exact=True)
        assert loaded.value(spelt(observation, rng)) == expected.agent.value(observation)
    assert sounder.evaluate(loaded, respelt, episodes=2) == sounder.evaluate(
        expected.agent, clean, episodes=2
    )


@pytest.mark.parametrize("seed", [0, 4])
def test_exports_agree(seed, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    clean, respelt, _ = both_forms(seed)
    expected, found = (train(env, "a2c", 32, envs=2).agent for env in (clean, respelt))
    file = sounder.load(found.save(tmp_path / "agent")).export(tmp_path / "agent.onnx")
    session, env = runtime.InferenceSession(file), clean()
    for episode in range(5):
        observation = env.reset(seed=episode)[0]
        parts = zip(session.get_inputs(), leaves(env.observation_space, observation), strict=True)
        inputs = {given.name: hashed_words(x) if isinstance(x, str) else x for given, (_, x) in parts}
        outputs = session.run(None, {name: np.asarray(value)[None] for name, value in inputs.items()})
        for output, (_, value) in zip(
            outputs, leaves(env.action_space, expected.act(observation)), strict=True
        ):
            np.testing.assert_allclose(output[0], value, atol=1e-5)


@pytest.mark.parametrize("seed", [2, 3])
def test_check_agrees(seed, monkeypatch):
    monkeypatch.setattr("sounder._tools.check.copies.send_to_worker", lambda *arguments: None)
    monkeypatch.setattr("sounder._tools.check.play._MOST_STEPS", 30)
    monkeypatch.setattr("sounder._tools.check.driver._COMPARED_STEPS", 10)
    expected, found = (sounder.check(env, seconds=100, show=False) for env in both_forms(seed)[:2])
    assert (found.errors, found.returns) == ([], expected.returns)
