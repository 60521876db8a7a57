"""What Sounder needs of Ray's private names. That the settings take effect is shown in test_private.py."""

import re
from pathlib import Path

import pytest
from ray._private import ray_constants
from toy_workers import eventually

import sounder
from sounder._workers.ray import internals

pytestmark = pytest.mark.slow


def test_no_other_module_uses_them():
    sources = Path(sounder.__file__).parent.rglob("*.py")
    users = [file for file in sources if re.search(r"\bray\.(_|experimental)", file.read_text())]
    assert users == [Path(internals.__file__)]


def test_settings_last_only_while_they_are_needed(monkeypatch):
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    before, inside = dict(vars(ray_constants)), {}

    def fail():
        with internals.driver_settings(loopback=True):
            inside.update(vars(ray_constants))
            raise ConnectionError

    with pytest.raises(ConnectionError):
        fail()
    assert vars(ray_constants) == before
    assert {name: value for name, value in inside.items() if value is not before[name]} == {
        "ENABLE_RAY_CLUSTER": False,
        "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": True,
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,
    }


def test_a_note_is_written_read_and_erased(cluster):
    note, other = internals.Note(), internals.Note()
    note.write("hung at ×")
    assert (note.read(), other.read()) == ("hung at ×", "")
    note.erase()
    assert note.read() == ""


def test_free_cpus_are_listed_by_node(cluster):
    assert eventually(lambda: internals.free_cpus() == {cluster.first.node_id: 2, cluster.second.node_id: 2})
