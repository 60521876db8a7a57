import json
import signal
import tomllib
from pathlib import Path

import pytest

import sounder
from sounder._algorithms.registry import ALGORITHMS
from sounder._tools.tune import space
from sounder._tools.tune.space import Range

pytest.importorskip("optuna")


@pytest.mark.parametrize("kind", ALGORITHMS.values())
def test_every_algorithm_has_a_space_of_its_own_settings(kind):
    dimensions = space.build(kind(), [], [], only=False)
    assert {"lr", "gamma"} < dimensions.keys() <= vars(kind()).keys()


def test_the_space_can_be_overridden():
    vary = ["lr=uniform:0.1:0.2", "hidden=8,8/16", "envs=log:2:64"]
    assert space.build(sounder.PPO(), vary, [], only=True) == {
        "lr": Range(0.1, 0.2, False),
        "hidden": ["8,8", "16"],
        "envs": Range(2, 64, True),
    }
    assert "gae_lambda" not in space.build(sounder.PPO(), [], ["gae-lambda"], only=False)


def test_a_sampled_rate_keeps_the_shape_of_the_start():
    settings = {"algo": sounder.PPO(), "model": None, "envs": None}
    assert space.apply(settings, {"lr": 0.1})["algo"].lr == sounder.Linear(0.1, 0)
    assert space.apply(settings | {"algo": sounder.PPO(lr=1)}, {"lr": 0.1})["algo"].lr == 0.1
    assert space.apply(settings, {"hidden": "8,8"})["model"].hidden == (8, 8)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--vary lrr=1,2", "Did you mean 'lr'"),
        ("--vary lr", "NAME=FORM"),
        ("--vary lr=log:0:1", "above 0"),
        ("--vary lr=uniform:2:1", "rising"),
        ("--vary gamma=0.5,7", "from 0 to 1"),
        ("--fix gama", "Did you mean 'gamma'"),
        ("--only", "Nothing is left"),
    ],
)
def test_a_bad_space_is_refused_before_anything_is_written(command, flags, words):
    code, _, errors = command(f"tune a2c envs.py:Match {flags}")
    assert (code, words in errors, Path("runs").exists()) == (2, True, False)


@pytest.mark.slow
def test_it_rescues_a_bad_start_and_writes_a_config_that_trains(command):
    # A random policy scores 2, and a perfect one 4.
    words = "tune a2c envs.py:Match --lr 1e-8 --rollout 8 --steps 2500 --jobs 1 --seeds 2 --out t"
    words += " --only --vary lr=log:1e-6:3e-2"
    code, out, _ = command(f"{words} --trials 14 --json")
    result = json.loads(out)
    assert code == 0
    assert [trial["kind"] for trial in result["trials"]] == ["start", "defaults", *["sampled"] * 12]
    assert "pruned" in {trial["state"] for trial in result["trials"]}
    assert result["fresh"]["start"]["mean"] < 2.5
    assert result["fresh"]["best"]["mean"] > 3.7
    assert not {"seed", "steps"} & tomllib.loads(Path("t/best.toml").read_text()).keys()
    trained = command(
        "train a2c envs.py:Match --config t/best.toml --steps 2500 --seed 9 --workers 1 --json"
    )[1]
    assert json.loads(trained)["return_mean"] > 3.7

    assert "--resume auto" in command(words)[2]
    assert "had steps 2500, not 9" in command(f"{words} --resume auto --steps 9")[2]
    assert "had algo" in command(f"{words} --resume auto --weight-decay 0.1")[2]
    older = Path("t/tune.json").read_text().replace(", weight_decay=0.0", "")
    assert older != Path("t/tune.json").read_text()
    Path("t/tune.json").write_text(older)
    assert command(f"{words} --trials 14 --resume auto")[0] == 0
    Path("t/tune.json").write_text('{"format": 99}')
    assert "Upgrade" in command(f"{words} --resume auto")[2]


@pytest.mark.slow
def test_parallel_trials_go_on_after_a_kill(command, interrupt):
    words, journal = "tune a2c envs.py:Match --steps 500 --jobs 2 --seeds 1 --out t", Path("t/trials.jsonl")
    interrupt(
        f"{words} --trials 9999",
        lambda: journal.exists() and journal.read_text().count("outcome") > 2,
        signal.SIGKILL,
    )
    kept = [json.loads(line) for line in journal.read_text().splitlines() if "outcome" in line][:3]
    with journal.open("a") as file:
        file.write('{"op_code": 4, "wor')
    total = journal.read_text().count("outcome") + 4
    trials = json.loads(command(f"{words} --trials {total} --resume auto --json")[1])["trials"]
    assert len({trial["trial"] for trial in trials}) == total
    assert all(record["user_attr"]["outcome"] in trials for record in kept)
    out = command(f"{words} --trials {total} --resume auto")[1]
    assert out.startswith(f"{total} trials:")
    assert out.endswith("sounder train a2c envs.py:Match --config t/best.toml --steps 500\n")


@pytest.mark.slow
def test_it_gives_up_when_every_trial_fails_and_frees_the_folder(command):
    code, _, errors = command("tune a2c envs.py:Broken --jobs 1 --out t")
    assert (code, "All 4 trials failed" in errors, "the belt snapped" in errors) == (1, True, True)
    assert not list(Path("t").glob("[!.]*"))


@pytest.mark.parametrize(("best_by", "learns"), [("-info/wrong", True), ("info/wrong", False)])
@pytest.mark.slow
def test_the_best_trial_is_the_best_by_the_users_measure(command, best_by, learns):
    words = "tune a2c envs.py:Graded --lr 1e-8 --rollout 8 --steps 2500 --jobs 1 --seeds 2 --trials 2 --out t"
    assert command(f"{words} --best-by={best_by}")[0] == 0
    assert (tomllib.loads(Path("t/best.toml").read_text())["algo"]["lr"] != 1e-8) == learns
