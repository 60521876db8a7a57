"""Sides that run one version of Sounder or the other."""

import functools
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from benchmarks.release.versions import PRESENT, RELEASE, Version, prepare
from benchmarks.speed.sides import Side, Trial

TRAIN = "speed.trials:train"
_TRIALS = 7  # Trials this short differ by a tenth, and the ratios are near 1.

Measure = Callable[[Version, int], Trial]
"""One trial of a version, with a seed."""


def calling(function: str, settings: Mapping[str, Any]) -> Measure:
    return lambda version, seed: version.call(function, **settings, seed=seed)


def _side(name: str, settings: Mapping[str, Any], measure: Measure, version: Version) -> Side:
    def trials() -> Iterator[Trial]:
        prepare()
        return (version.warm(functools.partial(measure, version, seed)) for seed in range(_TRIALS))

    return Side(name, {**settings, "version": version.name}, trials, ours=version is PRESENT)


def present(name: str, function: str, settings: Mapping[str, Any]) -> Side:
    return _side(name, settings, calling(function, settings), PRESENT)


def both(name: str, settings: Mapping[str, Any], measure: Measure) -> tuple[Side, Side]:
    """This version's side, and the release's."""
    return _side(name, settings, measure, PRESENT), _side(f"{name}, release", settings, measure, RELEASE)


def compiling(name: str, version: Version, settings: Mapping[str, Any], *, first: bool = False) -> Side:
    """How much longer a run of one update takes than its repeat. The `first` starts from an empty cache."""
    settings = {**settings, "steps": 1, "seconds": None}

    def run() -> Trial:
        start = time.perf_counter()
        version.call(TRAIN, **settings, seed=0)
        return {"seconds": time.perf_counter() - start}

    def measure() -> list[Trial]:
        prepare()
        if first:
            shutil.rmtree(version.cache, ignore_errors=True)
        cold, files = version.watch_cache(run)
        seconds = cold["seconds"] - run()["seconds"] if files else 0
        return [{"seconds": seconds, "first_run": cold["seconds"], "compiled_files": files}]

    return Side(name, {**settings, "version": version.name}, measure, ours=version is PRESENT)
