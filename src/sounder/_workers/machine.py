"""The cores and memory that this process may use, container limits included."""

import os
from pathlib import Path

from sounder._system import system
from sounder.errors import ConfigError

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _numbers(*files: Path) -> list[int]:
    """The numbers in these files; none if one is missing or says that there is no limit."""
    try:
        numbers = [int(word) for file in files for word in file.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _groups(controller: str = "") -> list[Path]:
    """This process's control group and its ancestors, any of which can set a limit.

    Version 1 has a tree for each `controller`. Version 2 has one tree, which has no name.
    """
    try:
        lines = [line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()]
    except OSError:
        lines = []
    tree = _CGROUP / controller
    parts = next((Path(own).parts[1:] for _, names, own in lines if controller in names.split(",")), ())
    while parts and not (tree / parts[0]).is_dir():  # A container sees only the tree below its own group.
        parts = parts[1:]
    return [tree.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]


def usable_cores() -> int:
    """The cores left by the affinity mask and any CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group / "cpu.max") for group in _groups()]
    quotas += [_numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us") for group in _groups("cpu")]
    return min([cores, *(max(1, quota[0] // quota[1]) for quota in quotas if quota)])


def usable_memory() -> int:
    """Bytes of physical memory, or the container's limit."""
    files = [group / "memory.max" for group in _groups()]
    files += [group / "memory.limit_in_bytes" for group in _groups("memory")]
    return min([system.physical_memory(), *(limit for file in files for limit in _numbers(file))])


def require_memory(size: int, what: str, remedy: str) -> None:
    """Refuse, before allocating it, something that cannot fit."""
    if size > (limit := usable_memory()):
        raise ConfigError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, and there is {limit / 1e9:,.1f} GB. {remedy}"
        )
