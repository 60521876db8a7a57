"""The kernel cache, as copies of the package in other processes see it. Only small kernels are compiled here."""

import os
import shutil
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest

import sounder
from sounder._compiler.engines.compiled.interpreter import play
from sounder._compiler.engines.compiled.routines import routine_of
from sounder._compiler.engines.compiled.threads import work
from sounder._compiler.operations.products import linear, outer
from sounder._kernels import cache, jit
from sounder._kernels.sampling import choose

TRAIN = """
import hashlib, sounder
run = sounder.train("CartPole-v1", "ppo", model=sounder.Model(memory="lstm"), steps=6000, workers=1, progress=False)
print(sounder.__file__, hashlib.sha256(run.agent._policy.weights).hexdigest())
"""
WITH_WORKERS = """
import sounder
sounder.train("CartPole-v1", "a3c", steps=500, workers=2, progress=False)
"""
ONE_KERNEL = """
import numpy as np
from sounder._kernels.atomics import read_sequence
print(read_sequence(np.array([42])))
"""
# Permissions would not stop root.
NO_WRITING = """
import os, sys

def refuse(event, arguments):
    writes = event in ("os.mkdir", "os.utime") or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and os.environ["SOUNDER_CACHE"] in str(arguments[0]):
        raise PermissionError(13, "Permission denied")

sys.addaudithook(refuse)
"""


class Install:
    """A copy of the package, which keeps its kernels in `folder / "cache"`."""

    def __init__(self, folder, name="site"):
        self.folder, self.package, self.kernels = (
            folder,
            folder / name / "sounder",
            folder / "cache" / "kernels",
        )
        source = Path(sounder.__file__).parent
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(source, self.package, ignore=ignored, copy_function=shutil.copyfile)

    def run(self, code, **variables):
        own = {"PYTHONPATH": self.package.parent, "SOUNDER_CACHE": self.kernels.parent, "TMPDIR": self.folder}
        variables = os.environ | {name: str(value) for name, value in (own | variables).items()}
        variables["PYTHONDONTWRITEBYTECODE"] = "1"  # Workers would not inherit -B.
        command = [sys.executable, "-c", code]
        result = subprocess.run(command, env=variables, capture_output=True, text=True, cwd=self.folder)
        assert result.returncode == 0, result.stderr
        return result

    def entries(self):
        return {file.name: file.read_bytes() for file in self.kernels.iterdir() if file.suffix != ".lock"}


@pytest.fixture
def install(tmp_path):
    install = Install(tmp_path)
    yield install
    for folder in (install.package, *install.package.glob("*/")):
        folder.chmod(0o755)


@pytest.mark.slow
def test_a_first_run_compiles_outside_a_read_only_package_and_says_so_once(install):
    install.kernels.mkdir(parents=True)
    for slow in (play, work, choose, routine_of(linear), routine_of(outer)):
        assert slow.compiled
        shutil.copy(cache._root() / "kernels" / slow.cache_entry, install.kernels)
    before = sorted(install.package.rglob("*"))
    for folder in (install.package, *install.package.glob("*/")):
        folder.chmod(0o555)
    first = install.run(TRAIN + WITH_WORKERS)
    entries = install.entries()
    second = install.run(TRAIN + WITH_WORKERS)
    assert str(install.package) in first.stdout
    assert first.stderr.count("compiling kernels") == 1
    names = [name.rpartition("-")[0] for name in entries if not name.startswith("chain-")]
    assert len(set(names)) == len(names) > 5
    assert "compiling" not in second.stderr
    assert install.entries() == entries
    assert sorted(install.package.rglob("*")) == before
    assert first.stdout == second.stdout


@pytest.mark.slow
def test_processes_that_start_together_compile_a_kernel_once(install):
    code = f"""
import subprocess, sys
counting = "from numba.core import event\\nevent.register('numba:compile', seen := event.RecordingListener())"
command = [sys.executable, "-c", counting + {ONE_KERNEL!r} + "print(bool(seen.buffer))"]
for process in [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]:
    print(process.communicate()[0])
"""
    assert sorted(install.run(code).stdout.split()) == ["42", "42", "42", "False", "False", "True"]


