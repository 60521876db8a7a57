import json
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from toy_training import ALL, weights

import sounder
from sounder._cli import main

SHORT = "--steps 128 --rollout 16 --envs 4 --workers 1"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        found, printed = main(line.split()), capsys.readouterr()
        assert found == code, printed.err
        return printed

    return run


def config_of(folder):
    return tomllib.loads(Path(folder, "config.toml").read_text())


def test_train_then_eval_with_results_on_stdout_and_progress_on_stderr(command):
    printed = command(f"train a3c CartPole-v1 {SHORT} --json")
    result = json.loads(printed.out)
    assert (result["steps"], result["stop_reason"], Path(result["path"]).parent.name) == (
        128,
        "steps",
        "runs",
    )
    assert "a3c on CartPole-v1" in printed.err
    assert "\x1b" not in printed.err
    expected = sounder.evaluate(sounder.load(result["path"]), "CartPole-v1", episodes=3, seed=2)
    assert (
        json.loads(command(f"eval {result['path']} --episodes 3 --seed 2 --json").out)["returns"]
        == expected.returns
    )
    assert command(f"eval {result['path']} --episodes 3 --seed 2").out == f"{expected}\n"


def test_flags_mean_what_the_python_names_do(command):
    flags = "--lr linear:1e-2:1e-3 --no-normalize-rewards --hidden 8,4 --memory lstm --feedback --seed 3"
    command(f"train ppo Pendulum-v1 {SHORT} {flags} --env-kwargs g=2.5 --out run")
    run = sounder.train(
        "Pendulum-v1",
        sounder.PPO(rollout=16, lr=sounder.Linear(1e-2, 1e-3), normalize_rewards=False),
        model=sounder.Model(hidden=(8, 4), memory="lstm", feedback=True),
        env_kwargs={"g": 2.5},
        **{"steps": 128, "envs": 4, "workers": 1, "seed": 3},
    )
    np.testing.assert_array_equal(weights(sounder.load("run")), weights(run.agent))
    expected = sounder.evaluate(run.agent, "Pendulum-v1", episodes=1, env_kwargs={"g": 2.5})
    assert json.loads(command("eval run --episodes 1 --json").out)["mean"] == expected.mean


@pytest.mark.slow
@pytest.mark.parametrize("algo", ALL)
def test_a_runs_config_repeats_the_run(algo, command):
    flags = "--hidden 8 --seed 5 --max-grad-norm inf --env-kwargs sutton_barto_reward=true"
    command(f"train {algo} CartPole-v1 {SHORT} {flags} --out first")
    command(f"train {algo} CartPole-v1 --config first/config.toml --out second")
    assert config_of("second") == config_of("first")
    np.testing.assert_array_equal(weights(sounder.load("second")), weights(sounder.load("first")))


@pytest.mark.parametrize(("mark", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_flags_override_a_short_config_from_any_editor(mark, newline, command):
    lines = ['steps = "0.1k"', "gae-lambda = 0.5", "gamma = 0.5", "hidden = [8]", "[algo]", "rollout = 25"]
    Path("short.toml").write_bytes((mark + newline.join(lines)).encode())
    command("train a2c CartPole-v1 --config short.toml --gamma 0.25 --envs 2 --workers 1 --out run")
    config = config_of("run")
    assert (config["steps"], config["model"]["hidden"]) == (100, [8])
    assert [config["algo"][name] for name in ("gae_lambda", "gamma", "rollout")] == [0.5, 0.25, 25]


def test_users_code_is_named_on_the_command_line_and_asked_for_again(command):
    Path("cli_parts.py").write_text(
        "import torch\nfrom toy_envs import Walk\ndef encoder(space):\n    return torch.nn.Linear(3, 4)\n"
    )
    command(f"train ppo cli_parts.py:Walk {SHORT} --encoder cli_parts.py:encoder --out run")
    assert "over 20 episodes" in command("eval run --env cli_parts.py:Walk").out
    command(f"train ppo cli_parts.py:Walk {SHORT} --encoder cli_parts.py:encoder --no-compiled --out slow")
    assert "--model" in command("eval slow --env cli_parts.py:Walk", code=2).err
    assert "--env" in command("eval run --model cli_parts.py:encoder", code=2).err
    assert "over 20 episodes" in command("eval run --env cli_parts.py:Walk --model cli_parts.py:encoder").out


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("trian", 2, "Did you mean 'train'"),
        ("train a3cc CartPole-v1", 2, "Did you mean 'a3c'"),
        ("train ppo CartPol-v1", 2, "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --step 5", 2, "Did you mean '--steps'"),
        ("train ppo CartPole-v1 --quiet", 2, "Unknown flag '--quiet'. `sounder train --help` lists"),
        ("train ppo CartPole-v1 --steps many", 2, "steps must be a whole number"),
        ("train a2c CartPole-v1 --quorum 2", 2, "Unknown A2C setting 'quorum'"),
        ("train ppo CartPole-v1 --config absent.toml", 2, "absent.toml"),
        ("train ppo CartPole-v1 --atari-size 42", 2, "not an Atari game"),
        ("train ppo absent.py:Env", 2, "absent.py"),
        ("train ppo toy_envs:Endless --env-kwargs reward=1e999 --workers 1", 1, "the reward is inf"),
        ("eval absent", 1, "no run folder"),
    ],
)
def test_failures_have_a_message_and_an_exit_code(line, code, message, command):
    printed = command(line, code)
    assert message in printed.err
    assert not printed.out


@pytest.mark.slow
def test_the_module_runs_as_a_program():
    result = subprocess.run([sys.executable, "-m", "sounder", "train"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "ALGO" in result.stderr


def test_evaluation_has_its_own_arguments_in_flags_configs_and_resumes(command):
    def score(folder):
        return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["eval_return"]

    limits = "--env-kwargs max_episode_steps=3 --eval-env-kwargs max_episode_steps=5"
    command(f"train a2c CartPole-v1 {SHORT} {limits} --eval-episodes 1 --out first")
    command("train a2c CartPole-v1 --config first/config.toml --out second")
    assert score("first") == score("second") == 5
    command("resume first --steps 192")
    command("resume second --steps 192 --eval-env-kwargs max_episode_steps=2")
    assert (score("first"), score("second")) == (5, 2)
