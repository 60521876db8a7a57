import errno
import os
import subprocess
import sys
import threading

import pytest
from toy_workers import eventually

from sounder import ConfigError
from sounder._runs.lock import is_locked, lock_folder


@pytest.mark.slow
def test_a_writer_is_seen_excludes_others_and_holds_nothing_once_killed(tmp_path):
    code = """
import pathlib, sys
from sounder._runs.lock import lock_folder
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
@pytest.mark.slow
def test_a_forked_child_does_not_hold_the_lock(tmp_path):
    code = """
import os, pathlib, sys
from sounder._runs.lock import is_locked, lock_folder
folder = pathlib.Path(sys.argv[1])
with lock_folder(folder):
    if os.fork():
        os._exit(0)
    print("forked", flush=True)
    sys.stdin.read()
    print(is_locked(folder))
"""
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        parent.wait()
        assert parent.stdout.readline()
        assert not is_locked(tmp_path)
        assert parent.communicate()[0] == "False\n"


@pytest.mark.posix
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL])
def test_a_file_system_without_locks_is_named_and_used(tmp_path, monkeypatch, caplog, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    with lock_folder(tmp_path):
        assert f"cannot be locked ({os.strerror(number)})" in caplog.text


def test_one_process_is_excluded_too_and_a_reader_keeps_no_writer_out(tmp_path):
    with lock_folder(tmp_path), pytest.raises(ConfigError, match="Another run"), lock_folder(tmp_path):
        pass
    done = threading.Event()

    def read():
        while not done.wait(0.001):
            is_locked(tmp_path)

    (reader := threading.Thread(target=read)).start()
    try:
        for _ in range(50):
            with lock_folder(tmp_path):
                pass
    finally:
        done.set()
        reader.join()
