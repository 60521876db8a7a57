"""The search as a whole: its folder, its trials, and the check of the best on fresh seeds."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, cast

from sounder._config import schema
from sounder._config.measure import RATE, Measure
from sounder._config.schema import Settings
from sounder._learning.base import Algorithm
from sounder._runs import checkpoints, config, files, lock
from sounder._runs.folder import RunFolder
from sounder._tools import side_by_side
from sounder._tools.interval import shown
from sounder._tools.seeds import Seeds, read_jobs, seed_runs, train_all
from sounder._tools.settings import defaults, has_env, read_settings
from sounder._tools.tune import space as spaces
from sounder._tools.tune.result import BEST, Tuning, describe
from sounder._tools.tune.trial import open_study, run_trial
from sounder._training.display import open_display
from sounder._training.planning import GRADIENT_STEPS
from sounder.errors import CheckpointError, ConfigError, SounderError, _import_extra

TRIAL_STEPS, TRIALS, FRESH_SEEDS = 100_000, 30, 3
_SETUP, _JOURNAL = "tune.json", "trials.jsonl"
_FAILURES_AT_FIRST = 4
_OF_ONE_RUN = ("seed", "workers", "steps", "seconds", "versions")
_COMPARABLE = (
    "steps",
    "seconds",
    "target_window",
    "envs",
    "seed",
    "eval_every",
    "eval_episodes",
    "best_by",
    "init",
    "eval_env_kwargs",
)
_INCIDENTAL = (
    "workers",
    "compiled",
    "device",
    "backend",
    "address",
    "cpus_per_worker",
    "checkpoint_seconds",
    "keep_checkpoints",
    "on_env_error",
    "step_timeout",
    "max_restarts",
    "track",
    "progress",
)
"""The arguments of `train` that may change when a search goes on."""
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

Space = Mapping[str, spaces.Dimension]


def _setup(settings: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """Return all that must stay the same for trials to be comparable. Other arguments count once they are given."""
    env, model = settings["env"], settings["model"]
    task = [env.name, dict(env.arguments), env.atari_options] if has_env(settings) else [env]
    setup = {name: settings.get(name) for name in _COMPARABLE} | {
        "env": [*task, settings["eval_env"] and settings["eval_env"].name],
        "algo": repr(settings["algo"]),
        "model": model if model is None or callable(model) else vars(model),
        "space": dict(space),
    }
    for name, default in defaults().items():
        value = settings[name]
        is_given = value is not default and not (isinstance(value, list | dict) and not value)
        if is_given and name not in (*setup, *_INCIDENTAL, "env_kwargs", "eval_env"):
            setup[name] = value
    text = json.dumps(setup, default=lambda code: getattr(code, "__name__", str(code)))
    return json.loads(_ADDRESS.sub("", text))


def _without_defaults(recorded: Any, settings: Any) -> Any:
    """The record of an algorithm or a model, less what is at its default: an older record lacks newer settings."""
    if not isinstance(settings, Settings):
        return recorded
    usual = {field.name: field.default for field in dataclasses.fields(cast(Any, settings))}
    if isinstance(recorded, dict):
        return {k: v for k, v in recorded.items() if json.dumps(v) != json.dumps(usual.get(k))}
    unchanged = {f"{name}={default!r}" for name, default in usual.items()}
    return [
        part
        for part in re.split(r", |[()]", _ADDRESS.sub("", str(recorded)))
        if part and part not in unchanged
    ]


def _claim(out: Path, settings: Mapping[str, Any], space: Space, resume: bool) -> None:
    setup = _setup(settings, space)
    if not (out / _SETUP).exists():
        if any(not entry.name.startswith(".") for entry in out.iterdir()):
            raise ConfigError(f"{out} holds other files. Choose a new or empty folder.")
        files.write_atomic(out / _SETUP, json.dumps({"format": checkpoints.FORMAT, **setup}).encode())
        return
    if not resume:
        raise ConfigError(
            f"{out} already holds trials. Choose another folder, or continue with resume='auto' (--resume auto)."
        )
    earlier = files.read_json(out / _SETUP)
    checkpoints.require_known_format(earlier.get("format"), out / _SETUP)
    for name in [*setup, *earlier.keys() - setup.keys() - {"format"}]:
        kind, value = settings.get(name), setup.get(name)
        if _without_defaults(earlier.get(name), kind) != _without_defaults(value, kind):
            raise ConfigError(
                f"The trials in {out} had {name} {earlier.get(name)}, not {value}, so they cannot be "
                "compared with new ones. Repeat the earlier settings, or choose another folder."
            )


def _earlier_trials(journal: Path) -> tuple[list[dict[str, Any]], int]:
    """The outcomes so far, and how many trials were begun. Mends what a kill can leave."""
    journal.with_name(f"{journal.name}.lock").unlink(missing_ok=True)
    files.write_atomic(journal, files.encode_lines(files.read_lines(journal)))
    try:
        study = open_study(journal)
        for trial in study.trials:
            if not trial.state.is_finished():
                study.tell(trial.number, state=type(trial.state).FAIL)
    except (LookupError, TypeError, ValueError, AssertionError) as error:
        raise CheckpointError(f"{journal} is damaged: {error!r}.") from error
    return [t.user_attrs["outcome"] for t in study.trials if "outcome" in t.user_attrs], len(study.trials)


def _best(outcomes: list[dict[str, Any]], settings: Mapping[str, Any]) -> dict[str, Any] | None:
    sign = Measure.of(settings).sign
    complete = [outcome for outcome in outcomes if outcome["state"] == "complete"]
    return max(complete, key=lambda outcome: (sign * outcome["score"], -outcome["trial"]), default=None)


def _on_one_scale(
    outcomes: list[dict[str, Any]], settings: Mapping[str, Any]
) -> tuple[list[dict[str, Any]], Mapping[str, Any]]:
    """Return the trials and the settings, which go by the reward for each unit of time if every finished trial did."""
    rates = [outcome.get(RATE) for outcome in outcomes if outcome["state"] == "complete"]
    if not rates or None in rates:
        return outcomes, settings
    column = Measure.of(settings).in_view_of({RATE: rates[0]}).column
    return [each | {"score": each.get(RATE)} for each in outcomes], {**settings, "best_by": column}


def _search(
    settings: Mapping[str, Any], space: Space, journal: Path, trials: int, jobs: int | None
) -> list[dict[str, Any]]:
    outcomes, begun = _earlier_trials(journal)
    differs = spaces.apply(settings, dict.fromkeys(space))["algo"] != settings["algo"]
    kinds = [
        kind for kind in ["start", "defaults"][: 1 + differs] if all(o["kind"] != kind for o in outcomes)
    ]
    kinds = (kinds + ["sampled"] * trials)[: max(0, trials - len(outcomes))]
    if not kinds:
        return outcomes
    with contextlib.closing(open_display(settings["progress"])) as display:

        def done(outcome: dict[str, Any]) -> None:
            outcomes.append(outcome)
            scored, judged = _on_one_scale(outcomes, settings)
            result = "" if scored[-1]["score"] is None else shown(scored[-1]["score"])
            what = describe(outcome) + "".join(f" [{code}]" for code in outcome.get("findings", ()))
            what += f" ({outcome['standing']})" if outcome.get("standing") else ""
            display.say(f"trial {outcome['trial']:>3} {outcome['state']:<8} {result:>10}  {what}")
            if "error" in outcome:
                display.say(f"          {outcome['error'].strip().splitlines()[-1]}")
            if best := _best(scored, judged):
                status = f"{len(outcomes)} of {trials} trials | best {shown(best['score'])}"
                if display.is_due() or len(outcomes) == trials:
                    display.show(status)
            elif len(outcomes) >= _FAILURES_AT_FIRST and _have_all_failed(outcomes):
                raise _no_winner(outcomes)

        width = min(len(kinds), jobs or side_by_side.room_for(settings))
        display.say(f"{len(kinds)} trials, {width} at a time, over {', '.join(space)}")
        work = (
            functools.partial(run_trial, journal, settings, space, kind, index)
            for index, kind in enumerate(kinds, begun)
        )
        side_by_side.run_all(work, width, done)
    return outcomes


def _have_all_failed(outcomes: list[dict[str, Any]]) -> bool:
    return all(outcome["state"] == "failed" for outcome in outcomes)


def _no_winner(outcomes: list[dict[str, Any]]) -> SounderError:
    if over := [outcome for outcome in outcomes if outcome["state"] == "over"]:
        nearest = min(over, key=lambda outcome: outcome["excess"])
        return SounderError(
            f"No trial was shown to keep the limits. The nearest was trial "
            f"{nearest['trial']}, with {describe(nearest)}: {nearest['standing']}. Give each trial a larger budget, "
            "add trials with resume='auto' (--resume auto), or raise the limit."
        )
    return SounderError(f"All {len(outcomes)} trials failed. The last: {outcomes[-1].get('error')}")


def _write_best(run: Path, file: Path, best_by: str | None) -> None:
    """The run's own config, without what belongs to that run alone, as `best_by` does unless the user gave it."""
    dropped = _OF_ONE_RUN if best_by else (*_OF_ONE_RUN, "best_by")
    kept = {k: v for k, v in RunFolder(run).config().items() if k not in dropped}
    files.write_atomic(file, config.dumps({"format": checkpoints.FORMAT, **kept}).encode())


