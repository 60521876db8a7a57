"""Runs a folder's tests with loopback alone, once its conftest.py imports the hook below.

Under plain `pytest` each file there is one test, which runs the file in a network namespace. To choose single
tests, enter the namespace first: `python -m benchmarks.loopback pytest tests/workers/ray -k replaced`.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import loopback

ROOT = Path(__file__).parents[1]
LAUNCHED = "SOUNDER_TESTS_LAUNCHED"


class InNamespace(pytest.Item):
    def runtest(self):
        child = subprocess.run(
            loopback.command(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", str(self.path)),
            cwd=ROOT,
            env=os.environ | {LAUNCHED: "1", "PYTEST_ADDOPTS": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if child.returncode == loopback.UNAVAILABLE:
            pytest.skip(child.stdout.strip())
        if child.returncode:
            pytest.fail(child.stdout, pytrace=False)

    def reportinfo(self):
        return self.path, 0, f"{self.path.name} in a network namespace"


class LaunchedFile(pytest.File):
    def collect(self):
        item = InNamespace.from_parent(self, name="in_namespace")
        item.add_marker(pytest.mark.timeout(900))
        item.add_marker(pytest.mark.slow)
        yield item


def pytest_pycollect_makemodule(module_path, parent):
    if not (loopback.isolated() or os.environ.get(LAUNCHED)):
        return LaunchedFile.from_parent(parent, path=module_path)
