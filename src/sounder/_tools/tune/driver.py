"""The search as a whole: its folder, its trials, and the check of the best on fresh seeds."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from sounder._config.measure import Measure
from sounder._config.schedules import functions_in
from sounder._config.schema import Settings
from sounder._runs import checkpoints, config, files, lock
from sounder._runs.folder import RunFolder
from sounder._tools import seeds, side_by_side
from sounder._tools.interval import estimate
from sounder._tools.tune import space as spaces
from sounder._tools.tune.trial import open_study, run_trial
from sounder._training.display import open_display
from sounder.errors import CheckpointError, ConfigError, SounderError, _import_extra

TRIAL_STEPS = 100_000
_SETUP, _JOURNAL, _BEST = "tune.json", "trials.jsonl", "best.toml"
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

Space = Mapping[str, spaces.Dimension]


def _setup(settings: Mapping[str, Any], space: Space) -> dict[str, Any]:
    """All that must stay the same for trials to be comparable."""
    source, model = settings["env"], settings["model"]
    setup = {name: settings.get(name) for name in _COMPARABLE} | {
        "env": [source.name, dict(source.arguments), source.atari_options, settings["eval_env"]],
        "algo": repr(settings["algo"]),
        "model": model if model is None or callable(model) else vars(model),
        "space": dict(space),
    }
    setup |= {name: value for name in ("policies", "self_play") if (value := settings.get(name))}
    return json.loads(json.dumps(setup, default=lambda code: getattr(code, "__name__", str(code))))


def _without_defaults(recorded: Any, settings: Any) -> Any:
    """The record of an algorithm or a model, less what is at its default: an older record lacks newer settings."""
    if not isinstance(settings, Settings):
        return recorded
    defaults = {field.name: field.default for field in dataclasses.fields(cast(Any, settings))}
    if isinstance(recorded, dict):
        return {k: v for k, v in recorded.items() if json.dumps(v) != json.dumps(defaults.get(k))}
    unchanged = {f"{name}={default!r}" for name, default in defaults.items()}
    return [part for part in re.split(r", |[()]", str(recorded)) if part and part not in unchanged]


def _claim(out: Path, settings: Mapping[str, Any], space: Space, resume: bool) -> None:
    setup = _setup(settings, space)
    if not (out / _SETUP).exists():
        if any(not entry.name.startswith(".") for entry in out.iterdir()):
            raise ConfigError(f"{out} holds other files. Choose a new or empty folder.")
        files.write_atomic(out / _SETUP, json.dumps({"format": checkpoints.FORMAT, **setup}).encode())
        return
    if not resume:
        raise ConfigError(
            f"{out} already holds trials. Choose another folder, or continue with --resume auto."
        )
    earlier = files.read_json(out / _SETUP)
    checkpoints.require_known_format(earlier.get("format"), out / _SETUP)
    for name, value in setup.items():
        kind = settings.get(name)
        if _without_defaults(earlier.get(name), kind) != _without_defaults(value, kind):
            raise ConfigError(
                f"The trials in {out} had {name} {earlier.get(name)}, not {value}, so they cannot be "
                "compared with new ones. Repeat the earlier command, or choose another folder."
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


def describe(outcome: Mapping[str, Any]) -> str:
    if outcome["kind"] != "sampled":
        return f"the {outcome['kind']}"
    return " ".join(f"{name}={value}" for name, value in outcome["values"].items())


def _best(outcomes: list[dict[str, Any]], settings: Mapping[str, Any]) -> dict[str, Any] | None:
    sign = Measure.of(settings).sign
    complete = [outcome for outcome in outcomes if outcome["state"] == "complete"]
    return max(complete, key=lambda outcome: (sign * outcome["score"], -outcome["trial"]), default=None)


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
            result = "" if outcome["score"] is None else f"{outcome['score']:,.2f}"
            what = describe(outcome) + "".join(f" [{code}]" for code in outcome.get("findings", ()))
            display.say(f"trial {outcome['trial']:>3} {outcome['state']:<8} {result:>10}  {what}")
            if "error" in outcome:
                display.say(f"          {outcome['error'].strip().splitlines()[-1]}")
            if best := _best(outcomes, settings):
                status = f"{len(outcomes)} of {trials} trials | best {best['score']:,.2f}"
                if display.is_due() or len(outcomes) == trials:
                    display.show(status)
            elif len(outcomes) >= _FAILURES_AT_FIRST:
                raise _all_failed(outcomes)

        width = min(len(kinds), jobs or side_by_side.room_for(settings))
        display.say(f"{len(kinds)} trials, {width} at a time, over {', '.join(space)}")
        work = (
            functools.partial(run_trial, journal, settings, space, kind, index)
            for index, kind in enumerate(kinds, begun)
        )
        side_by_side.run_all(work, width, done)
    return outcomes


def _all_failed(outcomes: list[dict[str, Any]]) -> SounderError:
    return SounderError(f"All {len(outcomes)} trials failed. The last: {outcomes[-1].get('error')}")


def _write_best(run: Path, file: Path) -> None:
    """The run's own config, without what belongs to that run alone."""
    kept = {k: v for k, v in RunFolder(run).config().items() if k not in _OF_ONE_RUN}
    files.write_atomic(file, config.dumps({"format": checkpoints.FORMAT, **kept}).encode())


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    scores = [run["score"] for run in runs]
    score = estimate(scores)
    return {"scores": scores, "mean": score and score.mean, "interval": score and score.interval}


