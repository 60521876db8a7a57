"""Compiled, a game gives what its PettingZoo form gives."""

import numpy as np
import pytest
import toy_compiled_games as toys
from gymnasium.spaces import Discrete
from pettingzoo.test import api_test, parallel_api_test
from toy_compiled_games import Race, Tug
from toy_training import batches_of, pinned, small, train, weights

import sounder
from sounder import ConfigError, EnvError
from sounder._envs.compiled.calls import ADVANCE, REDRAW, call_entry
from sounder._envs.compiled.rules import _copy_state, rules_of
from sounder._rollout.collector import Collector

_POOL = sounder.SelfPlay(pool=3, every=100)
_COLUMNS = "steps", "episodes", "return_mean", "length_mean", "rating", "info/moves", "policy/a/return_mean"


def form_of(game):
    return lambda **settings: game(**settings).pettingzoo()


def assert_trains_alike(game, algo="ppo", steps=600, must_compile=True, **options):
    compiled = train(game, algo, steps, compiled=must_compile or None, **options)
    python = train(form_of(game), algo, steps, **options)
    for name, agent in compiled.agents.items():
        np.testing.assert_array_equal(weights(agent), weights(python.agents[name]))
    for name in _COLUMNS:
        assert compiled.metrics[-1].get(name) == pytest.approx(python.metrics[-1].get(name)), name
    return compiled


def last_legal(observation, mask):
    return 1 + np.flatnonzero(mask)[-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("game", "algo", "options"),
    [
        (Race, "ppo", {"self_play": _POOL}),
        (Race, "dqn", {}),
        (Race, "nstep-q", {"policies": {"player_1": "random"}}),
        (Race, "a2c", {"self_play": _POOL, "policies": {"player_0": "a", "player_2": "a", "player_1": "b"}}),
        (Race, pinned("ppo", central_critic=True), {}),
        (Race, "ppo", {"policies": {"player_2": last_legal}}),
        (Race, "ppo", {"on_env_error": "restart", "self_play": _POOL}),
        (Race, "ppo", {"env_kwargs": {"fault": toys.DOUBT}, "self_play": _POOL}),
        (Race, "ppo", {"env_kwargs": {"fault": toys.DOUBT_AT_START}, "self_play": _POOL}),
        (Tug, "impala", {"self_play": _POOL, "model": small(memory="gru", feedback=True)}),
    ],
)
def test_it_learns_the_same_weights_as_its_pettingzoo_form(game, algo, options):
    assert_trains_alike(game, algo, **options)


def test_no_python_runs_between_steps(monkeypatch):
    fixed = train(Race).agents["player_0"]
    monkeypatch.setattr(Collector, "step", None)
    assert train(Race, self_play=_POOL, policies={"player_0": "random"}, compiled=True).metrics[-1][
        "episodes"
    ]
    assert train(Race, policies={"player_0": fixed}, compiled=True).metrics[-1]["episodes"]


def test_it_goes_on_as_python_in_the_middle_of_its_games():
    with pytest.warns(UserWarning, match="Race is no longer compiled.*in overflow"):
        assert_trains_alike(
            Race, must_compile=False, envs=16, env_kwargs={"fault": toys.DOUBT}, self_play=_POOL
        )


@pytest.mark.parametrize("max_steps", [None, 2])
@pytest.mark.filterwarnings("error", "ignore:.*stopped at max_steps")
def test_evaluation_is_the_same(max_steps):
    players = train(Race).agents | {"player_1": last_legal, "player_2": "random"}
    compiled, python = (sounder.evaluate(players, env, max_steps=max_steps) for env in (Race, form_of(Race)))
    assert (compiled.lengths, compiled.infos, compiled.totals) == (
        python.lengths,
        python.infos,
        python.totals,
    )
    assert max_steps or compiled.by_agent == python.by_agent


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        (toys.RAISE, "it raised.*in advance.*a false start"),
        (toys.TURN, "it raised.*turn must return a player from 0 to 2, not 3"),
        (toys.REWARD, "the reward of 'player_.' is nan"),
        (toys.OBSERVATION, r"for 'player_0', observation\['die'\] is \[3\], which is outside"),
        (toys.MASK, "for 'player_.', the action mask allows no action"),
    ],
)
def test_a_fault_is_an_error_that_names_it(fault, problem):
    with pytest.raises(EnvError, match=rf"(?s)Environment \d of Race \(worker 0, step \d+\): {problem}"):
        train(Race, env_kwargs={"fault": fault}, compiled=True)


