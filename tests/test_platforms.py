"""What other systems do differently, as far as every system can show it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from toy_workers import importing_tests

import sounder

WITHOUT_LINUX = """
import os, signal, sys

for name in [name for name in vars(os) if name.lower().startswith(("sched_", "memfd_", "posix_f"))]:
    delattr(os, name)
del os.kill
vars(signal).pop("SIGUSR1", None)

def refuse(event, arguments):
    if event == "open" and str(arguments[0]).startswith(("/proc/", "/sys/", "/dev/shm")):
        raise FileNotFoundError(2, "No such file or directory")

sys.addaudithook(refuse)
"""
TRAIN = """
import os, sounder, sounder._cli, victims

class Checked(victims.Victim):
    def reset(self, **named):
        assert not hasattr(os, "kill"), "this process has all that Linux has"
        return super().reset(**named)

alone, together = (victims.train(Checked, "ppo", steps=1000, workers=count) for count in (1, 2))
assert alone.agent.value([1, 1]) == together.agent.value([1, 1])
for algo in ("dppo", "impala", sounder.A3C(lock=True)):
    assert victims.train(Checked, algo, steps=1000, workers=2, max_restarts=0).metrics[-1]["return_mean"] == 10
assert not sounder._cli.main("train a2c victims:Victim --steps 100 --seeds 1 --out seeds".split())
"""


def python(*arguments, folder, variables):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


@pytest.mark.slow
def test_ppo_with_two_workers_solves_cartpole():
    run = sounder.train("CartPole-v1", "ppo", workers=2, target=475, steps=200_000, seed=0, max_restarts=0)
    assert run.stop_reason == "target"


@pytest.mark.slow
def test_every_scheme_trains_in_workers_without_what_only_linux_has(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX)
    variables = importing_tests()
    variables["PYTHONPATH"] = f"{tmp_path}{os.pathsep}{variables['PYTHONPATH']}"
    python("-c", TRAIN, folder=tmp_path, variables=variables)


def test_the_command_prints_in_a_code_page_that_lacks_its_signs(tmp_path):
    variables = importing_tests() | {"PYTHONIOENCODING": "cp874"}
    words = "-m", "sounder", "check", "CartPole-v1"
    assert rb" \xb1 " in python(*words, folder=tmp_path, variables=variables)


@pytest.mark.parametrize("name", ["portable.txt", "extras.txt"])
def test_the_lists_for_other_platforms_name_tests_that_exist(name):
    tests = Path(__file__).parent
    assert [line for line in (tests / name).read_text().split() if not (tests.parent / line).exists()] == []
