"""Ray contacts cloud metadata addresses when it starts, so these tests run with loopback alone."""

import contextlib
import tempfile

import psutil
import pytest
from namespace import pytest_pycollect_makemodule  # noqa: F401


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