def tune(
    settings: Mapping[str, Any],
    space: Space,
    out: Path,
    *,
    trials: int,
    fresh_seeds: int,
    jobs: int | None,
    resume: bool,
) -> dict[str, Any]:
    """`settings`, the arguments of `train`, are the start. Every trial runs to the end of its budget."""
    _import_extra("optuna", "tune")
    if settings["steps"] == 0:
        raise ConfigError("A trial needs more than 0 steps.")
    budget = settings["steps"] or (None if settings["seconds"] else TRIAL_STEPS)
    settings = {**settings, "steps": budget, "target": None}
    spaces.apply(settings, dict.fromkeys(space))
    with lock.lock_folder(out):
        _claim(out, settings, space, resume)
        try:
            outcomes = _search(settings, space, out / _JOURNAL, trials, jobs)
            if (best := _best(outcomes, settings)) is None:
                raise _all_failed(outcomes)
        except SounderError:
            _release_if_unused(out, settings)
            raise
        # The best of many noisy scores is partly luck, so it is measured again, beside the start.
        entrants = [best, *(o for o in outcomes if o["kind"] == "start" != best["kind"] and "error" not in o)]
        runs = [
            run
            for each in entrants
            for run in seeds.seed_runs(
                spaces.apply(settings, each["values"]),
                fresh_seeds,
                out / ("start" if each["kind"] == "start" else f"trial-{each['trial']}"),
            )
        ]
        results = seeds.train_all(runs, jobs, settings["progress"])
        _write_best(runs[0]["out"], out / _BEST)
    again = {"best": _summary(results[:fresh_seeds])}
    if len(entrants) > 1:
        again["start"] = _summary(results[fresh_seeds:])
    limits = {name: settings[name] for name in ("steps", "seconds") if settings[name]}
    places = {"path": str(out), "config": str(out / _BEST)}
    measure = Measure.of(settings)
    judged = {"measure": measure.column, "lower_is_better": measure.sign < 0}
    judged["functions"] = list(functions_in(spaces.apply(settings, best["values"])["algo"]))
    return places | judged | {"budget": limits, "best": best, "fresh": again, "trials": outcomes}


def _release_if_unused(out: Path, settings: Mapping[str, Any]) -> None:
    """Let the mended command use the same folder, if there is no score to keep."""
    if _best(_earlier_trials(out / _JOURNAL)[0], settings) is None:
        (out / _JOURNAL).unlink()
        (out / _SETUP).unlink()
