import os
import runpy
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

# Tests run side by side, and threads that compete for a core slow tiny networks a hundredfold.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

STARTUP = Path(__file__).parent / "startup"
runpy.run_path(str(STARTUP / "sitecustomize.py"))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)]))

SLOW_TESTS_IN_A_LAUNCHED_FILE = 10


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Hand out the files with the most slow tests first, so that no core is left waiting for one at the end."""
    if not hasattr(config, "workerinput"):
        return
    slow, every = Counter(), Counter(item.path for item in items)
    for item in items:
        if item.get_closest_marker("slow"):
            slow[item.path] += SLOW_TESTS_IN_A_LAUNCHED_FILE if item.name == "in_namespace" else 1
    items.sort(key=lambda item: (-slow[item.path], -every[item.path]))


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs what Windows lacks")
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture
def ctrl_c():
    """Have SIGINT raise KeyboardInterrupt, although a job in the background ignores it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def unfused(monkeypatch):
    """For tests of what a graph computes. Each fused chain is a compilation, and the engines' tests cover those."""
    monkeypatch.setattr("sounder._compiler.engines.compiled.fusion._fuse", lambda roots: roots)
