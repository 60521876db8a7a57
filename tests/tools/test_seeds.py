import json
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import sounder
from sounder._runs.folder import RunFolder
from sounder._tools.interval import estimate


@pytest.mark.parametrize(("count", "quantile"), [(2, 12.706), (3, 4.303), (10, 2.262), (121, 1.980)])
def test_the_interval_is_that_of_a_t_table(count, quantile):
    values = list(range(count))
    error = statistics.stdev(values) / count**0.5
    assert estimate([*values, None]) == pytest.approx(((count - 1) / 2, quantile * error), rel=5e-4)


def test_one_value_has_no_interval():
    assert (str(estimate([2.0])), estimate([None])) == ("2.00", None)


@pytest.mark.slow
def test_each_seed_is_the_run_that_it_would_be_alone(command):
    words = "train a2c envs.py:Match --steps 1000 --seed 5 --seeds 3 --jobs 2 --out all"
    code, out, errors = command(f"{words} --json")
    assert code == 0, errors
    result = json.loads(out)
    alone = [sounder.train("envs.py:Match", "a2c", steps=1000, seed=s, workers=1) for s in (5, 6, 7)]
    returns = [run.metrics[-1]["return_mean"] for run in alone]
    assert [(run["path"], run["return_mean"]) for run in result["runs"]] == [
        (str(Path(f"all/seed-{seed}")), value) for seed, value in zip((5, 6, 7), returns, strict=True)
    ]
    assert result["interval"] == pytest.approx(estimate(returns).interval)

    code, _, errors = command(words)
    assert (code, "--resume auto" in errors) == (2, True)
    assert f"such as {Path('all/seed-5')}" in command("eval all")[2]


@pytest.mark.posix
@pytest.mark.slow
def test_ctrl_c_leaves_every_seed_resumable(command, interrupt):
    words = "train a2c envs.py:Match --seeds 3 --jobs 2 --out all"
    begun = [RunFolder(f"all/seed-{seed}") for seed in (0, 1)]
    code, errors = interrupt(
        f"{words} --steps 1G", lambda: all(run.metrics() for run in begun), signal.SIGINT
    )
    assert (code, "--out all --resume auto" in errors) == (130, True)
    earlier = [run.metrics() for run in begun]
    assert [run.checkpoint_steps()[-1] for run in begun] == [rows[-1]["steps"] for rows in earlier]
    assert not Path("all/seed-2").exists()

    total = max(rows[-1]["steps"] for rows in earlier) + 1024
    code, out, _ = command(f"{words} --steps {total} --resume auto")
    assert (code, out.count(f"{total:,}"), "95% t interval over 3 seeds" in out) == (0, 3, True)
    assert [run.metrics()[: len(rows)] for run, rows in zip(begun, earlier, strict=True)] == earlier


@pytest.mark.slow
def test_a_failing_seed_shows_the_users_error(command):
    code, _, errors = command("train a2c envs.py:Broken --seeds 2 --jobs 1 --out all")
    assert code == 1
    assert f"In {Path('all/seed-0')}" in errors
    assert "the belt snapped" in errors


@pytest.mark.parametrize("flags", ["--seeds 0", "--seeds many", "--jobs 2"])
def test_bad_counts_are_refused(command, flags):
    assert command(f"train a2c envs.py:Match {flags}")[0] == 2


SCRIPT = """
import gymnasium as gym

import sounder
from levels import LEVEL, Paid, raise_level


class Doubled(Paid):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, 2 * reward, *rest


gym.register("Doubled-v0", entry_point=Doubled)
settings = dict(steps="64", envs=1, eval_env="Doubled-v0", env_kwargs={"base": 10}, jobs=1, progress=False)
settings |= dict(shared=[LEVEL], on_update=raise_level)
runs = sounder.train_seeds("Doubled-v0", sounder.A2C(rollout=16), seeds=[7, 3], **settings)
print([(run.steps, run.path, run.agent.act(0) in (0, 1)) for run in runs], runs.scores, LEVEL.get())
print(sounder.compare({"seeds": runs}, Doubled, episodes=2).to_dict()["players"]["seeds"]["seeds"])
"""
LEVELS = """
import gymnasium as gym

import sounder

LEVEL = sounder.SharedValue("level", 0.0)


def raise_level(update):
    LEVEL.set(LEVEL.get() + 1)


class Paid(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, base=0):
        self.base = base

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, self.base + float(LEVEL.get()), True, False, {}
"""


@pytest.mark.slow
def test_a_script_trains_seeds_with_its_own_environment_hooks_and_shared_values(tmp_path):
    (tmp_path / "levels.py").write_text(LEVELS), (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    # Each seed starts at level 0, and its last evaluation comes before the hook's fourth call.
    assert done.stdout == "[(64, None, True), (64, None, True)] [26.0, 26.0] 0.0\n2\n", done.stderr
    assert sorted(path.name for path in tmp_path.glob("[!_]*")) == ["levels.py", "script.py"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"stesp": 1}, "Did you mean 'steps'"),
        ({"lr": 1}, "a setting of the algorithm"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"resume": "auto"}, "together with out"),
    ],
)
def test_bad_arguments_are_refused_before_a_process_starts(settings, words):
    with pytest.raises(sounder.ConfigError, match=words):
        sounder.train_seeds("CartPole-v1", **settings)
