import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv
from toy_envs import Endless, Match, require_member
from toy_training import batches_of, joined, pinned, small, train, weights

import sounder
from sounder import ConfigError, EnvError

LARGEST = np.finfo(np.float32).max
AWKWARD = [
    Discrete(1),
    Discrete(3, start=-1),
    MultiDiscrete([[2, 3]], np.int8),
    MultiBinary(3),
    MultiBinary([2, 2]),
    Box(-1, 1, ()),
    Box(-3, 3, (2,), np.int32),
    Box(0, 255, (2,), np.uint8),
    Box(0, 1, (2,), bool),
    Box(0.1, 0.7, (2, 2), np.float64),
    Box(-1, 1, (2,), np.float16),
    Box(-np.inf, np.inf, (2,)),
    Box(-np.inf, -5, (2,)),
    Box(-LARGEST, LARGEST, (2,)),
    Box(np.float32([0, 3]), np.float32([1e-3, 3])),
    Tuple([Dict(z=Box(0, 1, ()), a=MultiBinary(1)), Discrete(2)]),
]


class Strict(Endless):
    def __init__(self, observation_space, action_space):
        super().__init__(limit=3)
        self.observation_space, self.action_space = observation_space, action_space
        self.observation_space.seed(0)

    def reset(self, **arguments):
        super().reset(**arguments)
        return self.observation_space.sample(), {}

    def step(self, action):
        require_member(self.action_space, action)
        return self.observation_space.sample(), *super().step(action)[1:]


@pytest.mark.parametrize("space", AWKWARD, ids=str)
def test_every_action_is_in_the_space_with_its_dtype(space, tmp_path):
    observed = Discrete(2) if space == Box(-LARGEST, LARGEST, (2,)) else space
    run = train(Strict(observed, space), model=small(log_std=1, feedback=True))
    assert np.isfinite(weights(run.agent)).all()
    assert run.metrics[-1]["skipped_updates"] == 0
    agent = sounder.load(run.agent.save(tmp_path / "agent"))
    assert agent.action_space == space
    for deterministic in (True, False):
        require_member(space, agent.act(observed.sample(), deterministic=deterministic, reward=0))


@pytest.mark.parametrize(
    ("shape", "dtype", "encoder", "shown"),
    [
        ((84, 84, 3), np.uint8, "a3c", "84 × 84, 3 deep, channels last"),
        ((3, 84, 84), np.uint8, None, "84 × 84, 3 deep, channels first"),
        ((36, 36, 1), np.uint8, "nature", "36 × 36, 1 deep, channels last"),
        ((7, 7, 3), np.uint8, None, "7 × 7, 3 deep, channels last"),
        ((7, 7, 3), np.float32, None, "7 × 7, 3 deep, channels last"),
        ((40, 40), np.uint8, None, "40 × 40, 1 deep"),
        ((40, 40), np.float32, None, "40 × 40, 1 deep"),
    ],
)
def test_images_are_learnt_and_their_layout_is_shown(shape, dtype, encoder, shown, capsys):
    env = Match(Box(0, 255, shape, dtype), Discrete(2))
    algo, model = pinned("a2c", lr=3e-3, rollout=2), small(encoder=encoder)
    assert env.worst_score(train(env, algo, 320, model=model, progress=True).agent) == 1
    assert shown in capsys.readouterr().err


@pytest.mark.parametrize(
    "space",
    [spaces.OneOf([Discrete(2)]), Dict(a=spaces.OneOf([Discrete(2)]))],
)
def test_another_space_is_named_with_a_way_round(space):
    with pytest.raises(ConfigError, match=r"cannot train on the observation space OneOf.*In a wrapper"):
        train(Strict(space, Discrete(2)))


class Masked(Endless):
    def __init__(self, space, mask, source):
        super().__init__(limit=4)
        self.action_space, self.mask, self.source = space, mask, source
        if source == "method":
            self.action_masks = lambda: mask
        if source == "observation":
            self.observation_space = Dict(x=self.observation_space, action_mask=MultiBinary(len(mask)))

    def dress(self, observation):
        if self.source == "observation":
            return {"x": observation, "action_mask": self.mask}, {}
        return observation, {"action_mask": self.mask} if self.source == "info" else {}

    def reset(self, **arguments):
        return self.dress(super().reset(**arguments)[0])

    def step(self, action):
        observation, *rest, _ = super().step(action)
        observation, info = self.dress(observation)
        return observation, *rest, info


@pytest.mark.parametrize("algo", ["ppo", "nstep-q"])
@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(
    ("space", "mask", "source", "allowed"),
    [
        (Discrete(3, start=5), np.int8([1, 0, 1]), "info", {(5,), (7,)}),
        (Discrete(3), np.int8([0, 1, 1]), "observation", {(1,), (2,)}),
        (Discrete(3), [True, True, False], "method", {(0,), (1,)}),
        (MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 1])), "info", {(1, 0), (1, 2)}),
        (MultiDiscrete([2, 3]), np.array([0, 1, 1, 0, 1], bool), "method", {(1, 0), (1, 2)}),
        (MultiBinary(3), np.int8([0, 1, 2]), "info", {(0, 1, 0), (0, 1, 1)}),
    ],
)
def test_exactly_the_legal_actions_are_taken(space, mask, source, allowed, vector, algo):
    def make():
        return Masked(space, mask, source)

    env = (
        sounder.Vectorized(lambda n: SyncVectorEnv([make] * n, autoreset_mode="SameStep")) if vector else make
    )
    actions = joined(batches_of(env, algo, 64), "actions")
    assert set(map(tuple, actions.reshape(64, -1).tolist())) == allowed


@pytest.mark.parametrize(("mask", "message"), [([0, 0, 0], "allows no action"), ([1, 1], "does not fit")])
def test_an_impossible_mask_is_named(mask, message):
    with pytest.raises(EnvError, match=message):
        train(lambda: Masked(Discrete(3), np.int8(mask), "info"))
