"""What every benchmark needs: result files, peers' virtual environments, fresh processes and tables."""

import contextlib
import datetime
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from sounder._runs.files import write_atomic
from sounder._workers.machine import usable_cores, usable_memory

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
REQUIREMENTS = ROOT / "benchmarks" / "peers"
PEERS = ROOT / ".peers"
TIMEOUT = 600
_PACKAGES = ("sounder-rl", "gymnasium", "numpy", "numba", "torch", "mujoco", "ale-py", "ray")
_GENERATIONS = {
    "cpu family 25, model 1,": "Zen 3",
    "cpu family 25, model 17,": "Zen 4",
    "cpu family 26,": "Zen 5",
}


class TrialError(RuntimeError):
    """A measuring process failed or ran out of time."""


def load(name: str) -> dict[str, Any]:
    """The cases in benchmarks/results/NAME.json; none if it does not exist yet."""
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def save(name: str, case: str, result: Mapping[str, Any], *, peers: Iterable[str] = ()) -> None:
    """Put one case into benchmarks/results/NAME.json, and keep the others.

    Cases are retaken one at a time, so each has its own `taken`: date, commit, hardware and versions.
    """
    cases = load(name) | {case: {**result, "taken": provenance(peers)}}
    RESULTS.mkdir(exist_ok=True)
    write_atomic(RESULTS / f"{name}.json", (json.dumps(cases, indent=1) + "\n").encode())


def provenance(peers: Iterable[str] = ()) -> dict[str, Any]:
    """When, on what and with which code a measurement was taken."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    git = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True)
    return {
        "date": datetime.date.today().isoformat(),
        "commit": git.stdout.strip() or None,
        "hardware": {
            "processor": _processor(),
            "cores": usable_cores(),
            "memory_gb": round(usable_memory() / 2**30),
            "system": f"{platform.system()} {platform.machine()}",
        },
        "versions": versions,
        "peers": {peer: _pins(peer) for peer in sorted(peers)},
    }


def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        return platform.processor()
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    widest = [flag for flag in ("avx512f", "avx2") if flag in info.get("flags", "").split()][:1]
    # A virtual machine's model name can be the same for several generations.
    generation = [f"{key} {info[key]}" for key in ("cpu family", "model") if key in info]
    return ", ".join([info.get("model name", platform.machine()), *generation, *widest])


def stolen_seconds() -> float:
    """For how long so far the host has withheld this virtual machine's mean core. 0 where that is unknown."""
    try:
        ticks = int(Path("/proc/stat").read_text().split()[8])
    except OSError:
        return 0.0
    return ticks / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def _pins(peer: str) -> list[str]:
    lines = (REQUIREMENTS / f"{peer}.txt").read_text().splitlines()
    return [pin for line in lines if (pin := line.partition("#")[0].strip())]


def peer_python(peer: str) -> Path:
    """The interpreter of .peers/PEER, made or brought up to date from benchmarks/peers/PEER.txt."""
    folder, pins = PEERS / peer, _pins(peer)
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if installed.exists() and installed.read_text().splitlines() == pins:
        return python
    print(f"Installing the peer {peer} into .peers/{peer}", file=sys.stderr)
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    # PyTorch goes first and alone, or pip may fetch a CUDA build while it resolves the rest.
    for group in ([pin for pin in pins if pin.startswith("torch==")], pins):
        if group:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *group], check=True, stdout=sys.stderr)
    installed.write_text("\n".join(pins))
    return python


def run(
    command: Sequence[str | Path], *, env: Mapping[str, str | None] | None = None, timeout: float = TIMEOUT
) -> None:
    """Run a command quietly from the repository's root. A value of None in `env` unsets that variable."""
    variables = {key: value for key, value in {**os.environ, **(env or {})}.items() if value is not None}
    with tempfile.TemporaryFile() as log:
        # Its own session, so that whatever it leaves running can be ended before the next measurement.
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            failure = f"exited with {code}" if (code := process.wait(timeout)) else None
        except subprocess.TimeoutExpired:
            failure = f"ran past {timeout:g} s"
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if failure:
            log.seek(0)
            tail = log.read()[-4000:].decode(errors="replace")
            raise TrialError(f"{' '.join(map(str, command))} {failure}. Its last output:\n{tail}")


def call(
    function: str,
    arguments: Mapping[str, Any] | None = None,
    *,
    python: str | Path = sys.executable,
    env: Mapping[str, str | None] | None = None,
    loopback: bool = False,
    timeout: float = TIMEOUT,
) -> Any:
    """What `"package.module:function"` returns for these keyword arguments, in a fresh process of `python`.

    Arguments and result travel as JSON. A peer's interpreter has no Sounder, so a module that runs there
    cannot import this one. Anything that starts Ray needs `loopback`.
    """
    isolate = [sys.executable, "-m", "benchmarks.loopback"] if loopback else []
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        callee = [python, "-m", "benchmarks.peers", function, json.dumps(arguments or {}), answer]
        run([*isolate, *callee], env=env, timeout=timeout)
        return json.loads(answer.read_text())


def generation(result: Mapping[str, Any]) -> str:
    """Return a short name for the processor on which a saved case was taken."""
    processor = result["taken"]["hardware"]["processor"]
    return next((name for mark, name in _GENERATIONS.items() if mark in processor), processor)


def spread(values: Sequence[float], form: str = "{:,.0f}") -> str:
    """Return the mean of some values, and their range unless both of its ends print the same."""
    mean, low, high = map(form.format, (statistics.fmean(values), min(values), max(values)))
    if low == high:
        return mean
    return f"{mean} ({low} to {high})" if min(values) < 0 else f"{mean} ({low}–{high})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table. Cells are printed as they are, and None as nothing."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join("" if c is None else str(c) for c in line) + " |" for line in lines)
