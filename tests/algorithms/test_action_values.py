"""Values of actions under masks, of actions with several parts, and of an observation that never changes."""

import gc
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete
from toy_envs import Endless, Match
from toy_training import pinned, small, train, weights

import sounder

CLIMBING = np.array([[11, -30, 0], [-30, 7, 6], [0, 0, 5.0]])
"""The best pair has the options that are worst on average."""


class Pair(Endless):
    action_space = MultiDiscrete([3, 3])

    def action_masks(self):
        return np.ones(6, bool)

    def step(self, action):
        return np.zeros(1, np.float32), CLIMBING[tuple(action)], True, False, {}


def only(first, second):
    return np.concatenate([np.eye(3, dtype=bool)[first], np.eye(3, dtype=bool)[second]])


@pytest.mark.parametrize(
    "algo",
    [
        pinned("dqn", first_epsilon=1, final_epsilon=1),
        pinned("dqn", final_epsilon=1, dueling=False, double=False),
        pinned("sac", temperature=100, tune_temperature=False),
        pinned("nstep-q", final_epsilons=(1.0,), lr=sounder.Linear(3e-2)),
    ],
    ids=["dqn", "plain dqn", "sac", "nstep-q"],
)
def test_each_combination_of_parts_has_its_own_value(algo):
    agent = train(Pair, algo, 12_000 if isinstance(algo, sounder.NStepQ) else 2500).agent
    found = [[agent.value([0], mask=only(first, second)) for second in range(3)] for first in range(3)]
    np.testing.assert_allclose(found, CLIMBING, atol=0.3)
    if not isinstance(algo, sounder.SAC):
        assert agent.act([0], mask=[1] * 6).tolist() == [0, 0]
        assert agent.act([0], mask=[1, 1, 1, 0, 1, 1]).tolist() == [1, 1]


def test_of_two_equally_good_combinations_one_is_chosen_whole(tmp_path):
    agent = train(Pair, pinned("dqn", dueling=False), 0).agent
    views = agent._policy.network.graph.layout.views(weights(agent))
    views["policy.weight"][:], views["actor.joint.bias"][[1, 3]] = 0, 1
    assert agent.act([0], mask=[1] * 6).tolist() == [0, 1]
    agent.export(tmp_path / "policy.py")  # It raises if the module disagrees with the agent.


class MaskedParts(Match):
    def __init__(self):
        super().__init__(None, MultiDiscrete([2, 3]))

    def action_masks(self):
        return np.ones(5, bool)


@pytest.mark.parametrize(
    ("algo", "actions", "values"),
    [
        ("dqn", [[0, 0], [0, 0], [1, 1]], [0.12731, -0.05709, -0.04388]),
        ("sac", [[1, 2], [0, 0], [1, 2]], [0.31066, 0.2212, 0.31066]),
    ],
)
def test_an_agent_whose_parts_were_valued_apart_acts_as_it_did_and_can_learn_combinations(
    algo, actions, values
):
    saved = sounder.load(Path(__file__).parents[1] / "fixtures" / "format-2" / f"{algo}-parts.safetensors")
    started = train(MaskedParts, algo, 0, init=saved).agent
    masks = [1] * 5, [1, 0, 1, 0, 0], [0, 1, 0, 1, 1]
    assert [saved.value([1, 0, -1], mask=mask) for mask in masks] == pytest.approx(values, abs=1e-4)
    for agent in (saved, started):
        assert [agent.act([1, 0, -1], mask=mask).tolist() for mask in masks] == actions
    assert started._architecture.combinations == 6


class Rooms(Endless):
    """In the hall, take 2 and stop, or go on to the room with its prize of 10 locked. Some start in the room."""

    observation_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(2))
        return self.place, {"action_mask": np.ones(2, np.int8)}

    def step(self, action):
        if self.place or action:
            return 1, [[0, 2.0], [1.0, 10.0]][self.place][action], True, False, {}
        self.place = 1
        return 1, 0.0, False, False, {"action_mask": np.int8([1, 0])}


def test_a_dueling_value_is_the_same_under_any_mask():
    agent = train(Rooms, pinned("dqn", n_step=1), 2000).agent
    masks = [1, 0], [0, 1], [1, 1]
    found = [[agent.value(place, mask=mask) for mask in masks] for place in range(2)]
    np.testing.assert_allclose(found, [[0.9, 2, 2], [1, 10, 10]], atol=0.1)


def test_the_value_of_a_constant_observation_is_learnt_through_relus():
    algo = pinned("dqn", gamma=0.8, lr=sounder.Linear(2e-3), normalize_rewards=False)
    agent = train(lambda: Endless(10, 2.0), algo, 3000, model=small(hidden=(32, 32), activation="relu")).agent
    assert agent.value([0]) == pytest.approx(10, abs=0.1)


def test_the_buffer_is_freed_when_train_returns():
    gc.disable()
    tracemalloc.start()
    try:
        run = train(Endless, pinned("dqn", replay_size=5_000_000), 8)
        held, most = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert run.steps
    assert held < most - 100e6


def test_a_buffer_that_the_system_denies_is_refused(monkeypatch):
    def denied(*shape):
        raise MemoryError

    monkeypatch.setattr("sounder._learning.sources.Replay", denied)
    with pytest.raises(sounder.ConfigError, match=r"more than this process may have. Lower replay_size"):
        train(Endless, "dqn")
