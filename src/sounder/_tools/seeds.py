"""One setup trained on several seeds, each in a process and a sub-folder of its own."""

import contextlib
import functools
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sounder._config import schema
from sounder._config.measure import Measure, figure
from sounder._learning.base import Algorithm
from sounder._runs.folder import RunFolder
from sounder._tools import side_by_side
from sounder._tools.interval import estimate
from sounder._tools.limits import Deployed
from sounder._tools.settings import Settings, has_env, read_settings, train_here
from sounder._training.display import Display, open_display
from sounder._training.results import VERDICT, Run, summary
from sounder._workers.pool import pack_factory
from sounder.errors import ConfigError, SounderError

UNSCORED = "A log alone gives no return. To score an agent, pass eval_env (--eval-env), or use estimate."


class Trained(NamedTuple):
    """How a run ended, with its limited totals in words as `standings`.

    The `Run` stays `packed` until it is asked for, since its agent takes time to load.
    """

    summary: dict[str, Any]
    standings: dict[str, str]
    packed: bytes


class Seeds(Sequence[Run]):
    """The `Run` of each seed. It prints as a table, and `compare` and `report` take it as it is."""

    def __init__(self, trained: Sequence[Trained], path: Path | None, settings: Settings) -> None:
        self._trained, self._measure, self.path = trained, Measure.of(settings), path
        self._has_env = has_env(settings)

    def __len__(self) -> int:
        return len(self._trained)

    def __getitem__(self, index: Any) -> Any:
        return self._runs[index]

    @functools.cached_property
    def _runs(self) -> list[Run]:
        return [pickle.loads(each.packed)() for each in self._trained]

    @property
    def scores(self) -> list[float | None]:
        """Each seed's last value of the column that the runs are judged by.

        Under limits it is the value of the best agent within them, and None for a seed that has none.
        """
        return [each.summary["score"] for each in self._trained]

    @property
    def within_limits(self) -> list[bool]:
        """Whether each seed's agent was shown to keep the limits."""
        return [each.summary.get("within_limits", True) for each in self._trained]

    def to_dict(self) -> dict[str, Any]:
        """Return how the runs ended, in a form that JSON can hold."""
        runs = [each.summary for each in self._trained]
        score = estimate(self._returns())
        means = {"return_mean": score and score.mean, "interval": score and score.interval}
        limits = {"limits": dict(self._measure.limits)} if self._measure.limits else {}
        return {"path": self.path and str(self.path), **means, **limits, "runs": runs}

    def __repr__(self) -> str:
        runs, limits = [each.summary for each in self._trained], self._measure.limits
        lines = self._table()
        lines += [f"Seed {run['seed']}: {run[VERDICT]}" for run in runs if VERDICT in run]
        firsts = {each["code"]: (run["seed"], each) for run in reversed(runs) for each in run["findings"]}
        lines += [f"Seed {seed}: [{code}] {finding['message']}" for code, (seed, finding) in firsts.items()]
        if limits:
            lines.append(
                f"{sum(self.within_limits)} of {len(runs)} seeds kept the limits, and only those count in a mean. "
                "The figures are from the evaluation that chose each agent; compare gives fresh ones."
            )
        if returns := self._returns():
            spread = f" (95% t interval over {len(returns)} seeds)" if len(returns) > 1 else ""
            lines.append(f"Mean return {estimate(returns)}{spread}.")
        own = estimate(self.scores)
        if own and self._measure.column != self._column:
            lines.append(f"{'Mean' if limits else 'Last'} {self._measure.column}: {own}.")
        if not (returns or own or limits):
            lines.append("No episode ended." if self._has_env else UNSCORED)
        return "\n".join(lines)

    @property
    def _column(self) -> str:
        """The return of the agent that a run gives. A log has none in training, and under limits that is another's."""
        return "return_mean" if self._has_env and not self._measure.limits else "eval_return"

    def _returns(self) -> list[float]:
        returns = (each.summary[self._column] for each in self._trained)
        return [x for x, counts in zip(returns, self.within_limits, strict=True) if counts and x is not None]

    def _table(self) -> list[str]:
        totals = [
            [f"total {name}", *(each.standings.get(name, "none") for each in self._trained)]
            for name, _ in self._measure.limits
        ]
        beside = ["".join(f"  {x[n]:<{max(map(len, x))}}" for x in totals) for n in range(len(self) + 1)]
        lines = [f"{'seed':>6} {'return':>12}{beside[0]} {'steps':>13} {'seconds':>9}  stopped by"]
        for run, own in zip((each.summary for each in self._trained), beside[1:], strict=True):
            value = "none" if run[self._column] is None else figure(run[self._column])
            codes = "".join(f"  [{finding['code']}]" for finding in run["findings"])
            spent = f"{run['steps']:>13,} {run['seconds']:>9,.1f}"
            lines.append(f"{run['seed']:>6} {value:>12}{own} {spent}  {run['stop_reason']}{codes}")
        return lines


