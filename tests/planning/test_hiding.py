"""Search knows no more than the player."""

import copy
import random

import numpy as np
import pytest
from toy_planning import Blurred, Coin, Derived, Drawn, Redrawn, Tree, tree

import sounder
from sounder.tasks import LeducPoker


def search(agent, env, simulations=200):
    return sounder.Planner(agent, simulations, gamma=1.0).search(env, *env.reset(seed=3))


@pytest.mark.parametrize("source", ["np_random", "generator", "legacy", "bound", "closure", "global"])
def test_a_coin_toss_stays_at_one_half(constant, source):
    env = Coin(source)
    assert search(constant(Coin), env).values == pytest.approx([0.5, 0.5], abs=0.15)


@pytest.mark.parametrize("source", ["np_random", "bound", "closure", "global"])
def test_search_uses_up_none_of_the_environments_numbers(constant, source):
    tosses = []
    for searches in (False, True):
        np.random.seed(0)
        env = Coin(source)
        search(constant(Coin), env, 3) if searches else env.reset(seed=3)
        tosses.append([env.step(0)[1] for _ in range(20)])
    assert tosses[0] == tosses[1]


def test_a_planner_calls_no_better_than_chance(constant):
    result = sounder.evaluate(sounder.Planner(constant(Coin), 2), Coin, episodes=100)
    assert 0.35 < result.mean < 0.65


def test_a_copy_that_keeps_the_generator_is_refused(constant):
    class Careless(Coin):
        def __deepcopy__(self, memo):
            twin = copy.copy(self)
            twin.generator = copy.deepcopy(self.generator)
            return twin

    with pytest.raises(sounder.ConfigError, match="copy of its generator"):
        search(constant(Coin), Careless("generator"))


def test_a_state_that_copies_share_is_refused(constant):
    class Shared(Derived):
        def step(self, action):
            type(self).paid += 1
            return super().step(action)[0], self.paid, not self.coins, False, {}

        def reset(self, seed=None, options=None):
            type(self).paid = 0
            return super().reset(seed)

    with pytest.raises(sounder.ConfigError, match="does not play as the original"):
        search(constant(Coin), Shared())


GENERATORS = {
    "its own": lambda self, seed: self.np_random,
    "default_rng": lambda self, seed: np.random.default_rng(seed),
    "RandomState": lambda self, seed: np.random.RandomState(seed),
    "global": lambda self, seed: random,
    "spawned": lambda self, seed: self.np_random.spawn(1)[0],
}


@pytest.mark.parametrize("make", GENERATORS.values(), ids=GENERATORS)
def test_a_future_that_is_drawn_ahead_is_refused_and_one_that_is_shown_is_not(constant, make):
    with pytest.raises(sounder.ConfigError, match=r"hides what it draws at the start.*redraw\(self, rng\)"):
        search(constant(Coin), Drawn(make))
    assert search(constant(Coin), Derived(make), 60).values.max() == pytest.approx(3, abs=0.3)


def test_a_generator_that_cannot_be_followed_is_refused(constant):
    with pytest.raises(sounder.ConfigError, match="cannot follow"):
        search(constant(Coin), Drawn(lambda self, seed: random.Random(seed)))


class Shoe(Coin):
    """The coins are tossed ahead, for many episodes."""

    coins = ()

    def reset(self, seed=None, options=None):
        result = super().reset(seed)
        self.coin, *self.coins = self.coins or (self.np_random.random(99) < 0.5).tolist()
        return result

    def step(self, action):
        return np.zeros(1, np.float32), float(action == self.coin), True, False, {}


def test_a_deck_that_outlasts_an_episode_is_refused(constant):
    with pytest.raises(sounder.ConfigError, match="from one episode to the next"):
        search(constant(Coin), Shoe())


def test_players_may_begin_by_turns(constant):
    class Rotating(Tree):
        def start(self, rng):
            self.node, self.movers[0] = 0, (self.movers[0] + 1) % 3

    (env := Rotating(payoffs=np.ones((8, 2, 3))).pettingzoo()).reset()
    assert sounder.Planner(constant(Tree), 4).search(env).values.tolist() == [1, 1]


def test_noise_in_an_observation_is_refused(constant):
    with pytest.raises(sounder.ConfigError, match="noise"):
        search(constant(Coin), Blurred())


def test_what_is_redrawn_is_not_known(constant):
    assert search(constant(Coin), Redrawn(), 400).values == pytest.approx([1.5, 1.5], abs=0.25)


def test_a_redraw_of_the_screen_is_not_taken_for_one_of_the_secret(constant):
    class Painted(Drawn):
        def redraw(self, surface=None):
            raise AssertionError("Search has no use for the screen.")

    with pytest.raises(sounder.ConfigError, match="hides what it draws at the start"):
        search(constant(Coin), Painted())


def test_a_secret_move_is_refused(constant):
    pennies = {0: (0, ([0], 1), ([0], 2)), 1: (1, ([1, -1],), ([-1, 1],)), 2: (1, ([-1, 1],), ([1, -1],))}
    (planner := sounder.Planner(constant(Tree))).act(tree(pennies))  # Only a table tells the two apart.
    with pytest.raises(sounder.ConfigError, match="hides a move of player_0 from player_1"):
        planner.act(tree(pennies, shown=[0, 1, 1, 3, 4, 5, 6, 7]))


def test_a_changed_setting_is_tested_again_and_a_count_of_steps_is_not(constant):
    class Counting(Derived):
        hides, steps = False, 0

        def pop(self):
            self.steps += 1
            return self.coins.pop() if self.hides else super().pop()

    planner, env = sounder.Planner(constant(Coin), 2), Counting()
    observation, info = env.reset()
    for _ in range(2):
        env.step(planner.act(env, observation, info))
    assert [len(natures) for _, natures in planner._policy.natures.values()] == [1]
    env.hides = True
    with pytest.raises(sounder.ConfigError, match="hides"):
        planner.act(env, observation, info)


def test_poker_is_searched_without_the_other_card(constant):
    """Games that differ only in what the mover cannot see give the same search."""
    planner, game, found = sounder.Planner(constant(LeducPoker), 3000), LeducPoker(), {}
    for seed in range(12):
        own = game.reset(seed=seed).observations[0].tobytes()
        found.setdefault(own, []).append(planner.search(game).values)
    assert max(np.nanmax(np.ptp(values, axis=0)) for values in found.values()) < 0.6


def test_training_is_refused_too():
    with pytest.raises(sounder.ConfigError, match="hides"):
        sounder.train("Blackjack-v1", "alphazero", steps=10, envs=2, workers=1, progress=False)


def test_a_state_that_is_shown_in_fewer_digits_is_not_hidden():
    algorithm = sounder.AlphaZero(simulations=2, rollout=2)
    assert sounder.train("CartPole-v1", algorithm, steps=4, envs=2, workers=1, progress=False).steps == 4
