"""One setup trained on several seeds, each in a sub-folder."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from sounder._api import train
from sounder._config.measure import Measure
from sounder._runs.folder import RunFolder
from sounder._tools import side_by_side
from sounder._training.display import Display, open_display
from sounder._training.results import summary
from sounder.errors import ConfigError, SounderError

Settings = Mapping[str, Any]
"""Arguments of `train`."""


def seed_runs(settings: Settings, count: int, out: Path) -> list[Settings]:
    """The runs of `count` seeds, from `settings["seed"]` upwards."""
    seeds = range(settings["seed"], settings["seed"] + count)
    return [{**settings, "seed": seed, "out": out / f"seed-{seed}"} for seed in seeds]


def _train(settings: Settings) -> dict[str, Any]:
    try:
        run = train(**{**settings, "workers": settings["workers"] or 1, "progress": False, "resume": "auto"})
    except ConfigError:
        raise
    except SounderError as error:
        raise type(error)(f"In {settings['out']}: {error}") from None
    return {
        "seed": settings["seed"],
        **summary(run),
        "eval_return": run.metrics[-1].get("eval_return") if run.metrics else None,
        "score": Measure.of(settings).last_value(run.metrics),
    }


def _show(display: Display, runs: Sequence[Settings], results: Mapping[str, Any]) -> None:
    if display.is_due():
        parts = [f"{len(results)} of {len(runs)} done"]
        for run in runs:
            if str(run["out"]) not in results and (rows := RunFolder(run["out"]).metrics()):
                score = "" if rows[-1]["return_mean"] is None else f", return {rows[-1]['return_mean']:,.1f}"
                parts.append(f"seed {run['seed']}: {rows[-1]['steps']:,} steps{score}")
        display.show(" | ".join(parts))


def train_all(runs: Sequence[Settings], jobs: int | None, progress: bool) -> list[dict[str, Any]]:
    """Train each run, or go on with it, and say how it ended. By default as many run at once as fit."""
    results: dict[str, dict[str, Any]] = {}
    width = min(len(runs), jobs or side_by_side.room_for(runs[0]))
    with contextlib.closing(open_display(progress)) as display:
        display.say(
            f"{len(runs)} {'run' if len(runs) == 1 else 'runs'} on {runs[0]['env'].name}, {width} at a time"
        )
        side_by_side.run_all(
            (functools.partial(_train, run) for run in runs),
            width,
            lambda result: results.update({result["path"]: result}),
            lambda: _show(display, runs, results),
        )
        display.show(f"{len(runs)} of {len(runs)} done")
    return [results[str(run["out"])] for run in runs]


def train_seeds(
    settings: Settings, count: int, out: Path, resume: bool, jobs: int | None
) -> list[dict[str, Any]]:
    if RunFolder(out).holds_run():
        raise ConfigError(f"{out} holds a single run. Choose another folder for the seeds.")
    if not resume and any(RunFolder(path).holds_run() for path in out.glob("seed-*")):
        raise ConfigError(
            f"{out} already holds seeds. Choose another folder, or continue with --resume auto."
        )
    return train_all(seed_runs(settings, count, out), jobs, settings["progress"])
