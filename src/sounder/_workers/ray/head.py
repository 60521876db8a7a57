"""A private Ray for one pool.

It is kept by a process in a group of its own. Started from the caller, Ray would get the signals meant for
the caller's process group, and its agents would outlive a caller that is killed.
"""

import contextlib
import logging
import os
import signal
import subprocess
import sys

from sounder.errors import WorkerError

_BOOT = "import sys; sys.path[:] = sys.argv[3:]; from sounder._workers.ray.head import keep; keep()"
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this is what keeps Ray on 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Or `uv run` makes Ray upload the working folder.
    "RAY_worker_niceness": "0",
    # Workers have environment variables of their own, so they could not use processes started ahead.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_STOP_SECONDS = 10.0


class Head:
    def __init__(self, cpus: int) -> None:
        ours, theirs = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, str(cpus), str(theirs), *map(str, sys.path)],
            stdin=subprocess.PIPE,  # Nothing is written. The keeper sees it close, however this process ends.
            pass_fds=[theirs],
            env=os.environ | _SETTINGS,
            process_group=0,
        )
        os.close(theirs)
        try:
            with open(ours) as announcement:
                self.address = announcement.readline().strip()
            if not self.address:
                raise WorkerError("Ray could not be started on this machine. Its own error is printed above.")
        except BaseException:
            self._kill()
            raise

    def stop(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=_STOP_SECONDS)
        self._kill()

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def keep() -> None:
    """The keeper's main program."""
    import ray

    cpus, announcement = map(int, sys.argv[1:3])
    os.set_inheritable(announcement, False)
    # A scheduler signals every process of a job; the caller acts on this one. Ray's processes inherit it.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    ray.init(
        "local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False
    )
    try:
        os.write(announcement, f"{ray.get_runtime_context().gcs_address}\n".encode())
        sys.stdin.read()
        ray.shutdown()
    finally:
        os.killpg(0, signal.SIGKILL)
