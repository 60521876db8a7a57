import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import sounder

TRAIN = """
import hashlib, sounder
run = sounder.train("CartPole-v1", "ppo", model=sounder.Model(memory="lstm"), steps=6000, workers=1, progress=False)
sounder.train("CartPole-v1", "a3c", steps=500, workers=2, progress=False)
print(sounder.__file__, hashlib.sha256(run.agent._policy.weights).hexdigest())
"""
ONE_KERNEL = "import sounder._kernels.descent"


@pytest.fixture
def package(tmp_path):
    """A copy of the package, and a function that runs code on it with an empty cache."""
    copy = tmp_path / "site" / "sounder"
    shutil.copytree(Path(sounder.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    base = {"PYTHONPATH": str(copy.parent), "SOUNDER_CACHE": str(tmp_path / "cache"), "TMPDIR": str(tmp_path)}

    def run(code, **variables):
        command, variables = [sys.executable, "-B", "-c", code], os.environ | base | variables
        result = subprocess.run(command, env=variables, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result

    yield copy, run
    for folder in (copy, *copy.glob("*/")):
        folder.chmod(0o755)


def test_a_first_run_compiles_each_kernel_once_outside_a_read_only_package_and_says_so(package):
    copy, run = package
    before = sorted(copy.rglob("*"))
    for folder in (copy, *copy.glob("*/")):
        folder.chmod(0o555)
    first, second = (run(TRAIN, NUMBA_DEBUG_CACHE="1", PYTHONUNBUFFERED="1") for _ in range(2))
    saved = [line for line in (first.stdout + first.stderr).splitlines() if "data saved to" in line]
    assert str(copy) in first.stdout
    assert first.stderr.count("compiling kernels") == 1
    assert len(saved) == len(set(saved)) == len(list(copy.parent.parent.rglob("*.nbc"))) > 5
    assert "compiling" not in second.stderr
    assert "data saved to" not in second.stdout + second.stderr
    assert sorted(copy.rglob("*")) == before
    assert first.stdout.splitlines()[-1] == second.stdout.splitlines()[-1]


def test_a_change_in_any_kernel_file_changes_the_cache_key(package):
    _, run = package
    code = """
import os, pathlib
from sounder._kernels import jit
print(jit._cache_key())
for file in pathlib.Path(jit.__file__).parent.glob("*.py"):
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_text(file.read_text() + "# changed")
    os.utime(file, ns=times)
    print(jit._cache_key())
"""
    keys = run(code).stdout.split()
    assert len(set(keys)) == len(keys) > 10


def test_kernels_work_where_the_cache_cannot_be_written(package, tmp_path):
    _, run = package
    (tmp_path / "file").touch()
    assert "Set SOUNDER_CACHE" in run(ONE_KERNEL, SOUNDER_CACHE=str(tmp_path / "file" / "cache")).stderr
