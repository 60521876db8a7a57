import os

import pytest

from sounder import ConfigError
from sounder._workers import capacity, machine


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Writes the control files of a 64-core machine on which this process is in the group `job/step`."""
    (tmp_path / "membership").write_text(
        "3:cpu,cpuacct:/job/step\n2:memory:/job/step\n1:name=systemd:/other\n0::/job/step\n"
    )
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "350000 100000"}, 3),
        ({"cpu.max": "20000 100000"}, 1),
        ({"cpu.max": "12800000 100000"}, 64),
        ({"job/cpu.max": "400000 100000", "job/step/cpu.max": "800000 100000"}, 4),
        ({"other/cpu.max": "100000 100000"}, 64),
        ({"cpu/cpu.cfs_quota_us": 100000, "cpu/cpu.cfs_period_us": 50000}, 2),
        ({"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
        ({"cpu/job/step/cpu.cfs_quota_us": 300, "cpu/job/step/cpu.cfs_period_us": 100}, 3),
        ({"cpu/job/cpu.cfs_quota_us": 500, "cpu/job/cpu.cfs_period_us": 100, "cpu/job/step/tasks": 1}, 5),
        ({"cpu/other/cpu.cfs_quota_us": 100, "cpu/other/cpu.cfs_period_us": 100}, 64),
        # In a container whose own group is `job`.
        ({"cpu/step/cpu.cfs_quota_us": 600, "cpu/step/cpu.cfs_period_us": 100}, 6),
        ({"step/cpu.max": "700 100"}, 7),
    ],
)
def test_the_tightest_quota_sets_the_cores(cgroups, files, cores):
    cgroups(files)
    assert machine.usable_cores() == cores


@pytest.mark.parametrize(
    "file",
    [
        "job/memory.max",
        "memory/memory.limit_in_bytes",
        "memory/job/memory.limit_in_bytes",
        "memory/job/step/memory.limit_in_bytes",
    ],
)
def test_what_exceeds_the_memory_limit_is_refused(cgroups, file):
    cgroups({"job/step/memory.max": "max", file: 500_000_000})
    machine.require_memory(500_000_000, "The buffer", "Use less.")
    with pytest.raises(ConfigError, match=r"The buffer would take 2\.0 GB .* there is 0\.5 GB\. Use less\."):
        machine.require_memory(2_000_000_000, "The buffer", "Use less.")


def test_local_capacity_is_the_usable_cores(cgroups):
    cgroups({"cpu.max": "350000 100000"})
    assert capacity("local", None, 1) == 3
    with pytest.raises(ConfigError, match="needs backend='ray'"):
        capacity("local", "auto", 1)
