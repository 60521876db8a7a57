"""An environment is compiled once, and again after any edit that it can reach."""

import os
import subprocess
import sys
import types

import numba
import pytest

import sounder
from sounder._envs.compiled.reach import Reach

CELL = """
import numpy as np, sounder
from gymnasium.spaces import Box, Discrete

BONUS, WEIGHTS, UNUSED = 1, np.array([10, 20]), 5

def scaled(x, by=100):
    return by * x

class Shop(sounder.CompiledEnv):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)
    price: float = 0.5
    name = "ab"

    def start(self, rng): ...
    def observe(self, out): ...
    def advance(self, action, rng):
        kinds = len({action, 7})
        return BONUS + WEIGHTS[1] + scaled(3) + rules.tax() + self.price + len(self.name) + kinds, True
"""
RULES = "def tax(): return 1000"


def shop(old="", new=""):
    """As a notebook makes it: from text that is in no file."""
    rules, cell = types.ModuleType("rules"), {"__name__": "__main__"}
    exec(RULES.replace(old, new), vars(rules))
    exec(CELL.replace(old, new), cell)
    cell["rules"] = rules
    return cell["Shop"]


def digest(env):
    return Reach(env()).digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 1,", "= 2,"),
        ("20]", "21]"),
        ("by * x", "by + x"),
        ("by=100", "by=99"),
        ("1000", "999"),
        ('"ab"', '"a"'),
    ],
)
def test_an_edit_to_anything_that_it_reaches_is_noticed(old, new):
    assert digest(shop(old, new)) != digest(shop())


@pytest.mark.parametrize(
    ("old", "new"), [(", 5\n", ", 6\n"), ("= 0.5", "= 0.7"), ("\nBONUS,", "\n\n\nBONUS,")]
)
def test_other_edits_and_the_values_of_fields_compile_nothing(old, new):
    assert digest(shop(old, new)) == digest(shop())


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_class_that_is_defined_again_runs_its_new_code():
    versions = shop(), shop("1000", "2000"), shop("= 0.5", "= 0.25")
    returns = [sounder.evaluate(lambda observation: 0, env, episodes=1).mean for env in versions]
    assert returns == [1325.5, 2325.5, 1325.25]


@pytest.mark.slow
def test_a_helper_that_cannot_be_read_is_never_taken_from_the_cache():
    helpers = [numba.vectorize(lambda x: x) for _ in range(2)]
    reaches = [Reach(type("Odd", (shop(),), {"advance": lambda self, f=f: f(1)})()) for f in helpers]
    assert reaches[0].digest != reaches[1].digest
    assert not reaches[0].is_portable


@pytest.mark.slow
def test_another_process_loads_what_this_one_compiled(tmp_path):
    sounder.evaluate("random", shop(), episodes=1)
    (tmp_path / "rules.py").write_text(RULES)
    code = f"""rules = __import__("rules")\n{CELL}
from numba.core import event
with event.install_recorder("numba:compile") as compilations:
    print(sounder.evaluate("random", Shop, episodes=1).mean, len(compilations.buffer))
"""
    path = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert (done.stdout.split(), done.stderr) == (["1325.5", "0"], "")
