"""One trial, in a worker. Workers share the study through its journal, which is JSON."""

import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sounder._config.measure import RATE, Measure
from sounder._seeding import derive
from sounder._tools.limits import Deployed, excess
from sounder._tools.settings import has_env, train_here
from sounder._tools.tune import space as spaces
from sounder.errors import ConfigError, SounderError, _import_extra

if TYPE_CHECKING:
    from sounder._training.callbacks.hooks import Update
    from sounder._training.results import Run

_STAGES = 5
_RANDOM_TRIALS, _UNPRUNED_TRIALS = 8, 5
_OVER = -1e100
"""The study's value for a trial with no agent within the limits. The sampler and the pruner go by order alone."""


def open_study(journal: Path, seed: int = 0) -> Any:
    optuna = _import_extra("optuna", "tune")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        return optuna.create_study(
            study_name="tune",
            storage=optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(journal))),
            # Grouped, because the start and the defaults are trials with no parameters.
            sampler=optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=_RANDOM_TRIALS, multivariate=True, group=True, constant_liar=True
            ),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS, n_warmup_steps=2),
            direction="maximize",
            load_if_exists=True,
        )


class _Referee:
    """An `on_update` that stops a trial which is behind the median, at its first score after each stage.

    Under limits its score is that of its best agent within them, so a trial is never behind one that breaks them.
    """

    def __init__(self, trial: Any, settings: Mapping[str, Any], may_prune: bool) -> None:
        self._trial, self._may_prune = trial, may_prune
        self._steps, self._seconds = settings["steps"], settings["seconds"]
        in_training = {name: settings.get(name) for name in ("best_by", "self_play", "limits", "duration")}
        self._measure = Measure.of(in_training if has_env(settings) else settings)
        self._stage, self._started, self._best_within = 0, 0.0, _OVER
        self.has_pruned = False

    def __call__(self, update: "Update") -> None:
        self._started, measure = self._started or time.perf_counter(), self._measure
        if measure.timed:
            measure = measure.in_view_of(update.metrics)
        if measure.limits and measure.keeps_limits(row := update.metrics):
            self._best_within = max(self._best_within, _OVER if (x := measure.score(row)) is None else x)
        spent = (
            update.steps / self._steps
            if self._steps
            else (time.perf_counter() - self._started) / self._seconds
        )
        if self._stage < (stage := int(spent * _STAGES)) < _STAGES:
            if (score := self._best_within if measure.limits else measure.score(update.metrics)) is None:
                return
            self._stage = stage
            self._trial.report(score, stage)
            if self._may_prune and self._trial.should_prune():
                self.has_pruned = True
                update.stop()


def _why_unscored(run: "Run") -> str:
    unknown = (finding.message for finding in run.findings if finding.code == "measure_missing")
    return next(unknown, "No episode ended. Give each trial more steps.")


def _against_limits(agent: Deployed, was_pruned: bool) -> dict[str, Any]:
    """Return what limits add to an outcome. A trial that was not shown to keep them has an `excess`, perhaps of 0."""
    added = {"score": agent.score, "totals": agent.totals, "standing": str(agent)}
    if agent.is_within or not agent.totals:
        return added
    over = excess(agent.totals, dict(agent.measure.limits))
    return added | {"excess": over, "state": "pruned" if was_pruned else "over"}


def run_trial(
    journal: Path, settings: Mapping[str, Any], space: Mapping[str, spaces.Dimension], kind: str, index: int
) -> dict[str, Any]:
    """`kind` is "start", "defaults" or "sampled". The outcome is returned, and kept in the study."""
    from optuna.trial import TrialState

    study = open_study(journal, derive(settings["seed"], "sampler", index))
    trial, measure = study.ask(), Measure.of(settings)
    values = (
        spaces.suggest(trial, space)
        if kind == "sampled"
        else dict.fromkeys(space if kind == "defaults" else ())
    )
    outcome = {"trial": trial.number, "kind": kind, "values": values, "score": None}
    referee = _Referee(trial, settings, may_prune=kind == "sampled")
    arguments: dict[str, Any] = spaces.apply(settings, values) | {
        "seed": derive(settings["seed"], "trial", index),
        "on_update": [*settings["on_update"], referee],
        "track": None,
    }
    try:
        run = train_here(arguments)
    except SounderError as error:
        if kind == "start" and isinstance(error, ConfigError):
            raise
        outcome |= {"state": "failed", "error": str(error)}
    else:
        outcome["score"] = measure.last_value(run.metrics)
        outcome["findings"] = [finding.code for finding in run.findings]
        outcome["state"] = "pruned" if referee.has_pruned else "complete"
        if measure.limits:
            outcome |= _against_limits(Deployed.of(measure, run.metrics, None), referee.has_pruned)
        if (by_rate := measure.in_view_of(*run.metrics[-1:])) != measure and outcome["score"] is not None:
            deployed = Deployed.of(by_rate, run.metrics, None) if measure.limits else None
            outcome[RATE] = deployed.score if deployed else by_rate.last_value(run.metrics)
        if outcome["score"] is None and "excess" not in outcome:
            outcome |= {"state": "failed", "error": _why_unscored(run)}
    trial.set_user_attr("outcome", outcome)
    if outcome["state"] == "complete":
        study.tell(trial, measure.sign * (outcome["score"] if outcome.get(RATE) is None else outcome[RATE]))
    elif outcome["state"] == "over":
        study.tell(trial, _OVER * (1 + min(outcome["excess"], -_OVER)))
    else:  # The sampler learns to avoid pruned trials, and would ignore failed ones.
        study.tell(trial, state=TrialState.PRUNED)
    return outcome
