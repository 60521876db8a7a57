import json
import tomllib

import numpy as np
import pytest
import torch
from toy_envs import Endless, Walk
from toy_training import ONE_OF_EACH_SCHEME, pinned, train, weights

import sounder
from sounder import ConfigError
from sounder._cli import main

COSTS = [5, 2, 7, 3, 9, 8]


class Costly(Endless):
    """Each episode's cost is the next of `COSTS`. Only the first has a `rare` number."""

    def __init__(self):
        super().__init__(limit=3)
        self.episode = -1

    def reset(self, *, seed=None, options=None):
        self.episode += 1
        return super().reset(seed=seed)

    def step(self, action):
        info = {"cost": COSTS[self.episode % 6], "note": "text"} | ({} if self.episode else {"rare": 4})
        return *super().step(action)[:4], info


def best_steps(folder):
    return json.loads((folder / "checkpoints/best.json").read_text())["steps"]


def test_evaluation_logs_the_mean_of_each_number_over_the_episodes_that_have_it():
    row = train(Costly, steps=64, eval_every=64, eval_episodes=4).metrics[-1]
    found = {name: value for name, value in row.items() if name.startswith("eval_info/")}
    assert found == {"eval_info/cost": 17 / 4, "eval_info/rare": 4}


@pytest.mark.parametrize(("best_by", "update"), [("eval_info/cost", 5), ("-eval_info/cost", 2)])
def test_the_best_checkpoint_is_the_agent_that_scored_best(tmp_path, best_by, update):
    agents = []
    settings = {"eval_every": 64, "eval_episodes": 1, "keep_checkpoints": 1, "best_by": best_by}
    train(Costly, steps=384, out=tmp_path, on_update=lambda u: agents.append(u.agent), **settings)
    np.testing.assert_array_equal(
        weights(sounder.load(tmp_path, checkpoint="best")), weights(agents[update - 1])
    )


def test_a_column_of_evaluation_turns_evaluation_on():
    run = train(Costly, steps=2560, best_by="eval_info/cost")
    assert (sum("eval_info/cost" in row for row in run.metrics), run.findings) == (20, [])


def test_a_hooks_occasional_measure_picks_the_very_weights_that_it_measured(tmp_path):
    def hook(update):
        if update.steps % 192 == 0:
            update.log("error", torch.tensor([abs(update.steps - 400)]))

    run = train(Walk, steps=960, out=tmp_path, on_update=hook, best_by="-error")
    assert [row["error"] for row in run.metrics] == [208, 16, 176, 368, 560]
    assert best_steps(tmp_path) == 384


@pytest.mark.parametrize("algo", ONE_OF_EACH_SCHEME)
def test_a_row_has_the_mean_of_what_a_hook_logged(algo):
    logged = []

    def hook(update):
        logged.append(update.steps)
        update.log("seen", update.steps)

    assert [row["seen"] for row in train(Walk, algo, on_update=hook).metrics] == [np.mean(logged)]


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("steps", 1, "another name"),
        ("eval_return", 1, "another name"),
        (1, "x", "name"),
        ("x", [1, 2], "one number"),
    ],
)
def test_what_cannot_be_logged_is_refused(name, value, words):
    with pytest.raises(ConfigError, match=words):
        train(Walk, on_update=lambda update: update.log(name, value))


def test_a_misspelt_measure_is_reported_at_the_first_evaluation():
    (finding,) = train(Costly, steps=640, eval_every=64, best_by="eval_info/cots").findings
    assert (finding.code, finding.steps) == ("measure_missing", 64)
    assert "Did you mean 'eval_info/cost'?" in finding.advice


def test_a_resumed_run_keeps_its_measure_or_chooses_again_by_a_new_one(tmp_path):
    train(Costly, steps=256, out=tmp_path, eval_every=64, eval_episodes=1, best_by="eval_info/cost")
    sounder.resume(tmp_path, env=Costly, steps=320, progress=False)
    assert best_steps(tmp_path) == 192
    sounder.resume(tmp_path, env=Costly, steps=384, best_by="-eval_info/cost", progress=False)
    assert best_steps(tmp_path) == 256


@pytest.mark.parametrize("algo", ONE_OF_EACH_SCHEME)
def test_no_steps_give_the_agent_that_training_starts_from(algo, tmp_path):
    run = train(Walk, algo, steps=0, out=tmp_path, workers=2)
    assert (run.steps, run.stop_reason, run.metrics, run.findings) == (0, "steps", [], [])
    np.testing.assert_array_equal(weights(run.agent), weights(train(Walk, pinned(algo, lr=0)).agent))
    np.testing.assert_array_equal(weights(sounder.load(tmp_path, checkpoint="best")), weights(run.agent))
    assert sounder.resume(tmp_path, env=Walk, steps=128, workers=1, progress=False).steps >= 128


def falling(done):
    return np.float32(0.01) * (1 - done)


def test_a_function_is_a_schedule_like_any_other():
    by_function, by_line = (
        train(Walk, pinned("ppo", lr=schedule, entropy=schedule), steps=512).agent
        for schedule in (falling, sounder.Linear(0.01))
    )
    np.testing.assert_allclose(weights(by_function), weights(by_line), atol=1e-5)


@pytest.mark.parametrize("algo", ["a3c", "dppo"])
@pytest.mark.slow
def test_a_schedule_reaches_the_workers(algo):
    run = train(Walk, pinned(algo, lr=lambda done: 0.125), workers=2)
    assert run.metrics[-1]["lr"] == 0.125


def test_a_schedule_that_cannot_apply_is_refused():
    with pytest.raises(ConfigError, match=r"schedule at 0\.75 must be a number from 0"):
        train(Walk, pinned("ppo", lr=lambda done: 0.5 - done))
    with pytest.raises(ConfigError, match="nothing to span"):
        train(Walk, pinned("ppo", lr=falling), steps=None, target=1)


def test_a_schedule_is_recorded_by_name_and_asked_for_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rates.py").write_text("def flat(done):\n    return 0.125\n")
    words = "train a2c CartPole-v1 --rollout 8 --steps 128 --workers 1 --lr rates.py:flat --out run"
    assert main(words.split()) == 0
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (config["code"], "lr" in config["algo"]) == ({"lr": "flat"}, False)
    for words in ("resume run --steps 256", "train a2c CartPole-v1 --config run/config.toml"):
        assert (main(words.split()), "again" in capsys.readouterr().err) == (2, True)
    assert sounder.resume("run", steps=256, lr=lambda done: 0.25, progress=False).metrics[-1]["lr"] == 0.25
