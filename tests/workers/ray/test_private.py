"""A Ray that Sounder starts itself."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap

import psutil
import pytest
import ray
from toy_workers import Probe, ask, gone, importing_tests

from sounder import ConfigError
from sounder._workers import capacity, open_pool
from sounder._workers.machine import usable_cores

pytestmark = pytest.mark.slow


def descendants(pid):
    return [child.pid for child in psutil.Process(pid).children(recursive=True)]


def test_it_fits_the_workers_stays_on_loopback_and_leaves_nothing():
    def handler(*arguments):
        heard.append(arguments[0])

    heard, before = [], descendants(os.getpid())
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        with open_pool("ray", 1, cpus_per_worker=os.cpu_count() + 14) as pool:
            pool.start(0, Probe)
            assert ask(pool, 0, "variable", "RAY_USAGE_STATS_ENABLED") == "0"
            ask(pool, 0, "start_child")
            pids = set(descendants(os.getpid())) - set(before)
            listening = {
                connection.laddr.ip.removeprefix("::ffff:")
                for connection in psutil.net_connections()
                if connection.status == psutil.CONN_LISTEN and connection.pid in {os.getpid(), *pids}
            }
            signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert heard == [signal.SIGTERM] * 2
    assert listening == {"127.0.0.1"}
    assert not ray.is_initialized()
    assert gone(*pids)


def test_it_ends_when_the_caller_is_killed():
    code = """
        import time
        from toy_workers import Probe, ask
        from sounder._workers import open_pool
        pool = open_pool("ray", 1)
        pool.start(0, Probe)
        print(ask(pool, 0, "start_child"), flush=True)
        pool.submit(0, "rest", 1000)
        time.sleep(1000)
    """
    with subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=importing_tests(),
        stdout=subprocess.PIPE,
    ) as caller:
        child = caller.stdout.readline()
        pids = descendants(caller.pid)
        caller.kill()
    assert int(child) in pids
    assert gone(*pids)


def test_its_capacity_is_this_machines_cores(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert capacity("ray", None, 1) == usable_cores()
    assert not ray.is_initialized()


def test_uv_run_uploads_nothing(tmp_path):
    """Ray knows `uv run` by an ancestor's command line, which Python has here under the name `uv`."""
    code = """
        import os, ray
        from toy_workers import Probe, ask
        from sounder._workers import open_pool
        with open_pool("ray", 1) as pool:
            assert not ray.get_runtime_context().runtime_env
            pool.start(0, Probe)
            assert ask(pool, 0, "echo", 7) == 7
            session = os.path.join(os.environ["RAY_TMPDIR"], "ray", "session_latest")
            assert not any("_ray_pkg" in folder for folder, _, _ in os.walk(session))
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(code))
    (tmp_path / "run").write_text(
        f"import subprocess; subprocess.run([{sys.executable!r}, 'job.py'], check=True)"
    )
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # Short, for sockets.
        variables = importing_tests() | {"RAY_TMPDIR": folder}
        command = ["uv", "run", "job.py"]
        subprocess.run(command, executable=sys.executable, cwd=tmp_path, env=variables, check=True)


def test_a_bad_address_is_refused_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(ConfigError, match=f"Nothing answers at {address}"):
            open_pool("ray", 1, address=address)
        for malformed in ("127.0.0.1", "127.0.0.1:port", f"ray://{address}"):
            with pytest.raises(ConfigError, match="HOST:PORT"):
                open_pool("ray", 1, address=malformed)
