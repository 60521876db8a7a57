"""Search finds values that are worked out by hand, in compiled code and in Python."""

import numpy as np
import pytest
from toy_planning import END, Tree, Walk, tree

import sounder
from sounder.tasks import ConnectFour


@pytest.fixture(params=["compiled", "python"])
def values(request, constant):
    def search(env, value=0.0, gamma=1.0, simulations=300):
        agent = constant(type(env), value)
        agent._policy.compiled = request.param == "compiled"
        return sounder.Planner(agent, simulations, gamma=gamma).search(env).values

    return search


def test_an_extra_turn_is_the_same_players(values):
    """Were node 1 the opponent's, as in a game that alternates, it would be worth -1."""
    game = tree(
        {0: (0, ([0, 0], 1), ([0, 0], 2)), 1: (0, ([1, -1],), ([-1, 1],)), 2: (1, ([1, -1],), ([-1, 1],))}
    )
    assert values(game) == pytest.approx([1, -1], abs=0.02)


def test_each_of_three_players_seeks_its_own_return(values):
    """Player 2 takes (5, 2, 1) at node 3, so player 1 goes there. Enemies of player 0 would give it 0 instead."""
    game = tree(
        {
            0: (0, ([1], 1), ([3],)),
            1: (1, ([0, 1, 9],), ([0.5], 3)),
            3: (2, ([0, 0, 0],), ([5, 2, 1],)),
        }
    )
    assert values(game) == pytest.approx([1 + 0.5 + 5, 3], abs=0.1)


def test_a_discount_counts_a_players_own_moves(values):
    """Player 0 is paid 1 and 2 before it moves again, and 4 for that move."""
    game = tree({0: (0, ([1], 1), ([0],)), 1: (1, *[([2], 2)] * 2), 2: (0, *[([4],)] * 2)})
    assert values(game, gamma=0.5) == pytest.approx([1 + 2 + 0.5 * 4, 0], abs=0.03)


def test_a_move_after_chance_depends_on_its_outcome(values):
    """Nodes 1 and 2 need opposite moves, so one plan for both would get 0.75 x 4 at most."""
    game = tree({0: (0, ([0], 1, 2, 0.25), ([0],)), 1: (0, ([4],), ([0],)), 2: (0, ([0],), ([4],))})
    assert values(game) == pytest.approx([4, 0], abs=0.1)


def test_chance_is_averaged(values):
    game = tree({0: (0, ([0], END, 1, 0.25), ([0],)), 1: (0, *[([1],)] * 2)})
    assert values(game, simulations=600)[0] == pytest.approx(0.25, abs=0.07)


def test_nothing_is_backed_up_through_an_end(values):
    assert values(Walk(left=1, prize=0.5), value=100.0).tolist() == [0.5, 1]


def test_alone_rewards_on_the_way_are_discounted(values):
    assert values(Walk(left=3, prize=0.5), gamma=0.9) == pytest.approx([0.5, 1 + 0.9 + 0.81], abs=0.03)


def test_a_time_limit_is_valued_by_the_critic(values):
    """As in training, it is no end of the world. But no step is taken past it."""
    walk = Walk(left=9, prize=50, max_steps=1)
    assert values(walk, value=10.0, gamma=0.9) == pytest.approx([50, 1 + 0.9 * 10])


def test_a_time_limit_values_every_player(values):
    """Player 1 prefers 1 and the limit, which is worth 5, to 3 and the end."""
    game = tree(
        {0: (0, ([0], 1), ([0],)), 1: (1, ([0, 3],), ([0, 1], 2)), 2: (2, ([0],), ([0],))}, max_steps=2
    )
    assert values(game, value=10.0, gamma=0.5) == pytest.approx([5, 0], abs=0.05)


def test_a_leaf_is_valued_at_each_players_own_next_turn(constant):
    """The critic gives 7 to whoever is to move. Where sums are general, that says nothing of the other player."""
    game = tree({0: (0, ([1], 1), ([2], 1)), 1: (1, *[([10, 3], 0)] * 2)}, max_steps=9)
    found = sounder.Planner(constant(Tree, 7.0), 2, gamma=0.5).search(game)
    assert found.values == pytest.approx([1 + 10 + 3.5, 2 + 10 + 3.5])


def test_where_rewards_cancel_one_value_serves_both(constant):
    found = sounder.Planner(constant(ConnectFour, 0.25), 14, gamma=1.0).search(ConnectFour())
    assert set(found.values[found.visits == 1].tolist()) == {-0.25}


def test_it_wins_and_blocks_and_keeps_to_the_mask(constant):
    planner, game = sounder.Planner(constant(ConnectFour), 400), ConnectFour()
    for column in (0, 0, 0, 0, 0, 0, 5, 1, 5, 1, 5):
        game.step(column)
    board, found = game.board.copy(), planner.search(game)
    assert (found.action, found.visits[0], found.probabilities[0], found.visits.sum()) == (5, 0, 0, 400)
    assert np.array_equal(game.board, board)
    game.step(1)
    assert planner.act(game) == 5
