"""A worker, and ways to wait for it, for the tests of every pool."""

import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from sounder._workers.watch import watch

PATIENCE = 120
KILLED = "exited with 15" if sys.platform == "win32" else "was killed by signal 9"
"""How a worker is said to have ended, after `psutil.Process.kill`."""


class Probe:
    """Runs the functions below in the worker's process, and leaves a file behind when it is closed."""

    def __init__(self, block=None, marker=None):
        self.block, self.marker = block, marker

    def echo(self, value):
        return value

    def pid(self):
        return os.getpid()

    def variable(self, name):
        return os.environ.get(name)

    def total(self, block=None):
        return float((block or self.block)["x"].sum())

    def add(self, amount, block=None):
        (block or self.block)["x"][:] += amount

    def throw(self, error):
        raise error

    def hang(self):
        with watch:
            time.sleep(1000)

    def rest(self, seconds, marker=None):
        if marker is not None:
            Path(marker).touch()
        time.sleep(seconds)

    def start_child(self):
        return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)"], close_fds=False).pid

    def die_holding(self, lock):
        with lock:
            os._exit(3)

    def count(self, lock, times):
        for _ in range(times):
            with lock:
                seen = float(self.block["x"][0])
                time.sleep(0)
                self.block["x"][0] = seen + 1

    def close(self):
        if self.marker is not None:
            Path(self.marker).touch()


def ask(pool, rank, method, *args, **blocks):
    pool.submit(rank, method, *args, **blocks)
    reply = pool.receive(PATIENCE)
    assert reply.rank == rank
    return reply.value


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def gone(*pids):
    """Whether these processes end. A zombie has: only its adoptive parent is slow."""

    def ended(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(ended, pids)))


def importing_tests():
    """Environment variables for a process that imports these helpers, and the same Sounder as this one."""
    folders = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
