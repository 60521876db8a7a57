import errno
import os
import subprocess
import sys

import pytest
from toy_workers import eventually

from sounder import ConfigError
from sounder._runs.files import is_locked, lock_folder
from sounder._system import system

RECORD_LOCK = """
import fcntl, sys
fcntl.lockf(file := open(sys.argv[1], "ab"), fcntl.LOCK_EX | fcntl.LOCK_NB)
print("held", flush=True)
sys.stdin.read()
"""


def other_version(folder):
    """A process that locks the folder as the first release does."""
    command = [sys.executable, "-c", RECORD_LOCK, folder / ".lock"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def test_a_writer_is_seen_excludes_others_and_holds_nothing_once_killed(tmp_path):
    code = """
import pathlib, sys
from sounder._runs.files import lock_folder
with lock_folder(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    sys.stdin.read()
"""
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        assert is_locked(tmp_path)
        with pytest.raises(ConfigError, match="Another run"), lock_folder(tmp_path):
            pass
        writer.kill()
        assert eventually(lambda: not is_locked(tmp_path))
    with lock_folder(tmp_path):
        assert is_locked(tmp_path)


@pytest.mark.posix
def test_versions_exclude_each_other(tmp_path):
    with other_version(tmp_path) as writer:
        assert writer.stdout.readline()
        assert is_locked(tmp_path)
        with pytest.raises(ConfigError, match="Another run"), lock_folder(tmp_path):
            pass
    assert not is_locked(tmp_path)
    with lock_folder(tmp_path):
        assert is_locked(tmp_path)
        with other_version(tmp_path) as writer:
            assert not writer.stdout.readline()


@pytest.mark.posix
def test_a_forked_child_does_not_hold_the_lock(tmp_path):
    code = """
import os, pathlib, sys
from sounder._runs.files import is_locked, lock_folder
folder = pathlib.Path(sys.argv[1])
with lock_folder(folder):
    if os.fork():
        os._exit(0)
    sys.stdin.read()
    print(is_locked(folder))
"""
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        parent.wait()
        assert not is_locked(tmp_path)
        assert parent.communicate()[0] == "False\n"


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL])
def test_a_file_system_without_locks_is_named_and_used(tmp_path, monkeypatch, caplog, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(system, "claim", refuse)
    with lock_folder(tmp_path):
        assert f"cannot be locked ({os.strerror(number)})" in caplog.text
