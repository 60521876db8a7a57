"""Each step of an agent has the right reward and the right end, whenever it waits, leaves or is cut short."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from pettingzoo.utils import turn_based_aec_to_parallel
from toy_games import Ledger, Roles, Together
from toy_training import batches_of, pinned, train

import sounder


class Scripted(Together):
    """It plays a list of turns: who is in `agents`, who is shown the time, rewards, terminations, truncations."""

    def __init__(self, turns, width=1):
        self.turns, self.width = turns, width
        self.spaces = dict.fromkeys("ab", (Box(0, 9, (width,)), Discrete(2)))
        super().__init__()

    def reset(self, seed=None, options=None):
        self.t = -1
        return self.step({})[0], {}

    def step(self, actions):
        self.t += 1
        agents, shown, *rest = (*self.turns[self.t], {}, {}, {})[:5]
        self.agents = list(agents)
        return {name: np.full(self.width, self.t, np.float32) for name in shown}, *rest, {}


class Clock(torch.nn.Module):
    """Its value is the time that it is shown."""

    def __init__(self, observations, actions):
        super().__init__()
        self.policy = torch.nn.Linear(1, 2)

    def forward(self, x):
        return self.policy(x[:, :1]), x[:, 0]


def steps_of_a(turns, rollout, width=1):
    """Every different step of `a` after the first episodes: its time, reward, whether it terminated, and target."""
    algo = sounder.PPO(
        rollout=rollout, gamma=0.5, gae_lambda=0, normalize_rewards=False, normalize_advantages=False
    )
    batches = batches_of(lambda: Scripted(turns, width), algo, 60, envs=1, model=Clock)
    steps = [
        (
            each.observations[t, 0, 0],
            each.rewards[t, 0],
            each.terminated[t, 0],
            (each.advantages + each.values)[t, 0],
        )
        for each in batches
        for t in np.flatnonzero(each.valid[:, 0])
    ]
    return set(steps[2:])


YES, ALL = dict.fromkeys("ab", True), {"__all__": True}
TAKING_TURNS = [("a", "a"), ("b", "b", {"a": 1}), ("a", "a", {"a": 2}), ("b", "b", {"a": 4})]
LEAVING = [("ab", "ab"), ("b", "ab", {"a": 1}, {"a": True}), ("b", "b", {"a": 2})]
GAMES = {
    "sits out": ([*TAKING_TURNS, ("", "", {"a": 8}, YES)], {(0, 3, False, 4), (2, 12, True, 12)}),
    "stays in agents without an observation": (
        [("ab", *turn[1:]) for turn in (*TAKING_TURNS, ("", "", {"a": 8}, ALL))],
        {(0, 3, False, 4), (2, 12, True, 12)},
    ),
    "sits out a time limit": (
        [*TAKING_TURNS, ("", "ab", {}, {}, YES)],
        {(0, 3, False, 4), (2, 4, False, 4 + 4 / 2)},
    ),
    "is not shown the time limit": (
        [*TAKING_TURNS, ("", "b", {}, {}, {"b": True})],
        {(0, 3, False, 4), (2, 4, False, 4 + 2 / 2)},
    ),
    "drops out for good": (
        [("ab", "ab"), ("b", "b", {"a": 1}), ("", "b", {}, {}, YES)],
        {(0, 1, True, 1)},
    ),
    "is paid after it left": ([*LEAVING, ("", "b", {"a": 4}, YES)], {(0, 7, True, 7)}),
    "is paid after its own time limit": (
        [("ab", "ab"), ("b", "ab", {"a": 1}, {}, {"a": True}), ("b", "b"), ("", "b", {"a": 4}, YES)],
        {(0, 5, False, 5 + 1 / 2)},
    ),
    "is paid between two lives": (
        [*LEAVING, ("ab", "ab", {"a": 4}), ("", "ab", {"a": 8}, YES)],
        {(0, 7, True, 7), (3, 8, True, 8)},
    ),
    "is paid before its first move": (
        [("b", "b"), ("ab", "ab", {"a": 8}), ("", "ab", {"a": 1}, YES)],
        {(1, 1, True, 1)},
    ),
    "all are truncated": ([("ab", "ab"), ("ab", "ab", {"a": 1}, {}, ALL)], {(0, 1, False, 1 + 1 / 2)}),
    "all are terminated": ([("ab", "ab"), ("ab", "ab", {"__all__": 1}, ALL)], {(0, 1, True, 1)}),
    "its own flag comes first": (
        [("ab", "ab"), ("", "ab", {"a": 1}, ALL, {"a": True})],
        {(0, 1, False, 1 + 1 / 2)},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("rollout", [1, 5])
@pytest.mark.parametrize("name", GAMES)
def test_the_targets_of_an_agent_that(name, rollout):
    turns, expected = GAMES[name]
    assert steps_of_a(turns, rollout) == expected


def test_the_first_late_payment_is_learnt_from_once_although_a_rollout_ended_before_it():
    turns = [*LEAVING[:2], ("b", "b"), ("", "b", {"a": 4}, YES)]
    batches = batches_of(lambda: Scripted(turns), pinned("ppo", rollout=1), 3, envs=1)
    assert [each.rewards[0, 0] for each in batches if each.valid[0, 0]] == [5]


def test_each_final_observation_is_valued_where_a_batch_has_room_for_only_two():
    turns = [("ab", "ab"), ("ab", "ab"), ("", "ab", {}, {}, YES)]
    assert steps_of_a(turns, rollout=9, width=9000) == {(0, 0, False, 1 / 2), (1, 0, False, 2 / 2)}


def test_a_return_has_all_that_an_agent_was_paid_even_if_it_never_moved():
    turns = [("b", "b"), ("b", "b", {"a": 2}), ("", "b", {"a": 1, "b": 5}, YES)]
    result = sounder.evaluate("random", lambda: Scripted(turns), episodes=1)
    assert (result.mean, result.by_agent["a"].returns, result.by_agent["a"].lengths) == (4, [3], [0])


class Bequest(Ledger):
    """The first player leaves after its move, and the other's move pays it 4."""

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            self.agent_selection = "second"
        else:
            self.terminations[mover], self._cumulative_rewards[mover] = True, 1
            self._cumulative_rewards |= {"first": 4} if mover == "second" else {}


