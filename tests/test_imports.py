"""Heavy packages are imported only when they are used."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import sounder


def run_without(packages, code, folder):
    """Run code in a process, and its workers, that die on importing any of these packages."""
    for package in packages:
        (folder / f"{package}.py").write_text(f"import os\nos.write(2, b'imported {package}')\nos._exit(9)")
    path = folder, Path(__file__).parent, Path(sounder.__file__).parents[1]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    result = subprocess.run(
        [sys.executable, "-c", code], env=variables, capture_output=True, text=True, cwd=folder
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_sounder_and_its_help_need_nothing_heavy(tmp_path):
    code = "import sounder._cli; sounder._cli.main(['--help'])"
    assert "train an agent" in run_without(["torch", "numba", "gymnasium", "numpy", "rich"], code, tmp_path)


def test_settings_and_the_help_of_train_need_no_kernels(tmp_path):
    code = (
        "import sounder._cli; sounder.PPO(lr=1); sounder.Model(); sounder._cli.main(['train', 'ppo', '-h'])"
    )
    assert "--gae-lambda" in run_without(["torch", "numba"], code, tmp_path)


@pytest.mark.slow
def test_compiled_training_imports_pytorch_in_no_process(tmp_path):
    code = """
import sounder
for algo in ("a3c", "nstep-q", "a2c", "ppo", "dppo", "trpo", "reinforce", "impala", "appo"):
    workers, model = 1 + (algo in ("a3c", "dppo")), sounder.Model(memory="lstm", memory_size=4)
    sounder.train("CartPole-v1", algo, steps=100, workers=workers, max_restarts=0, model=model, out=algo)
sounder.train("Pendulum-v1", "trpo", steps=1, workers=1, model=sounder.Model(memory="gru", distribution="beta"))
for algo in ("sac", "td3"):
    sounder.train("Pendulum-v1", algo, steps=2040, workers=1, out=algo)
sounder.train("CartPole-v1", "dqn", steps=2100, workers=1, model=model)
sounder.imitate("Pendulum-v1", sounder.load("sac"), steps=64, workers=1)
from gymnasium.spaces import Box, Dict
from toy_envs import Match
sounder.train(Match(Box(0, 255, (2, 9, 9), "uint8")), "a2c", steps=1, workers=1)
sounder.train(Match(Dict(a=Box(0, 1, (2, 9, 9)), b=Box(0, 1, (2,)))), "a2c", steps=1, workers=1)
agent = sounder.load("ppo")
agent.probabilities([0, 0, 0, 0])
agent.act([0, 0, 0, 0])
for suffix in ("onnx", "c", "py"):
    agent.export(f"policy.{suffix}")
print(sounder.evaluate(agent, "CartPole-v1", episodes=2))
"""
    assert "over 2 episodes" in run_without(["torch"], code, tmp_path)


def test_importing_a_kernels_module_compiles_nothing(tmp_path):
    code = """
import importlib, os, pkgutil
from numba.core import event

os.environ["SOUNDER_CACHE"] = "cache"
with event.install_recorder("numba:compile") as compilations:
    import sounder._compiler.engines.compiled.engine, sounder._kernels, sounder._schemes.lockstep, sounder.returns
    for module in pkgutil.iter_modules(sounder._kernels.__path__, "sounder._kernels."):
        importlib.import_module(module.name)
print(len(compilations.buffer), os.path.exists("cache"))
"""
    assert run_without(["torch"], code, tmp_path).split() == ["0", "False"]


@pytest.mark.slow
def test_what_needs_pytorch_says_how_to_install_it(tmp_path):
    code = """
import sys
sys.modules["torch"] = None
import sounder

def train(**options):
    return sounder.train("CartPole-v1", "a2c", steps=1, workers=1, progress=False, **options)

agent = train().agent
for attempt in (
    lambda: train(compiled=False),
    lambda: train(device="cuda"),
    lambda: train(extra_loss=lambda context: context.values.mean()),
    lambda: train(model=lambda observation_space, action_space: None),
    lambda: agent.module,
    lambda: agent.state_dict(),
    lambda: sounder.optim,
):
    try:
        attempt()
    except sounder.SounderError as error:
        print('pip install ".[torch]"' in str(error))
"""
    assert run_without([], code, tmp_path).split() == ["True"] * 7


def test_every_public_name_exists():
    assert all(getattr(sounder, name) is not None for name in sounder.__all__)
    with pytest.raises(AttributeError, match="trian"):
        sounder.trian  # noqa: B018
