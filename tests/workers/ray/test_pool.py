import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import ray
from toy_workers import PATIENCE, Probe, ask, eventually, gone

from sounder import ConfigError, EnvError, WorkerError
from sounder._workers import capacity, open_pool
from sounder._workers.pool import THREAD_VARIABLES, Lost, Reply
from sounder._workers.ray import cluster as ray_cluster
from sounder._workers.ray import pool as ray_backend

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool(cluster):
    """Holds one CPU of the cluster's four."""
    with open_pool("ray", 1) as pool:
        pool.start(0, Probe)
        yield pool
    assert ray.is_initialized()


@pytest.mark.parametrize("length", [4, 100_000], ids=["inline", "stored"])
def test_blocks_are_copied_as_they_were_at_submit_and_once_a_version(pool, length):
    block = pool.block({"x": ((length,), "f4")})
    block["x"][:] = 1
    assert ask(pool, 0, "total", block) == 0
    pool.submit(0, "total", block, send=[block])
    block["x"][:] = 2
    pool.submit(0, "total", block, send=[block])
    block.version += 1
    pool.submit(0, "total", block, send=[block])
    block["x"][:] = 50
    assert [pool.receive(PATIENCE) for _ in range(3)] == [Reply(0, length * n) for n in (1, 1, 2)]

    for amount in (10, 100):
        pool.submit(0, "add", amount, block, fetch=[block])
    for expected in (12, 112):
        pool.receive(PATIENCE)
        np.testing.assert_array_equal(block["x"], expected)
    assert pool.receive(0.01) is None


def test_a_worker_has_one_compute_thread(pool):
    assert {ask(pool, 0, "variable", name) for name in THREAD_VARIABLES} == {"1"}


def test_a_calls_error_is_raised_with_its_traceback(pool):
    with pytest.raises(WorkerError, match=r"(?s)Worker 0 raised.*in throw.*KeyError: 'lost'"):
        ask(pool, 0, "throw", KeyError("lost"))
    with pytest.raises(EnvError, match=r"^step 7$"):
        ask(pool, 0, "throw", EnvError("step 7"))


def test_a_shortfall_is_named(pool, monkeypatch):
    with pytest.raises(ConfigError, match=r"7 workers need 7 CPUs.*room for 4: 3 CPUs short"):
        open_pool("ray", 7)
    with pytest.raises(ConfigError, match="room for 0"):  # There are four CPUs, but no three on one node.
        open_pool("ray", 1, cpus_per_worker=3)
    monkeypatch.setattr(ray_cluster, "_START_SECONDS", 0.5)
    with pytest.raises(ConfigError, match=r"4 workers need 4 CPUs.*other jobs"):
        open_pool("ray", 4)


def test_capacity_is_what_is_free_on_each_node(pool):
    """One node has one CPU free, and the other two."""
    assert [capacity("ray", None, cpus) for cpus in (1, 0.5, 1.5, 3)] == [3, 6, 1, 1]
    assert ray.is_initialized()


def test_capacity_joins_a_named_cluster_and_leaves_it(cluster, pool):
    code = f"""
import ray
from sounder._workers import capacity
print(capacity("ray", {cluster.address!r}, 1), ray.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["3", "False"]


def test_another_address_is_refused_while_connected(cluster):
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(ConfigError, match="already connected"),
    ):
        open_pool("ray", 1, address=f"127.0.0.1:{other.getsockname()[1]}")


def test_local_modules_reach_a_worker_that_lacks_the_files(cluster, tmp_path, monkeypatch):
    files = {
        "plant.py": "import pipes_lib\ndef flow():\n    from spare.parts import valve\n    return valve.SIZE",
        "pipes_lib/__init__.py": "from .sizes import WIDTH",
        "pipes_lib/sizes.py": "import threading\nLOCK = threading.Lock()\nWIDTH = 3",
        "spare/parts/valve.py": "from pipes_lib import WIDTH\nSIZE = 2 * WIDTH",
        "never_imported.py": "def fail():\n    raise ValueError('from a shipped file')",
    }
    for name, text in files.items():
        (tmp_path / "code" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "code" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "code")
    plant = importlib.import_module("plant")

    def factory():
        import never_imported

        assert plant.flow() == 6
        never_imported.fail()

    with open_pool("ray", 1) as pool:
        pool.start(0, factory)
        shutil.rmtree(tmp_path / "code")
        with pytest.raises(WorkerError, match=r"raise ValueError\('from a shipped file'\)"):
            pool.receive(PATIENCE)


def test_killed_hung_and_frozen_workers_are_lost_and_replaced(cluster, tmp_path, monkeypatch):
    with open_pool("ray", 3, timeout=0.2) as pool:
        block = pool.block({"x": ((4,), "f4")})
        block["x"][:] = 1
        for rank in range(3):
            pool.start(rank, partial(Probe, block, tmp_path / "closed"))
        pids = [ask(pool, rank, "pid", send=[block]) for rank in range(3)]

        os.kill(pids[0], signal.SIGKILL)
        pool.submit(1, "hang")
        pool.submit(1, "echo", "dropped")
        losses = sorted(pool.receive(PATIENCE) for _ in range(2))
        assert [(type(lost), lost.rank) for lost in losses] == [(Lost, 0), (Lost, 1)]
        assert "hung for more than 0.2 s" in losses[1].reason
        assert "time.sleep(1000)" in losses[1].reason

        assert pool.start(0, partial(Probe, block, tmp_path / "closed"))
        assert ask(pool, 0, "total", send=[block]) == 4
        assert ask(pool, 0, "rest", 0.6) is None

        with monkeypatch.context() as patch:
            patch.setattr(ray_backend, "_FROZEN_MARGIN", 2.0)
            os.kill(pids[2], signal.SIGSTOP)
            lost = pool.receive(PATIENCE)
        assert lost.rank == 2
        assert "no sign of life" in lost.reason

        pids.append(ask(pool, 0, "pid"))
        pool.submit(0, "rest", 1000, tmp_path / "busy")
        assert eventually((tmp_path / "busy").exists)
    assert (tmp_path / "closed").exists()
    assert gone(*pids)


def test_a_dead_nodes_worker_moves_to_free_room_and_no_further(cluster, pool):
    pool.close()
    with open_pool("ray", 3) as pool:
        for rank in range(3):
            pool.start(rank, Probe)
        doomed = {rank for rank in range(3) if pool._actors[rank].reservation.node == cluster.second.node_id}
        for rank in range(3):
            ask(pool, rank, "pid")
        cluster.kill_second()
        assert {pool.receive(PATIENCE) for _ in doomed} == {Lost(r, "was lost with its node") for r in doomed}
        replaced = [rank for rank in doomed if pool.start(rank, Probe)]
        assert len(replaced) == len(doomed) - 1
        for rank in {0, 1, 2} - doomed | set(replaced):
            assert ask(pool, rank, "echo", rank) == rank