def test_pay_after_leaving_a_turn_based_game():
    *_, batch = batches_of(Bequest, pinned("ppo", rollout=3), 24, envs=1)
    assert set(batch.rewards[batch.valid[:, 0], 0]) == {5}
    assert sounder.evaluate("random", Bequest, episodes=1).by_agent["first"].mean == 5


class Interrupted(Ledger):
    """It has a variable called `state`, as PettingZoo's rock-paper-scissors does, and ends in a time limit."""

    spaces = Box(0, 9, ()), Discrete(2)

    def start(self):
        self.state = {}

    def step(self, action):
        super().step(action)
        if action is not None:
            self.terminations, self.truncations = self.truncations, self.terminations


def test_a_central_critic_sees_all_final_observations_of_a_turn_based_game():
    found = []

    class Spy(sounder.PPO):
        def update(self, learner, batch):
            found.extend(batch.final_features[batch.truncated][:, :3].tolist())

    train(Interrupted, Spy(central_critic=True, rollout=4), 16, envs=1)
    assert {tuple(row) for row in found} == {(4, 4, 4)}


def test_a_state_that_is_a_dict_needs_no_space():
    class Nested(Roles):
        def state(self):
            return {"coin": super().state(), "more": {"ones": np.ones((2, 2))}}

    agent = train(Nested, pinned("ppo", central_critic=True), 64).agent
    assert np.isfinite(agent.value(0, state={"coin": [1], "more": {"ones": np.ones((2, 2))}}))


def test_a_mask_that_the_space_leaves_out_is_obeyed():
    class Masked(Ledger):
        spaces = Dict(t=Discrete(5)), Discrete(3)

        def observe(self, agent):
            return {"t": self.t, "action_mask": np.arange(3) == self.t % 3}

        def move(self, action):
            assert action == self.t % 3
            return super().move(action)

    agents = train(Masked, steps=64).agents
    assert agents["second"].act({"t": 1, "action_mask": [0, 0, 1]}) == 2
    assert sounder.evaluate(agents, Masked, episodes=1).lengths == [4]


def test_rewards_for_nobody_are_refused():
    with pytest.raises(sounder.EnvError, match=r"rewards are for \['A'\]"):
        train(lambda: Scripted([("ab", "ab"), ("", "ab", {"A": 1}, YES)]))


@pytest.mark.filterwarnings("ignore:.*render_mode")
def test_a_turn_based_game_in_pettingzoos_parallel_form_is_played_in_turns():
    converted = sounder.evaluate("random", lambda: turn_based_aec_to_parallel(Ledger()), episodes=1)
    assert converted == sounder.evaluate("random", Ledger, episodes=1)
