"""Kill runs at random, and see that each finishes or resumes: python -m benchmarks.chaos.

Every run gets one SIGKILL, in a worker or in the main process, at a random moment or in the middle of a save.
A few more runs get Ctrl-C, to time how long the command takes to save and exit.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

import sounder
from benchmarks import harness
from sounder._runs.folder import RunFolder

SCHEMES = {"synchronous": "a2c", "distributed": "dppo", "actor-learner": "impala", "Hogwild": "a3c"}
FAULTS = ("unfinished", "hangs", "orphans", "leaked_segments", "unreadable_checkpoints", "metric_gaps")
_PATIENCE, _ORPHAN_SECONDS, _STEPS_AFTER = 180.0, 10.0, 4000
_SYNCS_IN_A_SAVE = 5
_SHARED_MEMORY = Path("/dev/shm")

# Forking the main process saves a second of imports in each run. Workers start as they always do.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["sounder._api", "sounder._training.callbacks.standard", "gymnasium.envs.classic_control"]
)


def _kill(main: int, victim: str, rng: random.Random) -> None:
    os.kill(main if victim == "main" else rng.choice(psutil.Process(main).children()).pid, signal.SIGKILL)


def _train(algo: str, out: Path, seed: int, victim_of_a_save: str | None) -> None:
    """Go on until a while after a worker has been replaced."""
    os.setsid()  # Whatever it starts stays in this session, where it can be found.
    rng, fsync, syncs, replaced_at = random.Random(seed), os.fsync, itertools.count(), []
    fatal = rng.randrange(2 * _SYNCS_IN_A_SAVE, 8 * _SYNCS_IN_A_SAVE)

    def sync_or_kill(descriptor: int) -> None:
        if victim_of_a_save and next(syncs) == fatal:
            _kill(os.getpid(), victim_of_a_save, rng)
        fsync(descriptor)

    def stop_once_recovered(update: sounder.Update) -> None:
        if not replaced_at and update.metrics["worker_restarts"]:
            replaced_at.append(update.steps)
        if replaced_at and update.steps >= replaced_at[0] + _STEPS_AFTER:
            update.stop()

    os.fsync = sync_or_kill
    settings = {"workers": 2, "steps": 10**9, "checkpoint_seconds": 0.02, "on_update": stop_once_recovered}
    sounder.train("CartPole-v1", algo, seed=seed, out=out, progress=False, **settings)


def _resume(out: Path) -> None:
    steps = RunFolder(out).checkpoint_steps()[-1] + _STEPS_AFTER
    sounder.resume(out, steps=steps, workers=1, on_update=lambda update: None, progress=False)


def _wait(condition: Callable[[], Any], seconds: float = _PATIENCE) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.03)
    return True


def _living(session: int) -> list[int]:
    living = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                living.append(pid)
    return living


def _unreadable(folder: RunFolder) -> int:
    count = 0
    for steps in folder.checkpoint_steps():
        try:
            sounder.load(folder.path, checkpoint=steps)
        except sounder.SounderError:
            count += 1
    return count


def _gaps(folder: RunFolder) -> int:
    """A row's speed is over the steps that it covers, so a missing or repeated row does not add up."""
    rows = [{"steps": 0, "seconds": 0.0}, *folder.metrics()]
    wrong = int(rows[-1]["steps"] != folder.checkpoint_steps()[-1])
    for before, after in itertools.pairwise(rows):
        steps, seconds = after["steps"] - before["steps"], after["seconds"] - before["seconds"]
        wrong += steps <= 0 or abs(after["steps_per_second"] * seconds / steps - 1) > 1e-6
    return wrong


def _hung(process: Any) -> bool:
    process.join(_PATIENCE)
    hung = process.is_alive()
    process.kill()
    process.join()
    return hung


def trial(algo: str, victim: str, during_save: bool, seed: int, out: Path) -> dict[str, Any]:
    rng, folder, segments = random.Random(seed), RunFolder(out), set(_SHARED_MEMORY.glob("*"))
    main = last = _processes.Process(target=_train, args=(algo, out, seed, victim if during_save else None))
    main.start()
    if not during_save and _wait(folder.config_file.exists):
        time.sleep(rng.uniform(0, 0.3))
        _kill(main.pid, victim, rng)
    hangs = _hung(main)
    _wait(lambda: not _living(main.pid), _ORPHAN_SECONDS)
    for pid in (orphans := _living(main.pid)):
        os.kill(pid, signal.SIGKILL)
    unreadable = _unreadable(folder)
    if victim == "main":
        (last := _processes.Process(target=_resume, args=(out,))).start()
        hangs += _hung(last)
    return {
        "seed": seed,
        "victim": victim,
        "during_save": during_save,
        "unfinished": int(last.exitcode != 0),
        "hangs": int(hangs),
        "orphans": len(orphans),
        "leaked_segments": len(set(_SHARED_MEMORY.glob("*")) - segments),
        "unreadable_checkpoints": unreadable,
        "metric_gaps": _gaps(folder),
    }


def interrupt(algo: str, out: Path) -> float:
    """Seconds from Ctrl-C until the command has saved and exited."""
    folder = RunFolder(out)
    with subprocess.Popen(
        [sys.executable, "-m", "sounder", "train", algo, "CartPole-v1", "--workers", "2", "--out", out],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as command:
        _wait(folder.metrics)
        started = time.perf_counter()
        command.send_signal(signal.SIGINT)
        code = command.wait()
    seconds = time.perf_counter() - started
    if code != 128 + signal.SIGINT or _gaps(folder):
        raise harness.TrialError(f"Ctrl-C ended {algo} with {code}, or without saving it.")
    return round(seconds, 3)


def table() -> str:
    rows = [
        [
            scheme,
            len(case["trials"]),
            sum(trial["victim"] == "main" for trial in case["trials"]),
            sum(trial["during_save"] for trial in case["trials"]),
            *(sum(trial[fault] for trial in case["trials"]) for fault in FAULTS),
            f"{max(case['ctrl_c_seconds']):.2f}",
        ]
        for scheme, case in harness.load("chaos").items()
    ]
    faults = [fault.replace("_", " ") for fault in FAULTS]
    return harness.table(["scheme", "kills", "of main", "in a save", *faults, "slowest Ctrl-C, s"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in all; 0 retakes only the times of Ctrl-C")
    kills, faults = parser.parse_args().kills // len(SCHEMES), 0
    for index, (scheme, algo) in enumerate(SCHEMES.items()):
        kinds = itertools.cycle(itertools.product(("main", "worker"), (True, False)))
        with tempfile.TemporaryDirectory() as folder:
            seeds = range(index * kills, (index + 1) * kills)
            trials = [trial(algo, *next(kinds), seed, Path(folder, str(seed))) for seed in seeds]
            ctrl_c = [interrupt(algo, Path(folder, f"interrupted-{n}")) for n in range(2)]
        result = {"algo": algo, "load_average": round(os.getloadavg()[0], 1), "ctrl_c_seconds": ctrl_c}
        harness.save("chaos", scheme, result | {"trials": trials or harness.load("chaos")[scheme]["trials"]})
        faults += sum(trial[fault] for trial in trials for fault in FAULTS)
    print(table())
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
