import warnings
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text
from toy_envs import Cue, Endless, MaskedCue, Match
from toy_training import small, train

import sounder
from sounder._cli import main

SETTINGS = {"lr": sounder.Linear(1e-2), "gamma": 0.9, "minibatch": 64, "updates_per_step": 0.5}


def imitate(env, teacher, steps=1500, **settings):
    return sounder.imitate(
        env, teacher, steps=steps, **{"model": small(), "workers": 1, **SETTINGS} | settings
    )


def visible():
    return Cue(length=3, visible=True, offset=1000.0)


def name_the_cue(observation):
    return int(observation[0] > 1000)


def test_a_function_is_cloned_with_its_normalisers_and_its_values():
    run = imitate(visible, name_the_cue)
    assert sounder.evaluate(run.agent, visible, episodes=20).mean == 1
    assert [run.agent.value([999, 1000 + last]) for last in (0, 1)] == pytest.approx([0.85, 1], abs=0.06)
    assert 0.98 < run.agent.probabilities([999, 1000])[0] < 0.999  # It is left a little doubt.
    assert run.findings == []
    returns = []
    train(
        visible,
        "ppo",
        1000,
        init=run.agent,
        on_update=lambda update: returns.append(update.metrics["return_mean"]),
    )
    assert min(returns) > 0.9


@pytest.mark.parametrize("distribution", ["gaussian", "squashed", "beta"])
def test_a_continuous_student_keeps_some_noise(distribution):
    env = Match(Discrete(2), Box(0, 400, (2,)))
    model = small(distribution=distribution)
    agent = imitate(env, lambda case: [[100, 250], [300, 150]][case], model=model).agent
    for case, wanted in enumerate([[100, 250], [300, 150]]):
        mean, deviation = agent.probabilities(case)
        assert (*mean, *deviation) == pytest.approx((*wanted, 10, 10), abs=4)


def test_a_teacher_that_is_clipped_is_cloned_as_the_line_that_it_is():
    """A network without hidden layers can fit it only if means beyond the bounds cost nothing."""
    env = Match(Discrete(2), Box(-1, 1, (1,)))
    wide = gym.wrappers.TransformObservation(env, lambda _: env.np_random.uniform(-1, 1, 1), Box(-1, 1, (1,)))
    agent = imitate(wide, lambda x: np.clip(3 * x, -1, 1), 3000, model=sounder.Model(hidden=())).agent
    assert agent.act([0.2]) == pytest.approx([0.6], abs=0.03)


def test_a_students_normaliser_stays_put_when_it_goes_on_elsewhere():
    student = imitate(visible, name_the_cue).agent
    later = train(lambda: Cue(length=3, visible=True, offset=1001.0), "ppo", 1000, init=student).agent
    assert later._policy.scaling.mean == pytest.approx(student._policy.scaling.mean, abs=0.05)


def test_an_agent_with_memory_and_masks_teaches_a_student_with_another_network():
    teacher = train(MaskedCue, "ppo", 5000, model=small(memory="lstm", feedback=True)).agent
    student = imitate(MaskedCue, teacher, 2500, model=small(memory="gru")).agent
    assert sounder.evaluate(student, MaskedCue, episodes=20).mean == 1


def test_a_function_gets_the_mask_if_it_asks_and_must_obey_it():
    def last_legal(observation, mask):
        return {"choice": np.flatnonzero(mask)[-1], "number": [0.5]}

    agent = imitate(MaskedCue, last_legal, 600).agent
    assert agent.act([1, 0], mask=[1, 1, 1])["choice"] == 2
    with pytest.raises(sounder.ConfigError, match="action that the mask forbids"):
        imitate(MaskedCue, lambda observation: {"choice": 2, "number": [0]})


STRUCTURED = Match(Dict(a=Discrete(3), b=Box(-9, 9, (2,))), Dict(choice=Discrete(3), number=Box(-2, 2, (1,))))


def stacked(members):
    return {key: np.array([member[key] for member in members]) for key in members[0]}


@pytest.mark.parametrize(
    "form",
    [
        lambda seen, done: {"observations": [seen], "actions": [done]},
        lambda seen, done: {"observations": (seen, seen), "actions": (done,), "rewards": [1]},
        lambda seen, done: SimpleNamespace(
            observations=stacked([seen, seen]),
            actions=stacked([done]),
            rewards=np.ones(1),
            terminations=[True],
        ),
    ],
    ids=["lists", "with rewards", "as Minari has them"],
)
def test_demonstrations_in_any_form(form):
    episodes = (form(*pair) for pair in zip(STRUCTURED.observations, STRUCTURED.answers, strict=True))
    agent = imitate(STRUCTURED, episodes).agent
    assert STRUCTURED.worst_score(agent) > 0.97
    assert agent.value(STRUCTURED.observations[0]) == pytest.approx(0.97, abs=0.06)


def test_demonstrations_teach_memory():
    episodes = [
        {"observations": np.array([[2 * cue - 1, 0], [0, 0], [0, 1]]), "actions": [0, 0, cue]}
        for cue in (0, 1)
    ]
    agent = imitate(lambda: Cue(3), episodes, model=small(memory="lstm")).agent
    assert sounder.evaluate(agent, lambda: Cue(3), episodes=20).mean == 1


class Counter(Endless):
    """It shows the time, and ends after four steps. Action 0 is legal at the first only."""

    observation_space, action_space = Discrete(5), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {"action_mask": np.int8([1, 1])}

    def step(self, action):
        self.t += 1
        return self.t, 1.0, self.t == 4, False, {"action_mask": np.int8([0, 1])}


