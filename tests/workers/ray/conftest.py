"""Ray contacts cloud metadata addresses when it starts, so these tests run with loopback alone.

Under plain `pytest` each file here is one test, which runs the file in a network namespace. To choose single
tests, enter the namespace first: `python -m benchmarks.loopback pytest tests/workers/ray -k replaced`.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[3]
sys.path.append(str(ROOT))

from benchmarks import loopback  # noqa: E402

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
        yield item


def pytest_pycollect_makemodule(module_path, parent):
    if not (loopback.isolated() or os.environ.get(LAUNCHED)):
        return LaunchedFile.from_parent(parent, path=module_path)


class TwoNodes:
    """A real cluster, with CPUS on each node."""

    CPUS = 2

    def __init__(self):
        from ray.cluster_utils import Cluster

        self._cluster = Cluster()
        options = {"num_cpus": self.CPUS, "object_store_memory": 200 * 2**20, "include_dashboard": False}
        self.first = self._cluster.add_node(**options)
        self.second = self._cluster.add_node(**options)
        self.address = self._cluster.address

    def kill_second(self):
        """Kill the node's raylet, as a crash would. Its workers are left to notice by themselves."""
        raylet = psutil.Process(self.second.all_processes["raylet"][0].process.pid)
        agents = [child for child in raylet.children() if "Agent" in child.name()]
        for process in (raylet, *agents):
            process.kill()
        raylet.wait()  # Its workers would take a zombie for alive.

    def shutdown(self):
        nodes = (self.first, self.second)
        processes = [
            info.process for node in nodes for infos in node.all_processes.values() for info in infos
        ]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in (*psutil.Process(process.pid).children(recursive=True), process):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


@pytest.fixture(scope="module")
def cluster():
    """A cluster that this process is connected to. A test that kills a node goes last in its file."""
    with (
        pytest.MonkeyPatch.context() as patch,
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,  # Short, for sockets.
    ):
        patch.setenv("RAY_TMPDIR", folder)  # Or this would become the machine's cluster for address="auto".
        patch.setenv("RAY_worker_niceness", "0")  # Or a busy machine starves the workers.
        patch.setenv("RAY_health_check_period_ms", "500")  # A dead node is noticed after five checks.
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        import ray

        nodes = TwoNodes()
        try:
            ray.init(nodes.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
