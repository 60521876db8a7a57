"""Run a command where the only network is loopback: `python -m benchmarks.loopback COMMAND...`.

Ray asks cloud metadata addresses which cloud it is on when it starts, whatever its settings. Tests and
benchmarks start it through this launcher, so that they reach no other machine.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

OPT_IN = "SOUNDER_ALLOW_NETWORK"
"""Set to 1 to run the command on the machine's own network where no namespace can be made."""

UNAVAILABLE = 77
"""The exit status when there is no namespace and no opt-in. The command has not run."""

_RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_CLONE_NEWUSER, _CLONE_NEWNET = 0x10000000, 0x40000000
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_REQUEST = struct.Struct("16sH22x")


def _control(request: int, interface: str, flags: int = 0) -> int:
    """Get or set an interface's flags."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        return _REQUEST.unpack(fcntl.ioctl(handle, request, _REQUEST.pack(interface.encode(), flags)))[1]


def isolated() -> bool:
    """Whether loopback is the only interface that is up. Some kernels put idle tunnels in every namespace."""
    if sys.platform != "linux":
        return False
    return [name for _, name in socket.if_nameindex() if _control(_SIOCGIFFLAGS, name) & _IFF_UP] == ["lo"]


def command(*arguments: str) -> list[str]:
    """The command line that runs `arguments` through this launcher, from any folder."""
    return [sys.executable, __file__, *arguments]


def _unshare(flags: int) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _enter() -> None:
    """Move this process, which must have one thread, to a new network namespace."""
    if sys.platform != "linux":
        raise OSError("only Linux has them")
    user, group = os.geteuid(), os.getegid()
    try:
        _unshare(_CLONE_NEWNET)
    except PermissionError:
        _unshare(_CLONE_NEWUSER | _CLONE_NEWNET)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _control(_SIOCSIFFLAGS, "lo", _IFF_UP)


def main(arguments: list[str]) -> int:
    if not arguments:
        print(__doc__, file=sys.stderr)
        return 2
    try:
        if not isolated():
            _enter()
    except OSError as error:
        if os.environ.get(OPT_IN) != "1":
            print(
                f"No loopback-only network namespace can be made here ({error}). Ray contacts cloud "
                f"metadata addresses when it starts; set {OPT_IN}=1 to allow that.",
                file=sys.stderr,
            )
            return UNAVAILABLE
    os.execvpe(arguments[0], arguments, os.environ | _RAY_SETTINGS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
