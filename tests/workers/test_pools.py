import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading
from functools import partial

import numpy as np
import psutil
import pytest
from toy_workers import KILLED, PATIENCE, Probe, ask, eventually, gone, importing_tests

from sounder import ConfigError, EnvError, WorkerError
from sounder._workers import open_pool
from sounder._workers.block import Block
from sounder._workers.local import pool as local
from sounder._workers.pool import THREAD_VARIABLES, Lost, Reply

FIELDS = {"x": ((4,), "f4")}


def script(code):
    """Start a program that has no `__main__` guard and can import the probe."""
    return subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=importing_tests(),
        stdout=subprocess.PIPE,
        text=True,
    )


def test_a_blocks_arrays_are_zeroed_aligned_and_apart():
    block = Block({"a": ((3,), "u1"), "empty": ((0, 2), "f4"), "b": ((2, 5), "f8")})
    block["a"][:] = 255
    assert block["b"].shape == (2, 5)
    assert not block["b"].any()
    assert [block[name].ctypes.data % 64 for name in "ab"] == [0, 0]


@pytest.mark.parametrize("size", [1, 2], ids=["inline", "processes"])
def test_calls_are_answered_in_order_over_shared_arrays(size, tmp_path):
    with open_pool("local", size) as pool:
        block = pool.block(FIELDS)
        pool.start(0, lambda: Probe(block, tmp_path / "closed"))
        assert (ask(pool, 0, "pid") == os.getpid()) == pool.in_process == (size == 1)
        block["x"][:] = 1
        pool.submit(0, "add", 2, send=[block], fetch=[block])
        pool.submit(0, "total")
        pool.submit(0, "echo", b"long" * 50_000)
        replies = [pool.receive(PATIENCE) for _ in range(3)]
        assert replies == [Reply(0, None), Reply(0, 12.0), Reply(0, b"long" * 50_000)]
        np.testing.assert_array_equal(block["x"], 3)
        assert pool.receive(0.01) is None
    assert (tmp_path / "closed").exists()


def test_an_inline_worker_raises_the_original_exception():
    with open_pool("local", 1) as pool:
        pool.start(0, Probe)
        with pytest.raises(ZeroDivisionError):
            ask(pool, 0, "throw", ZeroDivisionError())


def test_errors_come_back_with_the_workers_traceback():
    with open_pool("local", 3) as pool:
        pool.start(0, lambda: 1 / 0)
        with pytest.raises(WorkerError, match=r"(?s)Worker 0 raised.*<lambda>.*ZeroDivisionError"):
            pool.receive(PATIENCE)
        pool.start(1, Probe)
        with pytest.raises(EnvError, match=r"^step 7$"):
            ask(pool, 1, "throw", EnvError("step 7"))
        with pytest.raises(ConfigError, match="cannot be sent to a worker"):
            pool.start(2, partial(Probe, threading.Lock()))


def test_a_killed_worker_is_lost_once_and_replaced_though_its_child_lives():
    with open_pool("local", 2) as pool:
        pool.start(1, Probe)
        assert {ask(pool, 1, "variable", name) for name in THREAD_VARIABLES} == {"1"}
        pid, child = ask(pool, 1, "pid"), ask(pool, 1, "start_child")
        psutil.Process(pid).kill()
        pool.submit(1, "echo", "dropped")
        lost = pool.receive(PATIENCE)
        assert (type(lost), lost.rank) == (Lost, 1)
        assert KILLED in lost.reason
        assert gone(child)
        assert pool.start(1, Probe)
        assert ask(pool, 1, "echo", "again") == "again"


def test_only_watched_code_is_timed():
    with open_pool("local", 1, timeout=0.1) as pool:
        pool.start(0, Probe)
        assert ask(pool, 0, "rest", 0.3) is None
        pool.submit(0, "hang")
        reason = pool.receive(PATIENCE).reason
        assert pool.receive(0.01) is None
    assert "hung for more than 0.1 s" in reason
    assert "time.sleep(1000)" in reason


def test_a_frozen_worker_is_lost(monkeypatch):
    with open_pool("local", 1, timeout=0.1) as pool:
        pool.start(0, Probe)
        pid = ask(pool, 0, "pid")
        assert eventually(lambda: pool._pulses["time"][0] > 0)
        monkeypatch.setattr(local, "_FROZEN_MARGIN", 0.1)
        psutil.Process(pid).suspend()
        assert "no sign of life" in pool.receive(PATIENCE).reason
        assert gone(pid)