def test_a_flat_log_with_masks_gives_the_right_values_and_preferences():
    times = np.tile(np.arange(4), 10)
    log = {"observations": times, "actions": times > 0, "rewards": np.ones(40), "terminations": times == 3}
    agent = imitate(Counter, log | {"action_masks": np.int8([times == 0, times >= 0]).T}).agent
    assert [agent.value(time) for time in range(4)] == pytest.approx([3.439, 2.71, 1.9, 1], abs=0.1)
    assert agent.probabilities(2, mask=[1, 1])[0] > 0.3  # It was never passed over there.
    with pytest.warns(UserWarning, match="the log has none"):
        imitate(Counter, log, 0)


@pytest.mark.filterwarnings("ignore:100% of the logged actions are beyond")
@pytest.mark.parametrize("teacher", [lambda case: [5.0], {"observations": [0, 1], "actions": [[5.0], [5.0]]}])
def test_an_action_beyond_a_bound_is_learnt_as_that_bound(teacher):
    agent = imitate(Match(Discrete(2), Box(-1, 1, (1,))), teacher, 600).agent
    assert min(agent.act(case) for case in (0, 1)) > 0.95


@pytest.mark.parametrize(
    ("bound", "shift", "words"),
    [(np.inf, 0, "mean 0 and deviation 1"), (900, 0, "outside its space"), (900, 1000, None)],
)
def test_standardised_demonstrations_are_noticed(bound, shift, words):
    space = Box(1000 - bound, 1000 + bound, (2,))
    log = {"observations": shift + np.float32([[1, -1], [-1, 1]]), "actions": [0, 1]}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        imitate(gym.wrappers.TransformObservation(visible(), lambda x: x, space), log, 600)
    assert [words in str(each.message) for each in caught] == ([True] if words else [])


class Remembering:
    """It names the first observation's cue, which it forgets only when it is reset."""

    def reset(self):
        self.cue = None

    def act(self, observation):
        self.cue = int(observation[0] > 0) if self.cue is None else self.cue
        return self.cue


def test_a_teacher_that_keeps_state_follows_one_episode_at_a_time():
    assert sounder.evaluate(Remembering().act, lambda: Cue(3)).mean == 1
    with pytest.warns(UserWarning, match="keeps state"):
        agent = imitate(lambda: Cue(3), Remembering().act, model=small(memory="lstm")).agent
    assert sounder.evaluate(agent, lambda: Cue(3), episodes=20).mean == 1


class Orders(Endless):
    observation_space = Dict(order=Text(20, charset="abcdefghijklmnopqrstuvwxyz "))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"order": f"go {self.np_random.choice(['left', 'right'])}"}, {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


def test_a_teacher_reads_text_as_the_environment_gave_it():
    agent = imitate(Orders, lambda observation: int("right" in observation["order"]), 400).agent
    assert [agent.act({"order": order}) for order in ("go left", "go right")] == [0, 1]


@pytest.mark.parametrize(
    ("teacher", "words"),
    [
        ([], "hold no episode"),
        ("runs/expert", "teacher must be an Agent"),
        ([{"observations": [[0]] * 2}], "episode 0 of the demonstrations, `actions` is missing"),
        ([{"observations": [[0]] * 4, "actions": [0]}], "4 observations and 1 actions"),
        (
            [{"observations": [[0]] * 2, "actions": [0, last]} for last in (0, 5)],
            "episode 1.*not in",
        ),
        ([{"observations": [[0, 1]], "actions": [0]}], "has shape"),
        ([{"observations": [[np.nan]], "actions": [0]}], "holds nan"),
        ([{"observations": [[0]], "actions": [0], "rewards": [1, 2]}], "one number for each"),
        (lambda observation: "left", "did not give an action"),
    ],
)
def test_a_bad_teacher_is_refused_with_the_cause(teacher, words):
    with pytest.raises(sounder.ConfigError, match=words):
        imitate(Endless, teacher)


def test_so_is_an_agent_of_other_spaces_or_a_misspelt_setting():
    with pytest.raises(sounder.ConfigError, match="The teacher cannot play this environment"):
        imitate(Endless, train(Cue, steps=0).agent)
    with pytest.raises(sounder.ConfigError, match="Did you mean 'minibatch'"):
        imitate(Endless, lambda observation: 0, batch_size=3)


@pytest.mark.slow
def test_it_runs_on_workers_and_resumes_when_the_teacher_is_named_again(tmp_path):
    imitate(visible, name_the_cue, 500, workers=2, out=tmp_path)
    with pytest.raises(sounder.ConfigError, match=r"teacher \(name_the_cue\)"):
        sounder.resume(tmp_path, env=visible)
    run = sounder.resume(tmp_path, env=visible, teacher=name_the_cue, steps=1000, workers=1)
    assert run.metrics[-1]["replay_held"] > run.steps
    assert sounder.evaluate(run.agent, visible).mean == 1


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "expert.py").write_text(
        "def lean(observation):\n    return int(observation[2] + observation[3] > 0)\n"
    )
    short = "--hidden 16 --workers 1 --lr 0.01"
    assert main(f"imitate expert.py:lean CartPole-v1 --steps 500 --out first {short}".split()) == 0
    assert main(["resume", "first", "--steps", "1000", "--teacher", "expert.py:lean"]) == 0
    assert main(f"imitate first CartPole-v1 --steps 1000 --out second {short}".split()) == 0
    assert sounder.evaluate(sounder.load("second"), "CartPole-v1").mean > 200