def tune(
    env: Any,
    algo: str | Algorithm = "ppo",
    *,
    trials: int = TRIALS,
    vary: Mapping[str, Any] | Iterable[str] = (),
    fix: Iterable[str] = (),
    only: bool = False,
    seeds: int = FRESH_SEEDS,
    jobs: int | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: Literal["auto"] | None = None,
    **settings: Any,
) -> Tuning:
    """Search for good settings, starting from those given, and train the best again on some fresh `seeds`.

    `settings` are any of `train`'s, and `steps` (100,000; on a log, 20,000) or `seconds` is the budget of one trial.
    `vary` has, by a setting's name, a list of choices, "log:LOW:HIGH" or "uniform:LOW:HIGH". Those are searched beside
    the algorithm's usual ones, less the names in `fix`, or `only` those. Without `out` nothing is kept.

    With `limits`, only a trial that keeps them can win, and it is an error if none does.

    It returns a `Tuning`. See docs/tools.md#tune.
    """
    _import_extra("optuna", "tune")
    start = read_settings(env, algo, {**settings, "out": out, "resume": resume})
    if start["steps"] == 0:
        raise ConfigError("A trial needs more than 0 steps.")
    if not has_env(start) and Measure.of(start).column == "return_mean":
        raise ConfigError(
            "Trials on a log alone have no return to be judged by. Pass eval_env (--eval-env), or log a score of your "
            "own in on_update and name it in best_by."
        )
    usual = TRIAL_STEPS if has_env(start) else GRADIENT_STEPS
    budget = start["steps"] or (None if start["seconds"] else usual)
    start |= {"steps": budget, "target": None, "out": None, "resume": None}
    space = spaces.build(start["algo"], vary or (), fix or (), only)
    if start.get("duration") and "gamma" in space:
        start["algo"] = spaces.for_any_unit_of_time(start["algo"], vary or ())
    spaces.apply(start, dict.fromkeys(space))
    trials, seeds = (
        schema.read("trials", schema.integer(), trials),
        schema.read("seeds", schema.integer(), seeds),
    )
    jobs, kept = read_jobs(jobs), None if out is None else Path(out).expanduser()
    with contextlib.ExitStack() as stack:
        folder = kept or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(lock.lock_folder(folder))
        _claim(folder, start, space, bool(resume))
        try:
            outcomes = _search(start, space, folder / _JOURNAL, trials, jobs)
            outcomes, judged = _on_one_scale(outcomes, start)
            if (best := _best(outcomes, judged)) is None:
                raise _no_winner(outcomes)
        except SounderError:
            _release_if_unused(folder)
            raise
        fresh = _on_fresh_seeds(judged, best, outcomes, seeds, jobs, kept)
        if kept and (path := fresh["best"].path):
            _write_best(path / f"seed-{start['seed']}", kept / BEST, start["best_by"])
    return Tuning(spaces.apply(judged, best["values"]), best, outcomes, fresh, kept)


def _on_fresh_seeds(
    start: Mapping[str, Any],
    best: dict[str, Any],
    outcomes: list[dict[str, Any]],
    seeds: int,
    jobs: int | None,
    out: Path | None,
) -> dict[str, Seeds]:
    """Train the best trial again, beside the start, since the best of many noisy scores is partly luck."""
    entrants = {"best": best}
    for each in outcomes:
        if each["kind"] == "start" and each is not best and "error" not in each:
            entrants["start"] = each
    folders = {
        name: out and out / ("start" if each["kind"] == "start" else f"trial-{each['trial']}")
        for name, each in entrants.items()
    }
    runs = [
        run
        for name, each in entrants.items()
        for run in seed_runs(spaces.apply(start, each["values"]), seeds, folders[name])
    ]
    trained = train_all(runs, jobs, start["progress"])
    return {
        name: Seeds(trained[n * seeds : (n + 1) * seeds], folders[name], start)
        for n, name in enumerate(entrants)
    }


def _release_if_unused(out: Path) -> None:
    """Let the mended call use the same folder, if there is no result to keep."""
    if _have_all_failed(_earlier_trials(out / _JOURNAL)[0]):
        (out / _JOURNAL).unlink()
        (out / _SETUP).unlink()
