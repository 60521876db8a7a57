import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toy_envs import Endless, MaskedCue, Match, require_member
from toy_training import train

import sounder
from sounder import ConfigError


class Countdown(Endless):
    """The episode from seed `k` has `k + 2` steps. One dict and one array serve as every info."""

    def reset(self, *, seed=None, options=None):
        self.limit = 2 + (seed or 0)
        self.info = {"left": np.zeros(1), "name": "countdown"}
        return super().reset(seed=seed)[0], self.info

    def step(self, action):
        *result, _ = super().step(action)
        self.info["left"][0], self.info["t"] = self.limit - self.t, self.t
        return *result, self.info


def vector(make, mode):
    return sounder.Vectorized(lambda n: SyncVectorEnv([make] * n, autoreset_mode=mode))


FORMS = {"plain": lambda make: make} | {m.name: lambda make, m=m: vector(make, m) for m in AutoresetMode}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    "player", ["agent", "random", lambda observation: 0], ids=["agent", "random", "rule"]
)
def test_infos_are_those_of_each_episodes_last_step_even_at_the_cap(form, player):
    player = train(Countdown, steps=0).agent if player == "agent" else player
    with pytest.warns(UserWarning, match="1 of 4"):
        result = sounder.evaluate(player, form(Countdown), episodes=4, max_steps=4)
    found = [(info["t"], info["left"][0], info["name"]) for info in result.infos]
    assert found == [(t, left, "countdown") for t, left in ((2, 0), (3, 0), (4, 0), (4, 1))]


@pytest.mark.slow
def test_infos_come_back_from_a_process_of_their_own_whatever_they_hold():
    class Locked(Endless):
        def step(self, action):
            return *super().step(action)[:4], {"t": self.t, "lock": threading.Lock()}

    (info,) = sounder.evaluate(lambda observation: 1, lambda: Locked(3), episodes=1, step_timeout=60).infos
    assert (info["t"], "lock object" in info["lock"]) == (3, True)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(
    ("name", "rule"), [("CartPole-v1", lambda o: o[2] + o[3] > 0), ("Pendulum-v1", lambda o: -3 * o[2])]
)
def test_a_function_scores_as_in_a_plain_loop(form, name, rule):
    env, expected = gym.make(name), []
    for episode in range(2):
        observation, over, total = env.reset(seed=5 + episode)[0], False, 0
        while not over:
            action = np.reshape(rule(observation), env.action_space.shape).astype(env.action_space.dtype)
            observation, reward, *ends, _ = env.step(action[()])
            over, total = any(ends), total + reward
        expected.append(total)
    result = sounder.evaluate(rule, form(lambda: gym.make(name)), episodes=2, seed=5)
    assert result.returns == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_function_sees_text_and_float64_as_they_are(form):
    space = spaces.Dict(word=spaces.Text(5), x=spaces.Box(0, 1, (2,), np.float64))
    env = Match(space, spaces.Tuple([spaces.Discrete(3, start=4), spaces.Box(0, 9, (2,))]))

    def rule(observation):
        case = [each["word"] for each in env.observations].index(observation["word"])
        np.testing.assert_array_equal(observation["x"], env.observations[case]["x"])
        return env.answers[case]

    assert sounder.evaluate(rule, form(lambda: Match(space, env.action_space))).mean == pytest.approx(1)


def test_act_is_a_function_like_any_other_and_is_given_the_mask():
    agent = train(MaskedCue).agent
    assert sounder.evaluate(agent.act, MaskedCue) == sounder.evaluate(agent, MaskedCue)


@pytest.mark.parametrize("action", [None, 2, 0.5, [0, 1], "left"])
def test_a_function_that_gives_no_action_is_blamed_for_it(action):
    with pytest.raises(ConfigError, match=r"Your function did not give an action.*Discrete\(2\)"):
        sounder.evaluate(lambda observation: action, "CartPole-v1")


@pytest.mark.parametrize("from_reset", [True, False])
def test_chance_is_uniform_among_legal_actions_and_repeats_for_a_seed(from_reset):
    taken = []

    class Watched(Endless):
        action_space = spaces.Tuple([spaces.Discrete(3), spaces.Box(2, 6, (1,))])

        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed)[0], {"action_mask": np.array([1, 0, 1])} if from_reset else {}

        def step(self, action):
            require_member(self.action_space, action)
            taken.append((action[0], action[1][0]))
            return *super().step(action)[:4], {"action_mask": np.array([1, 0, 1])}

    for seed in (0, 0, 1):
        sounder.evaluate("random", lambda: Watched(600), episodes=1, seed=seed)
    first, again, other = np.reshape(taken, (3, 600, 2))[:, 1:]
    assert (first == again).all()
    assert (first != other).any()
    assert np.bincount(first[:, 0].astype(int)) == pytest.approx([300, 0, 300], rel=0.15)
    assert np.quantile(first[:, 1], [0.25, 0.5, 0.75]) == pytest.approx([3, 4, 5], abs=0.3)