def seed_runs(settings: Settings, seeds: int | Sequence[int], out: Path | None) -> list[Settings]:
    """Return the runs of these seeds, or of so many from `settings["seed"]` upwards."""
    seeds = range(settings["seed"], settings["seed"] + seeds) if isinstance(seeds, int) else seeds
    return [{**settings, "seed": seed, "out": out and out / f"seed-{seed}"} for seed in seeds]


def _train(number: int, settings: Settings) -> tuple[int, Trained]:
    try:
        run = train_here({**settings, "resume": settings["out"] and "auto"})
    except ConfigError:
        raise
    except SounderError as error:
        where = f"In {settings['out']}" if settings["out"] else f"With seed {settings['seed']}"
        raise type(error)(f"{where}: {error}") from None
    measure, standings = Measure.of(settings), {}
    ended = {
        "seed": settings["seed"],
        **summary(run),
        "eval_return": run.metrics[-1].get("eval_return") if run.metrics else None,
        "score": measure.last_value(run.metrics),
    }
    if measure.limits:
        agent = Deployed.of(measure, run.metrics, run.path)
        ended |= agent.to_dict() | {"score": agent.score}
        standings = agent.standings()
    return number, Trained(ended, standings, pack_factory(lambda: run))


def _show(display: Display, runs: Sequence[Settings], results: Mapping[int, Trained]) -> None:
    if display.is_due():
        parts = [f"{len(results)} of {len(runs)} done"]
        for number, run in enumerate(runs):
            if number not in results and run["out"] and (rows := RunFolder(run["out"]).metrics()):
                score = "" if rows[-1]["return_mean"] is None else f", return {rows[-1]['return_mean']:,.1f}"
                parts.append(f"seed {run['seed']}: {rows[-1]['steps']:,} steps{score}")
        display.show(" | ".join(parts))


def train_all(runs: Sequence[Settings], jobs: int | None, progress: bool) -> list[Trained]:
    """Train each run, or go on with it. By default as many run at once as fit."""
    results: dict[int, Trained] = {}
    width = min(len(runs), jobs or side_by_side.room_for(runs[0]))
    with contextlib.closing(open_display(progress)) as display:
        task = runs[0]["env"].name if has_env(runs[0]) else "a log"
        display.say(f"{len(runs)} {'run' if len(runs) == 1 else 'runs'} on {task}, {width} at a time")
        side_by_side.run_all(
            (functools.partial(_train, number, run) for number, run in enumerate(runs)),
            width,
            lambda result: results.update([result]),
            lambda: _show(display, runs, results),
        )
        display.show(f"{len(runs)} of {len(runs)} done")
    return [results[number] for number in range(len(runs))]


def read_jobs(jobs: Any) -> int | None:
    return None if jobs is None else schema.read("jobs", schema.integer(), jobs)


def _read_seeds(seeds: Any) -> int | Sequence[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Iterable):
        return schema.read("seeds", schema.integer(), seeds)
    listed = schema.read("seeds", schema.several(schema.integer(0)), seeds)
    if not listed or len(set(listed)) < len(listed):
        raise ConfigError(f"seeds must be a count, or a list of different seeds, not {list(listed)}.")
    return listed


def train_seeds(
    env: Any,
    algo: str | Algorithm = "ppo",
    *,
    seeds: int | Iterable[int] = 3,
    jobs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: Literal["auto"] | None = None,
    **settings: Any,
) -> Seeds:
    """Train one setup on several seeds, `jobs` at a time, and return the `Run` of each.

    `seeds` is a list of them, or how many to take from `seed` upwards. `settings` are any of `train`'s. Each run has a
    process of its own, with copies of your hooks and shared values, and the folder `out/seed-N` if there is an `out`.

    See docs/tools.md#several-seeds.
    """
    every = read_settings(env, algo, {**settings, "out": out, "resume": resume})
    folder = None if out is None else Path(out).expanduser()
    runs = seed_runs(every, _read_seeds(seeds), folder)
    if folder and RunFolder(folder).holds_run():
        raise ConfigError(f"{folder} holds a single run. Choose another folder for the seeds.")
    if folder and not resume and any(RunFolder(path).holds_run() for path in folder.glob("seed-*")):
        raise ConfigError(
            f"{folder} already holds seeds. Choose another folder, or continue with resume='auto' (--resume auto)."
        )
    return Seeds(train_all(runs, read_jobs(jobs), every["progress"]), folder, every)
