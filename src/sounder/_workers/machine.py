"""The cores and memory that this process may use, container limits included."""

import math
import os
from pathlib import Path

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


def _groups() -> list[Path]:
    """This process's version 2 control group and its ancestors, any of which can set a limit."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        lines = []
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    return [_CGROUP / part for part in (own, *own.parents)]


def usable_cores() -> int:
    """The cores left by the affinity mask and any CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group / "cpu.max") for group in _groups()]
    quotas.append(_numbers(_CGROUP / "cpu/cpu.cfs_quota_us", _CGROUP / "cpu/cpu.cfs_period_us"))
    return min([cores, *(max(1, quota[0] // quota[1]) for quota in quotas if quota)])


def usable_memory() -> float:
    """Bytes of physical memory, or the container's limit; infinite where the system does not say."""
    physical = (
        os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    )
    files = [*(group / "memory.max" for group in _groups()), _CGROUP / "memory/memory.limit_in_bytes"]
    return min([physical, *(limit for file in files for limit in _numbers(file))])


def require_memory(size: int, what: str, remedy: str) -> None:
    """Refuse, before allocating it, something that cannot fit."""
    if size > (limit := usable_memory()):
        raise ConfigError(
            f"{what} would take {size / 1e9:,.1f} GB of memory, and there is {limit / 1e9:,.1f} GB. {remedy}"
        )
