"""AlphaZero learns known values, and works with the rest of a run."""

import numpy as np
import pytest
from toy_planning import Growing, Walk, tree

import sounder
from sounder._data.symmetries import rearrange, symmetries_of
from sounder.tasks import ConnectFour


def train(env, steps, algo=None, **settings):
    own = {"simulations": 8, "rollout": 4, "minibatch": 64, "updates_per_step": 0.1, "optimizer": "adam"}
    algorithm = sounder.AlphaZero(**own | {"lr": sounder.Linear(5e-3)} | (algo or {}))
    return sounder.train(
        env, algorithm, steps=steps, **{"envs": 16, "workers": 1, "progress": False} | settings
    )


def test_it_learns_each_players_move_and_value():
    nodes = {0: (0, ([1], 1), ([3],)), 1: (1, ([0, 1, 9],), ([0.5], 3)), 3: (2, ([0, 0, 0],), ([5, 2, 1],))}
    agents = train(tree(nodes), 2000, {"random_opening": 0}).agents
    turns = [(agents[f"player_{player}"], node) for player, node in enumerate((0, 1, 3))]
    assert [agent.act(node) for agent, node in turns] == [0, 1, 1]
    assert [agent.value(node) for agent, node in turns] == pytest.approx([6.5, 2, 1], abs=0.4)


def test_a_time_limit_is_not_the_end():
    """A step pays 1, for ever, and episodes are cut after 3."""
    run = train(Walk, 2000, {"gamma": 0.8, "replay_size": 200}, env_kwargs={"length": -1, "max_steps": 3})
    assert run.agent.value([0]) == pytest.approx(5, abs=0.3)


def test_openings_are_varied_and_not_learnt_from():
    """Search would never take the prize."""
    run = train(Walk, 600, {"random_opening": 1}, env_kwargs={"length": 9, "prize": -9.0})
    assert run.metrics[-1]["return_std"] > 3
    assert 0.3 < run.metrics[-1]["gradient_steps"] / (0.1 * run.steps) < 0.95


@pytest.mark.slow
def test_workers_search_as_one_process_does():
    game = tree({0: (0, ([0], 1, 2, 0.5), ([0.5],)), 1: (1, ([1],), ([0, 1],)), 2: (2, ([0],), ([2, 0, 1],))})
    seen = []
    for workers in (1, 2):
        train(game, 1, workers=workers, on_update=lambda update: seen.append(update.batch.values.copy()))
    assert seen[0].any()
    assert seen[0] == pytest.approx(seen[1], abs=1e-5)


def test_a_run_resumes_with_its_buffer_and_rating(tmp_path):
    first = train(
        ConnectFour, 600, out=tmp_path, self_play=True, model=sounder.Model(hidden=(8,), images=False)
    )
    run = sounder.resume(tmp_path, env=ConnectFour, steps=first.steps + 1, progress=False)
    assert run.metrics[-1]["replay_held"] > first.metrics[-1]["replay_held"]
    assert "rating" in run.metrics[-1]
    assert "simulations=200" in repr(sounder.Planner(sounder.load(tmp_path)["player_1"]))


def test_a_list_may_grow_in_training():
    """It grows inside a search, when the buffer already holds narrower targets."""

    class Longer(Growing):
        episodes = 0

        def reset(self, seed=None, options=None):
            self.episodes += 1
            self.more = 20 * (self.episodes > 8)
            return super().reset()

        def redraw(self, rng):
            """Episodes depend on earlier ones, but nothing is hidden."""

    run = train(Longer, 40, {"simulations": 4}, envs=2)
    assert run.metrics[-1]["replay_held"] > 40
    assert run.agent._interface.actions.logits >= 22


def test_a_symmetry_moves_the_observation_the_mask_the_action_and_the_target(constant):
    game, interface = ConnectFour(), constant(ConnectFour)._interface
    features = np.ones((1, 2, interface.observations.features), np.float32)
    interface.observations.write(board := game.step(1).observations[0], features[0, 0], np.zeros(0))
    features[0, 1], by_option = features[0, 0], np.tile(np.arange(7.0), (1, 2, 1))
    tables = {
        "features": features,
        "masks": by_option > 0,
        "fields/target": by_option,
        "actions": np.ones((1, 2, 1)),
    }
    rearrange(tables, symmetries_of(game.symmetries, interface, "it"), 2)
    assert np.array_equal(features[0, :, :84].reshape(2, 6, 7, 2), [board[:, ::-1], board])
    assert (tables["masks"].argmin(2).tolist(), by_option.argmax(2).tolist()) == ([[6, 0]], [[0, 6]])
    assert tables["actions"].ravel().tolist() == [5, 1]
    with pytest.raises(sounder.ConfigError, match="only rearranged"):
        symmetries_of(lambda board, policy: [(1 - board, policy)], interface, "it")


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        ("Pendulum-v1", {}, "one Discrete"),
        (Walk, {"model": sounder.Model(memory="gru")}, "memory"),
        (Walk, {"limits": {"left": 1}}, "limits"),
        (Walk, {"algo": {"n_step": 3}}, "n_step"),
    ],
)
def test_what_it_cannot_do_is_refused(env, settings, words):
    with pytest.raises(sounder.ConfigError, match=words):
        train(env, 10, **settings)