def test_the_lock_excludes_and_death_releases_it():
    with open_pool("local", 3) as pool:
        block, lock = pool.block(FIELDS), pool.lock()
        for rank in range(3):
            pool.start(rank, partial(Probe, block))
        pool.submit(2, "die_holding", lock)
        assert pool.receive(PATIENCE) == Lost(2, "exited with 3")
        for rank in range(2):
            pool.submit(rank, "count", lock, 300)
        assert {pool.receive(PATIENCE).rank for _ in range(2)} == {0, 1}
        assert block["x"][0] == 600


def test_closing_interrupts_a_busy_worker(tmp_path):
    with open_pool("local", 2) as pool:
        pool.start(0, partial(Probe, marker=tmp_path / "closed"))
        pid = ask(pool, 0, "pid")
        pool.submit(0, "rest", 1000, tmp_path / "busy")
        assert eventually((tmp_path / "busy").exists)
    assert (tmp_path / "closed").exists()
    assert gone(pid)


@pytest.mark.posix
def test_closing_frees_every_descriptor():
    before = len(os.listdir("/dev/fd"))
    with open_pool("local", 2) as pool:
        pool.start(0, partial(Probe, pool.block(FIELDS)))
    del pool
    assert len(os.listdir("/dev/fd")) <= before


def test_a_busy_worker_raises_the_signal_that_it_is_asked_to(tmp_path):
    class Listener(Probe):
        def listen(self):
            signal.signal(signal.SIGTERM, lambda number, frame: heard.append(number))
            (tmp_path / "busy").touch()
            return eventually(lambda: heard)

    heard = []
    with open_pool("local", 1, timeout=PATIENCE) as pool:
        pool.start(0, Listener)
        pool.submit(0, "listen")
        assert eventually((tmp_path / "busy").exists)
        pool.raise_signal(0, signal.SIGTERM)
        assert pool.receive(PATIENCE) == Reply(0, [signal.SIGTERM])


def test_a_default_timeout_for_sockets_does_not_apply_to_workers():
    socket.setdefaulttimeout(0.01)
    try:
        with open_pool("local", 1, timeout=PATIENCE) as pool:
            pool.start(0, partial(Probe, bytes(4_000_000)))  # More than fits, while the worker starts up.
            assert ask(pool, 0, "echo", 1) == 1
    finally:
        socket.setdefaulttimeout(None)


def test_workers_and_their_children_end_when_the_caller_is_killed():
    with script("""
        import time
        from toy_workers import Probe, ask
        from sounder._workers import open_pool
        pool = open_pool("local", 2)
        pool.start(0, Probe)
        pool.start(1, Probe)
        pids = [ask(pool, 0, "pid"), ask(pool, 1, "pid"), ask(pool, 1, "start_child")]
        pool.submit(0, "rest", 1000)
        print(*pids, flush=True)
        time.sleep(1000)
    """) as caller:
        pids = [int(pid) for pid in caller.stdout.readline().split()]
        caller.kill()
    assert len(pids) == 3
    assert gone(*pids)


@pytest.mark.posix
def test_a_soft_descriptor_limit_is_raised_and_a_hard_one_named():
    with script("""
        import resource
        from toy_workers import Probe, ask
        from sounder import ConfigError
        from sounder._workers import open_pool
        resource.setrlimit(resource.RLIMIT_NOFILE, (10, 64))
        with open_pool("local", 2) as pool:
            pool.start(1, Probe)
            print(ask(pool, 1, "echo", "ran"))
        try:
            open_pool("local", 50)
        except ConfigError as error:
            print(error)
    """) as caller:
        ran, refusal = caller.stdout.read().splitlines()
    assert ran == "ran"
    assert "the limit is 64" in refusal
    assert "ulimit -n" in refusal


def test_a_wrong_backend_or_a_stray_address_is_refused():
    with pytest.raises(ConfigError, match="Did you mean 'ray'"):
        open_pool("rey", 2)
    with pytest.raises(ConfigError, match="needs backend='ray'"):
        open_pool("local", 2, address="auto")
