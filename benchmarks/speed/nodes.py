"""A Ray cluster whose nodes are network namespaces, joined by a bridge that leads nowhere else.

It needs root, iproute2 and util-linux, and a process that has only loopback to begin with.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import loopback

_BRIDGE, _NETWORK, _PORT = "sounder0", "10.77.0", 6379


def _run(*prefix: str, commands: list[str]) -> None:
    for command in commands:
        subprocess.run([*prefix, *command.split()], check=True)


def _namespace(number: int, processes: list[subprocess.Popen[bytes]]) -> list[str]:
    """Make one that is on the bridge, and return the prefix of a command that runs in it."""
    processes.append(holder := subprocess.Popen(["unshare", "--net", "sleep", "infinity"]))
    while os.readlink(f"/proc/{holder.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
        time.sleep(0.01)
    inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
    pair = f"link add node{number} type veth peer name wire netns {holder.pid}"
    _run("ip", commands=[pair, f"link set node{number} master {_BRIDGE} up"])
    _run(
        *inside,
        "ip",
        commands=["link set lo up", f"addr add {_NETWORK}.{number}/24 dev wire", "link set wire up"],
    )
    return inside


def bytes_exchanged() -> int:
    """Return the bytes so far between this process's node and the others, both ways, with all headers."""
    line = next(each for each in Path("/proc/self/net/dev").read_text().splitlines() if _BRIDGE in each)
    counters = line.partition(":")[2].split()
    return int(counters[0]) + int(counters[8])


@contextlib.contextmanager
def cluster(nodes: int, cpus: int) -> Iterator[str]:
    """Yield the address of a cluster with so many `cpus` on each node. The first is this process's namespace."""
    if not loopback.isolated():
        raise RuntimeError("Start this through benchmarks.loopback.")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # The launcher's 0 would keep Ray off the bridge.
    import ray

    address, processes = f"{_NETWORK}.1:{_PORT}", list[subprocess.Popen[bytes]]()
    bridge = [
        f"link add {_BRIDGE} type bridge",
        f"addr add {_NETWORK}.1/24 dev {_BRIDGE}",
        f"link set {_BRIDGE} up",
    ]
    _run("ip", commands=bridge)
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:  # Short, for sockets.
        start = [str(Path(sys.executable).with_name("ray")), "start", "--block", f"--num-cpus={cpus}"]
        start.append("--object-store-memory=100000000")
        head = ["--head", f"--port={_PORT}", "--include-dashboard=false", f"--temp-dir={folder}"]
        try:
            for number in range(1, nodes + 1):
                inside, role = (
                    (_namespace(number, processes), [f"--address={address}"]) if number > 1 else ([], head)
                )
                processes.append(
                    subprocess.Popen([*inside, *start, f"--node-ip-address={_NETWORK}.{number}", *role])
                )
                if number == 1:
                    ray.init(address, _node_ip_address=f"{_NETWORK}.1")
                while len(ray.nodes()) < number:
                    if processes[-1].poll() is not None:
                        raise RuntimeError(f"Node {number} did not start.")
                    time.sleep(0.2)
            yield address
        finally:
            ray.shutdown()
            for process in reversed(processes):
                process.terminate()
            for process in processes:
                process.wait()
