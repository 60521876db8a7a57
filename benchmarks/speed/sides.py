"""How each side of a comparison is measured. What is compared, and with which settings, is in cases.py."""

import concurrent.futures
import dataclasses
import functools
import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from benchmarks import harness

Trial = dict[str, Any]
Variables = dict[str, str | None]

TRIALS = 3
# Some machines force an older BLAS kernel through these, which slows NumPy for every side.
VARIABLES: Variables = {"OPENBLAS_CORETYPE": None, "OPENBLAS_L2_SIZE": None}


@dataclasses.dataclass(frozen=True, eq=False)
class Side:
    """One thing to measure. Cases that share a side share its trials."""

    name: str
    settings: Mapping[str, Any]
    """Saved beside the trials."""
    measure: Callable[[], Iterable[Trial]]
    """Lazy where it can be, so that sides take turns."""
    ours: bool = False
    peer: str | None = None
    learns: float | None = None
    """The return that the median trial must reach for its speed to count."""


def _trials(side: Side) -> Iterator[Trial]:
    """Each with the time that the host withheld meanwhile. Trials that share a run have it on the first."""
    before = harness.stolen_seconds()
    for trial in side.measure():
        yield trial | {"stolen_seconds": round(harness.stolen_seconds() - before, 2)}
        before = harness.stolen_seconds()


def take_turns(sides: list[Side]) -> dict[Side, dict[str, Any]]:
    """The sides take turns, a trial each, so that a slow spell of the machine does not fall on one alone."""
    rounds = list(itertools.zip_longest(*map(_trials, sides)))
    return {
        side: {"settings": side.settings, "trials": [trials[n] for trials in rounds if trials[n]]}
        for n, side in enumerate(sides)
    }


def limit(env: str, envs: int = 16, seconds: float = 1.5) -> Side:
    """Two processes that only step environments, half of them each."""

    def trial() -> Trial:
        arguments = {"name": env, "envs": envs // 2, "seconds": seconds, "start": time.time() + 1}
        step = functools.partial(harness.call, "benchmarks.speed.envs:step_only", env=VARIABLES)
        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return {"rate": sum(pool.map(step, [arguments] * 2))}

    return Side("the limit", {"env": env, "envs": envs}, lambda: (trial() for _ in range(TRIALS)))


def sounder(
    name: str, *, learns: float | None = None, function: str = "train", seeds: int = TRIALS, **settings: Any
) -> Side:
    """A function of trials.py, once for each seed."""

    def trial(seed: int) -> Trial:
        on_ray = settings.get("backend") == "ray" or "nodes" in settings
        arguments = settings | {"seed": seed}
        timeout = harness.TIMEOUT + settings.get("seconds", 0)
        return harness.call(
            f"benchmarks.speed.trials:{function}", arguments, env=VARIABLES, loopback=on_ray, timeout=timeout
        )

    return Side(name, settings, lambda: map(trial, range(seeds)), ours=True, learns=learns)


def _call_peer(peer: str, settings: Mapping[str, Any], variables: Mapping[str, str]) -> Trial:
    module = {"sb3": "sb3", "rltools": "rl_tools", "rllib": "rllib", "sample-factory": "sf"}[peer]
    return harness.call(
        f"benchmarks.peers.{module}:train",
        settings,
        python=harness.peer_python(peer),
        env={**VARIABLES, **variables},
        loopback=peer == "rllib",
    )


def peer_rate(
    name: str,
    peer: str,
    *,
    variables: Mapping[str, str] = {},
    warm: float = 1,
    window: float = 6,
    runs: int = 1,
    **settings: Any,
) -> Side:
    """The trials are successive windows of a training run: of a single one, if the peer is slow to start."""
    settings["meter"] = {"windows": TRIALS // runs, "seconds": window, "warm": warm}

    def measure() -> Iterator[Trial]:
        for _ in range(runs):
            yield from ({"rate": rate} for rate in _call_peer(peer, settings, variables)["rates"])

    return Side(name, settings | {"variables": variables}, measure, peer=peer)


def peer_to_target(
    name: str,
    peer: str,
    *,
    variables: Mapping[str, str],
    seeds: int,
    target: float,
    cap: float,
    **settings: Any,
) -> Side:
    """A fresh process for each seed: its rate, its training time and its whole time, to a target or a cap."""
    settings["meter"] = {"target": target, "cap": cap}

    def trial(seed: int) -> Trial:
        harness.peer_python(peer)  # Any installing happens before the clock starts.
        start = time.perf_counter()
        result = _call_peer(peer, settings | {"seed": seed}, variables)
        return result | {"process_seconds": time.perf_counter() - start}

    return Side(name, settings | {"variables": variables}, lambda: map(trial, range(seeds)), peer=peer)


def command_seconds(*arguments: str, variables: Variables = VARIABLES) -> float:
    start = time.perf_counter()
    harness.run([Path(sys.executable).with_name("sounder"), *arguments], env=variables)
    return time.perf_counter() - start


def train_command(command: str, seed: int, variables: Variables = VARIABLES) -> Trial:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "run")
        seconds = command_seconds(
            *command.split(), "--seed", str(seed), "--out", str(out), variables=variables
        )
        last = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])
    return {"process_seconds": seconds, "steps": last["steps"], "return": last["return_mean"]}


def command_to_target(algo: str, target: int, seeds: int = 5) -> Side:
    """The whole process of `sounder train`, with default settings and a warm cache."""
    command = f"train {algo} CartPole-v1 --target {target}"

    def measure() -> Iterator[Trial]:
        train_command(f"train {algo} CartPole-v1 --steps 5000", 0)
        for seed in range(seeds):
            trial = train_command(command, seed)
            yield trial | {"reached": trial["return"] >= target}

    return Side(f"`sounder {command}`", {"command": command}, measure, ours=True, learns=target)


def help_command() -> Side:
    def measure() -> list[Trial]:
        return [{"process_seconds": command_seconds("--help")} for _ in range(TRIALS)]

    return Side("`sounder --help`", {}, measure, ours=True)


def compilation(algo: str) -> Side:
    """How much longer a short run takes on an empty kernel cache than straight afterwards. One trial."""
    command = f"train {algo} CartPole-v1 --steps 5000"

    def measure() -> list[Trial]:
        with tempfile.TemporaryDirectory() as cache:
            variables = VARIABLES | {"SOUNDER_CACHE": cache}
            first, second = (train_command(command, 0, variables)["process_seconds"] for _ in range(2))
        return [{"process_seconds": first - second, "first_run": first, "second_run": second}]

    return Side("first-run compilation", {"command": command}, measure, ours=True)
