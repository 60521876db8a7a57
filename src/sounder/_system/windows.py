"""Windows, with the names of `posix`. What processes share here is gone when the last of them is."""

import ctypes
import mmap
import pickle
import signal
import socket
import subprocess
import sys
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPVOID, UINT
from typing import Any

assert sys.platform == "win32"

INTERRUPTION = signal.SIGINT
command_line, signal_main_thread = subprocess.list2cmdline, signal.raise_signal

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_WAIT_MILLISECONDS, _WAIT_TIMEOUT, _WAIT_FAILED = 100, 0x102, 0xFFFFFFFF
_EXTENDED_LIMITS, _KILL_ON_JOB_CLOSE = 9, 0x2000


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", DWORD), ("others", ctypes.c_uint64 * 15))


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (("size", DWORD), ("load", DWORD), ("total", ctypes.c_uint64), ("others", ctypes.c_uint64 * 6))


def _function(name: str, result: Any, *parameters: Any, failure: int = 0) -> Callable[..., int]:
    def check(value: int | None, *call: Any) -> Any:
        if (value or 0) == failure:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = _kernel32[name]
    function.restype, function.argtypes, function.errcheck = result, parameters, check
    return function


_close = _function("CloseHandle", BOOL, HANDLE)
_create_mutex = _function("CreateMutexW", HANDLE, LPVOID, BOOL, LPCWSTR)
_release_mutex = _function("ReleaseMutex", BOOL, HANDLE)
_wait = _function("WaitForSingleObject", DWORD, HANDLE, DWORD, failure=_WAIT_FAILED)
_create_job = _function("CreateJobObjectW", HANDLE, LPVOID, LPCWSTR)
_limit_job = _function("SetInformationJobObject", BOOL, HANDLE, ctypes.c_int, LPVOID, DWORD)
_join_job = _function("AssignProcessToJobObject", BOOL, HANDLE, HANDLE)
_end_job = _function("TerminateJobObject", BOOL, HANDLE, UINT)
_this_process = _function("GetCurrentProcess", HANDLE)
_memory_status = _function("GlobalMemoryStatusEx", BOOL, LPVOID)


def _new_name() -> str:
    return f"sounder-{uuid.uuid4().hex}"


class _Mutex:
    def __init__(self, name: str | None = None) -> None:
        self._name = name or _new_name()
        self._handle = _create_mutex(None, False, self._name)
        weakref.finalize(self, _close, self._handle)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mutex, (self._name,)

    def __enter__(self) -> None:
        """In short waits, between which signals are handled. A mutex whose holder died counts as taken."""
        while _wait(self._handle, _WAIT_MILLISECONDS) == _WAIT_TIMEOUT:
            pass

    def __exit__(self, *exception: object) -> None:
        _release_mutex(self._handle)


new_lock = _Mutex


class _NamedMemory:
    """Other processes find its parts and its `lock` by name. The page file backs it."""

    def __init__(self) -> None:
        self._parts: list[mmap.mmap] = []
        self.lock = _Mutex()

    def add(self, size: int) -> str:
        self._parts.append(map_memory(name := _new_name(), size))
        return name

    def close(self) -> None:
        while self._parts:
            self._parts.pop().close()


new_memory = _NamedMemory


def map_memory(address: str, size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, tagname=address)


def physical_memory() -> int:
    _memory_status(ctypes.byref(status := _MemoryStatus(size=ctypes.sizeof(_MemoryStatus))))
    return status.total


def launch(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options)


def launch_python(
    arguments: Sequence[str],
    variables: Mapping[str, str],
    sockets: Sequence[socket.socket],
    memory: _NamedMemory,
) -> "subprocess.Popen[bytes]":
    """A virtual environment's `python.exe` only starts the real one, so it is bypassed as `multiprocessing` does."""
    command = [vars(sys)["_base_executable"], *arguments]
    process = launch(command, env={**variables, "__PYVENV_LAUNCHER__": sys.executable}, stdin=subprocess.PIPE)
    assert process.stdin is not None
    with process.stdin:
        pickle.dump([each.share(process.pid) for each in sockets], process.stdin)
    return process


def take_sockets() -> list[socket.socket]:
    sockets = [socket.fromshare(shared) for shared in pickle.load(sys.stdin.buffer)]
    for each in sockets:
        each.set_inheritable(False)
    return sockets


def found_family() -> Callable[[], object]:
    """The family is a job whose only handle is here, so it ends with this process, however that ends."""
    job, limits = _create_job(None, None), _JobLimits(flags=_KILL_ON_JOB_CLOSE)
    _limit_job(job, _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
    _join_job(job, _this_process())
    return lambda: _end_job(job, 0)


def kill_family(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