@pytest.mark.slow
def test_a_change_in_any_file_that_is_compiled_in_changes_the_cache_key(install):
    code = """
import os, pathlib, sounder
from sounder._compiler.engines.compiled.routines import routine_of
from sounder._compiler.operations.products import linear
from sounder._kernels import jit

def print_key():
    jit._read.cache_clear()
    print(routine_of.__wrapped__(linear).cache_entry)

print_key()
for pattern in FILES:
    (file,) = pathlib.Path(sounder.__file__).parent.rglob(pattern + ".py")
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_text(file.read_text() + "# changed")
    os.utime(file, ns=times)
    print_key()
"""
    kernels = [f"_kernels/{name}" for name in ("jit", "numba_internals", "linear", "simd", "views")]
    files = [*kernels, "operations/products", "_compiler/values", "compiled/interpreter", "compiled/routines"]
    *keys, unrelated = install.run(f"FILES = {[*files, '_kernels/sampling']}" + code).stdout.split()
    assert len(set(keys)) == 1 + len(files)
    assert unrelated == keys[-1]


@pytest.mark.slow
def test_two_installs_share_a_cache_even_if_it_is_read_only(install, tmp_path):
    assert "compiling kernels" in install.run(ONE_KERNEL).stderr
    other = Install(tmp_path, "other").run(NO_WRITING + ONE_KERNEL)
    assert (other.stdout, other.stderr) == ("42\n", "")


@pytest.fixture
def kernels(tmp_path, monkeypatch):
    """An empty cache for this process."""
    monkeypatch.setenv("SOUNDER_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "writable_folder", cache.writable_folder.__wrapped__)
    return tmp_path / "kernels"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9] + b"?" + data[-8:]])
def test_a_damaged_entry_counts_as_absent_and_is_replaced(kernels, damage):
    cache.write("entry", code := b"machine code" * 9)
    (kernels / "entry").write_bytes(damage((kernels / "entry").read_bytes()))
    assert cache.read("entry") is None
    cache.write("entry", code)
    assert cache.read("entry") == code


def test_entries_that_have_not_been_used_for_a_month_are_pruned(kernels):
    cache.write("used", b"code")
    ages = {kernels / "used": 40, kernels / "recent": 20, kernels.parent / "notes": 40, kernels / "stale": 40}
    for path, days in ages.items():
        path.touch()
        os.utime(path, (time.time() - days * 86_400,) * 2)
    cache.read("used")
    cache.write("new", b"code")
    assert [path.exists() for path in ages] == [True, True, True, False]


@pytest.mark.slow
def test_kernels_work_where_the_cache_cannot_be_written(install, tmp_path):
    (tmp_path / "file").touch()
    result = install.run(ONE_KERNEL, SOUNDER_CACHE=tmp_path / "file" / "cache")
    assert "Set SOUNDER_CACHE" in result.stderr
    assert result.stdout == "42\n"
    assert not list(tmp_path.glob("sounder-*"))


@pytest.mark.slow
def test_a_read_only_cache_is_still_read_after_something_was_missing_from_it(install):
    install.run(ONE_KERNEL)
    code = """
import os
from sounder._kernels import atomics
atomics.write_sequence.compiled, atomics.read_sequence.compiled
print(*[name.partition("-")[0] for name in os.listdir(os.environ["SOUNDER_SPARE_CACHE"]) if "." not in name])
"""
    assert install.run(NO_WRITING + code).stdout == "write_sequence\n"


def test_the_clock_stands_still_during_a_compilation(kernels, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(cache, "time", types.SimpleNamespace(perf_counter=lambda: now[0], time=time.time))
    monkeypatch.setattr(cache, "_spent", threading.local())
    now[0] += 1
    with cache.turn_to_write("entry", "a test"):
        now[0] += 10
    now[0] += 2
    assert cache.clock() == 3


def test_a_process_leaves_for_last_what_another_has_begun(kernels, monkeypatch):
    order = []

    class Fake(jit.Cached):
        def _compile(self, entry):
            order.append(self._name)
            return None, b""

    monkeypatch.setattr(jit, "_declared", declared := [Fake(name, []) for name in "abc"])
    (cache.writable_folder() / f"{declared[0].cache_entry}.lock").touch()
    assert jit.count_missing() == 2
    jit.load_kernels()
    assert (order, jit.count_missing()) == (["b", "c", "a"], 0)
