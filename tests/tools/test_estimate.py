"""Estimates from logs of small plants, whose right answers are known."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box

import sounder
from sounder._cli import main
from sounder._tools.estimate.exposure import exposure_of, why_unknown
from sounder._tools.estimate.horizon import horizon_of
from sounder._tools.estimate.support import support_of
from sounder._tools.estimate.transitions import transitions_of
from sounder.errors import ConfigError

STEPS = 8


def tank(rule, episodes=300, kept=0.5, **more):
    """Return a log of a level from -1 to 1 that is halved and then moved by the action. Each step earns the level."""
    rng, steps = np.random.default_rng(0), []
    level = rng.uniform(-1, 1, episodes)
    for _ in range(STEPS):
        action = rule(level, rng)
        steps.append((level, action, level))
        level = kept * level + action.reshape(episodes, -1).sum(1) + rng.normal(0, 0.1, episodes)
    levels, actions, rewards = (np.stack(each, 1) for each in zip(*steps, strict=True))
    return sounder.Dataset(
        {
            "observations": levels.reshape(-1, 1),
            "actions": actions.reshape(episodes * STEPS, *actions.shape[2:]),
            "rewards": rewards.ravel(),
            "episodes": np.arange(episodes).repeat(STEPS),
        },
        **more,
    )


def held_at(action, steps=STEPS, gamma=1.0):
    """The mean level is 0 at first, and after t steps has gone 1 - 2^-t of the way to twice the action."""
    return sum(gamma**t * 2 * action * (1 - 0.5**t) for t in range(steps))


def anything(level, rng):
    return rng.uniform(-1, 1, (len(level), 1))


def coins(episodes=1500):
    """Return a log in which each step earns 1, and is the last with a chance of 1/2 after action 0, or 1/5 after 1."""
    rng, logs = np.random.default_rng(0), []
    for _ in range(episodes):
        actions = rng.integers(2, size=10)
        ends = rng.random(10) < np.where(actions, 0.2, 0.5)
        n = ends.argmax() + 1 if ends.any() else 10
        parts = {"actions": actions[:n], "rewards": np.ones(n), "terminations": ends[:n]}
        logs.append(parts | {"observations": np.zeros((n + 1, 1)), "action_masks": [[1, 1, 0]] * n})
    return sounder.Dataset(logs)


def assert_holds(guess, truth, width):
    assert guess.low <= truth <= guess.high, guess
    assert guess.high - guess.low < width, guess


def assert_cannot_tell(player, data, words, **more):
    with pytest.warns(UserWarning, match=f"cannot tell.*{words}"):
        guess = sounder.estimate(player, data, **more)
    assert math.isnan(guess.mean)
    assert (guess.low, guess.high) == (-math.inf, math.inf)
    return guess


def test_a_rule_that_beats_the_log_is_discounted():
    guess = sounder.estimate(lambda level: [0.4], tank(anything), gamma=0.7)
    assert_holds(guess, held_at(0.4, gamma=0.7), 0.9)
    assert guess.coverage > 0.95


def test_the_command_on_episodes_that_end_by_chance(tmp_path, capsys):
    log, rules = str(coins().save(tmp_path / "log.safetensors")), tmp_path / "rules.py"
    assert main(["estimate", "random", log, "--max-steps", "6", "--json"]) == 0
    guess = sounder.Estimate(**json.loads(capsys.readouterr().out))
    assert_holds(guess, sum(0.65**t for t in range(6)), 0.6)
    rules.write_text("def idle(observation):\n    return 2\n")
    assert main(["estimate", f"{rules}:idle", log]) == 2
    assert "the mask forbids" in capsys.readouterr().err


def test_a_reward_at_the_last_step_of_a_batch_whose_time_is_not_observed():
    data = tank(anything)
    last = np.arange(len(data)) % STEPS == STEPS - 1
    steps = {"observations": data.observations, "actions": data.actions, "rewards": data.rewards * last}
    guess = sounder.estimate(lambda level: [0.4], steps | {"terminations": last})
    assert_holds(guess, held_at(0.4) - held_at(0.4, STEPS - 1), 0.6)


def test_a_controller_is_reset_at_each_episode():
    class Pulse:
        def reset(self):
            self.left = 2

        def __call__(self, level):
            self.left -= 1
            return [0.5 if self.left >= 0 else 0]

    truth = held_at(0.5) - held_at(0.5, STEPS - 2)
    assert_holds(sounder.estimate(Pulse(), tank(anything)), truth, 1.5)


@pytest.mark.filterwarnings("ignore:.*stopped at max_steps")
def test_an_agent_with_memory_is_estimated_as_it_would_be_evaluated():
    env, model = "Pendulum-v1", sounder.Model(memory="gru", memory_size=4, feedback=True)
    agent = sounder.train(env, steps=64, envs=1, workers=1, model=model, progress=False).agent
    data = sounder.record(agent, env, episodes=300, max_steps=5, deterministic=False)
    truth = sounder.evaluate(agent, env, episodes=500, max_steps=5, seed=1000).mean
    assert_holds(sounder.estimate(agent, data), truth, 0.3 * abs(truth))


def without_dynamics(actions, rewards, length=10, sensors=2):
    sensed = np.random.default_rng(1).normal(size=(len(rewards), sensors))
    return {
        "obs": sensed,
        "actions": actions,
        "rewards": rewards,
        "episodes": np.arange(len(rewards)) // length,
    }


def test_the_interval_holds_just_under_a_cliff():
    actions = np.random.default_rng(0).uniform(-1, 1, 3000)
    log = without_dynamics(actions[:, None], np.where(actions > 0.5, -5, 2 * actions))
    assert_holds(sounder.estimate(lambda _: [0.49], log), 9.8, 120)


def test_the_interval_allows_for_more_of_a_rare_failure_than_the_log_happened_to_have():
    actions, failures = np.arange(3000) % 10 == 3, np.arange(3000) == 1000  # None came after the rare action.
    guess = sounder.estimate(lambda _: 1, without_dynamics(actions * 1, 1 + actions / 2 - 100 * failures))
    assert_holds(guess, 10 * (1.5 - 100 * 2 / 300), 40)


@pytest.mark.parametrize(("length", "sensors"), [(1, 2), (5, 12)])
def test_the_extremes_of_short_episodes_are_not_taken_for_the_edge_of_the_log(length, sensors):
    rng, actions = np.random.default_rng(0), np.arange(2000) % 2
    data = sounder.Dataset(without_dynamics(actions, actions * 1.0, length, sensors))
    horizon = horizon_of(data, 1.0, None)
    support = support_of(log := transitions_of("random", data, horizon.clock, True, rng), rng)
    assert why_unknown(log, support, exposure_of(log, support, horizon, 1.0, rng), horizon) is None


TABLE = pd.DataFrame(
    {
        "batch": np.arange(60) // 10,
        "step": np.arange(60) % 10,
        "heat": np.arange(60.0),
        "shift": ["night", "day", "day"] * 20,
        "valve": ["open", "shut"] * 30,
        "profit": 1.0,
    }
)
NAMED = {"actions": ["valve"], "rewards": "profit", "episodes": "batch"}


@pytest.mark.parametrize(
    ("observations", "rule"),
    [
        (["heat", "shift"], lambda row: "open" if row["shift"] == "day" else "shut"),
        (["heat", "shift"], lambda row: {"valve": "shut" if row["shift"] != "Day" else "Open"}),
        (["heat", "shift"], lambda row: 0 if row["shift"] == 0 else 1),
        (["shift"], lambda shift: ["open", "shut"][shift]),
        (["step", "heat"], lambda row: "open" if row["heat"] % 3 and row[1] % 3 else "shut"),
    ],
)
def test_a_rule_may_use_the_names_and_the_text_of_a_table(observations, rule):
    data = sounder.Dataset(TABLE, observations=observations, **NAMED)
    log = transitions_of(rule, data, 10, True, np.random.default_rng(0))
    assert log.chosen[log.steps, 0].tolist() == (TABLE["shift"] == "night").tolist()


def test_missing_rows_count_towards_the_time_and_later_steps_than_asked_for_are_left_out():
    holed = TABLE.assign(heat=TABLE.heat.mask(TABLE.index % 7 == 2)).drop(index=[14, 15])
    data = sounder.Dataset(holed, observations=["heat"], **NAMED, skip_empty=True)
    horizon = horizon_of(data, 1.0, None)
    assert (horizon.limits.tolist(), horizon.clock) == ([10], 10)
    assert data._steps.times.tolist() == [x % 10 for x in data.observations[data._steps.firsts, 0]]
    data = tank(anything)
    log = transitions_of("random", data, horizon_of(data, 1.0, 3).clock, True, np.random.default_rng(0))
    assert log.goes_on[log.steps].tolist() == [True, True, False] * 300


def test_exports_say_what_the_columns_and_the_codes_are(tmp_path):
    frame = TABLE.replace({"night": "*/ é\n??/"})
    agent = sounder.train(
        sounder.Dataset(frame, observations=["heat", "shift"], **NAMED), "bc", steps=1, progress=False
    ).agent
    for name, read in (("policy.c", "policy.h"), ("policy.py", "policy.py")):
        text = agent.export(tmp_path / name).with_name(read).read_text()
        assert r'is the column "shift": 0 is "\u002a/ \u00e9' in text
        assert 'action is the column "valve": 0 is "open", 1 is "shut"' in text


def narrow(level, rng):
    return rng.uniform(-0.2, 0.2, (len(level), 1))


def by_the_level(level, rng):
    return np.where(level > 0, -0.5, 0.5)[:, None] + narrow(level, rng) / 4


def together(level, rng):
    return anything(level, rng).repeat(2, 1) / 2


@pytest.mark.parametrize(
    ("logged", "player", "words"),
    [
        (narrow, lambda level: [0.8], "never does"),
        (together, lambda level: [0.3, -0.3], "never does"),
        (by_the_level, lambda level: [0.5 if level[0] > 0 else -0.5], "does not do there"),
        (
            lambda level, rng: (level > 0).astype(int) * -1,
            lambda level: -int(level[0] <= 0),
            "does not do there",
        ),
    ],
)
def test_what_the_log_never_did_gets_no_number(logged, player, words):
    assert assert_cannot_tell(player, tank(logged), words).coverage < 0.15


def test_a_function_is_clipped_only_to_bounds_that_were_given():
    data = tank(narrow, action_space=Box(-0.2, 0.2, (1,)))
    log = transitions_of(lambda level: [0.8], data, None, True, np.random.default_rng(0))
    assert np.allclose(log.layout.env_actions(log.chosen), 0.2)


def test_familiar_actions_that_lead_beyond_the_log_get_no_number():
    guess = assert_cannot_tell(lambda level: [0.95], tank(anything, kept=1), "beyond those of the log")
    assert guess.coverage > 0.95


def test_a_last_reward_of_unflagged_episodes_is_not_dropped_in_silence():
    logs = [
        {"obs": np.zeros((n, 1)), "actions": [0] * n, "rewards": [-1] * (n - 1) + [50]} for n in range(3, 9)
    ]
    assert_cannot_tell("random", logs, "terminations=True")


def test_a_player_that_outlasts_the_log_needs_a_time_limit():
    lengths = [1, 2, 3] * 50
    logs = [
        {"obs": np.zeros((n, 1)), "actions": [1] * (n - 1) + [0], "rewards": np.ones(n), "terminated": True}
        for n in lengths
    ]
    assert_cannot_tell(lambda _: 1, logs, "max_steps=")
    assert_holds(sounder.estimate(lambda _: 1, logs, max_steps=40), 40, 12)


@pytest.mark.parametrize(
    ("lengths", "terminated", "limits", "is_known", "clock"),
    [
        ([9, 9, 9, 4], [0, 0, 0, 0], [9], True, 9),  # The recording stopped during the last.
        ([9, 9, 9], [1, 1, 1], [9], True, 9),
        ([9, 2, 3, 5, 4], [0, 1, 1, 1, 0], [9], True, None),
        ([5, 7, 9], [0, 0, 0], [5, 7, 9], True, None),
        ([5, 7, 9, 2], [1, 1, 1, 0], [36], False, None),
    ],
)
def test_the_time_limit_comes_from_the_log(lengths, terminated, limits, is_known, clock):
    logs = [
        {"obs": np.zeros((n, 1)), "actions": [0] * n, "rewards": np.ones(n), "terminated": bool(flag)}
        for n, flag in zip(lengths, terminated, strict=True)
    ]
    horizon = horizon_of(sounder.Dataset(logs), 1.0, None)
    assert (horizon.limits.tolist(), *horizon[1:]) == (limits, is_known, clock)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rewards": None}, "no rewards"),
        ({"episodes": None}, "max_steps=, or for a discounted"),
        ({"observations": np.zeros((6000, 50, 50), np.uint8)}, "large images"),
    ],
)
def test_refusals(changes, words):
    ones = np.ones(6000)
    log = {
        "observations": ones,
        "actions": ones,
        "rewards": ones,
        "episodes": np.arange(6000) // 10,
    } | changes
    with pytest.raises(ConfigError, match=words):
        sounder.estimate("random", {name: part for name, part in log.items() if part is not None})
