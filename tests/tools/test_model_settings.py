"""The model's settings and `weight_decay` mean the same as flags, in a config, in a tuning space and in a report."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from toy_envs import Match
from toy_training import weights

import sounder
from sounder._runs.folder import RunFolder
from sounder._tools.report import setups
from sounder._tools.tune import space

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"
ENV = """
from gymnasium.spaces import Box, Dict
from toy_envs import Match

def make():
    return Match(Dict(a=Box(-1, 1, (3,)), b=Box(-1, 1, (2,)), c=Box(-1, 1, (1,))), Box(0, 2, (2,)))
"""
FLAGS = "--layer-norm --residual --critic-hidden 6,6 --critic-only b,c --distribution beta --activation silu"
MODEL = sounder.Model(
    layer_norm=True,
    residual=True,
    critic_hidden=(6, 6),
    critic_only=("b", "c"),
    distribution="beta",
    activation="silu",
)


def test_flags_and_the_config_that_they_write_train_as_python_does_and_resume(command):
    Path("own.py").write_text(ENV)
    short = "--steps 64 --rollout 16 --envs 4 --workers 1"
    assert command(f"train ppo own.py:make {short} {FLAGS} --weight-decay 2 --out flags")[0] == 0
    assert command("train ppo own.py:make --config flags/config.toml --out config")[0] == 0
    env = Match(Dict(a=Box(-1, 1, (3,)), b=Box(-1, 1, (2,)), c=Box(-1, 1, (1,))), Box(0, 2, (2,)))
    algo = sounder.PPO(rollout=16, weight_decay=2)
    expected = sounder.train(env, algo, model=MODEL, steps=64, envs=4, workers=1, progress=False).agent
    for folder in ("flags", "config"):
        np.testing.assert_array_equal(weights(sounder.load(folder)), weights(expected))
    before = RunFolder("flags").config()
    sounder.resume("flags", env=env, steps=128, progress=False)
    after = RunFolder("flags").config()
    assert (after["model"], after["algo"]["weight_decay"]) == (before["model"], 2)


def test_they_can_be_tuned():
    vary = ["weight-decay=log:1e-4:1", "layer_norm=true,false", "critic_hidden=8,8/16", "critic_only=b/b,c"]
    dimensions = space.build(sounder.PPO(), [*vary, "distribution=gaussian,beta"], [], only=True)
    assert dimensions.pop("weight_decay") == space.Range(1e-4, 1, log=True)
    values = {name: choices[1] for name, choices in dimensions.items()} | {"weight_decay": 0.1}
    settings = space.apply({"algo": sounder.PPO(), "model": None, "envs": None}, values)
    assert settings["algo"] == sounder.PPO(weight_decay=0.1)
    assert settings["model"] == sounder.Model(
        critic_hidden=(16,), critic_only=("b", "c"), distribution="beta", layer_norm=False
    )


def test_a_report_tells_setups_apart_by_them_and_puts_an_older_run_with_its_like(command):
    pytest.importorskip("matplotlib")
    shutil.copytree(FIXTURES / "run", "runs/a")
    for name, flags in (("b", "--seed 1"), ("c", "--layer-norm --weight-decay 0.1")):
        assert command(f"train ppo CartPole-v1 --config runs/a/config.toml {flags} --out runs/{name}")[0] == 0
    found = setups.group(setups.read([Path("runs")])[0])
    assert [(setup.label, len(setup.records)) for setup in found] == [
        ("ppo weight_decay=0.0 layer_norm=false", 2),
        ("ppo weight_decay=0.1 layer_norm=true", 1),
    ]
    assert command("report runs")[0] == 0