def test_one_that_raises_is_replaced():
    options = {"env_kwargs": {"fault": toys.RAISE}, "on_env_error": "restart", "max_restarts": 1000}
    assert assert_trains_alike(Race, **options).metrics[-1]["episodes"]


@pytest.mark.parametrize("env", [Race, form_of(Race)])
def test_an_illegal_move_is_refused(env):
    with pytest.raises(ConfigError, match=r"player_\d chose 1, which `legal` forbids"):
        sounder.evaluate(lambda observation: 1, env)


def test_limits_are_refused():
    with pytest.raises(ConfigError, match="Race is a CompiledGame, whose steps have no info"):
        batches_of(Race, limits={"moves": 1})


def test_check_knows_it():
    report = sounder.check(Race, seconds=0.05, show=False)
    assert (report.ok, report.compiled, report.agents) == (True, True, ["player_0", "player_1", "player_2"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pettingzoo_accepts_both_forms():
    api_test(sounder.tasks.ConnectFour().pettingzoo(), num_cycles=30)
    parallel_api_test(Tug().pettingzoo(), num_cycles=30)


def test_an_instance_plays_on_from_its_fields():
    position = Race(places=[7, 0, 0], mover=0, die=2).step(1)
    assert (position.terminated, position.due, position.rewards.tolist()) == (True, [], [1, -0.25, 0])
    assert position.info == {"moves": 1}


def test_a_copy_of_a_state_has_its_own_arrays_and_its_own_chance():
    game, rng = Race(places=[1, 2, 3], mover=1), np.random.default_rng(0)
    rules = rules_of(game)
    rows, action, rewards = rules.blank(2, rng), np.array([2]), np.zeros(3)
    rules.pack(game, rows[0])
    _copy_state(rules.arrays, rows[0].ctypes.data, rows[1].ctypes.data)
    turn = call_entry(
        rules.entry, ADVANCE, rows[1].ctypes.data, 0, action.ctypes.data, rewards.ctypes.data, 0, 0
    )
    assert (rows[0, -3:].tolist(), rows[1, -3:].tolist(), game.places.tolist()) == (
        [1, 2, 3],
        [1, 4, 3],
        [1, 2, 3],
    )
    twin = np.random.default_rng(0)
    assert (turn, rewards.tolist()) == (1 + (twin.integers(3) > 0), [0, 0, -0.5])
    call_entry(rules.entry, REDRAW, rows[1].ctypes.data, 2, 0, 0, 0, 0)
    assert 200 + twin.integers(100) in rows[1]


def test_mistakes_in_the_class_are_named():
    with pytest.raises(ConfigError, match=r"advance replaces the array .* `rewards\[:\] = ...`"):

        class Replacing(Race):
            def advance(self, action, rewards, rng):
                rewards = [1, 0, 0]
                return bool(rewards)

    with pytest.raises(ConfigError, match="The field 'turn' of Hiding would hide a method"):

        class Hiding(Tug):
            turn: int

    class Returning(Tug):
        action_space = Discrete(2)

        def advance(self, action, rewards, rng):
            return rewards, False

    with pytest.raises(TypeError, match="advance must write into `rewards` and return `terminated`"):
        Returning().step([0, 1])
    with pytest.raises(ConfigError, match="All 2 players move at once"):
        Returning().step(0)


@pytest.mark.slow
def test_workers_play_the_same_games_and_a_run_resumes(tmp_path):
    alone, shared = (
        train(Race, self_play=_POOL, compiled=True, workers=n, out=tmp_path / str(n)) for n in (1, 2)
    )
    assert alone.metrics[-1]["return_mean"] == pytest.approx(shared.metrics[-1]["return_mean"])
    resumed = sounder.resume(tmp_path / "1", env=Race, steps=600, progress=False)
    assert resumed.metrics[-1]["episodes"] > alone.metrics[-1]["episodes"]
