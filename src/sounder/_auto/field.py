"""The candidates that are in the running, those that wait in reserve, and what they have spent together."""

import contextlib
import dataclasses
import functools
import shutil
from collections.abc import Callable, Mapping
from typing import Any

from sounder._algorithms.auto import Auto
from sounder._auto import lineup
from sounder._auto.budget import Budget
from sounder._auto.candidate import Candidate, Relay
from sounder._auto.curve import Curve
from sounder._envs.probing import Probe
from sounder._training import first_look
from sounder._training.config import Config
from sounder._training.display import Display
from sounder._training.signals import Signals
from sounder._training.spent import Spent
from sounder.errors import ConfigError


class Field:
    """Making this starts the first candidates or, with what `to_saved` gave, all those that had begun.

    A candidate that Sounder chose is left out if it turns out not to apply. One of the user's is an error.
    """

    def __init__(
        self,
        config: Config,
        saved: Mapping[str, Any] | None,
        resources: contextlib.ExitStack,
        on_update: Callable[[Candidate], None],
        display: Display,
        signals: Signals,
    ) -> None:
        self._config, self._resources, self._on_update = config, resources, on_update
        self._display, self._signals, self._said = display, signals, set[str]()
        self.candidates: dict[str, Candidate] = {}
        self._has_started = False
        resources.callback(self._remove_new_folders)
        self._probe = _look_at(config)
        auto = config.algorithm
        assert isinstance(auto, Auto)
        self._is_ours = not auto.candidates
        self._may_grow = bool(saved["may_grow"]) if saved else self._is_ours and not config.init
        """Whether a larger budget may bring more candidates."""
        self._entries = self._ours(saved) if self._is_ours else lineup.chosen_by_user(auto.candidates)
        if saved:
            self._resume(saved)
        self._open_the_rest()

    def keep_folders(self) -> None:
        """Note that the run has started. Until then, a mistake removes the folders of the new candidates."""
        self._has_started = True

    @property
    def running(self) -> list[Candidate]:
        return [each for each in self.candidates.values() if not each.failed]

    @property
    def spent(self) -> Spent:
        return functools.reduce(Spent.plus, (each.spent for each in self.candidates.values()), Spent())

    @property
    def budget(self) -> Budget:
        return Budget.of(self._config.options, self.spent)

    @property
    def done(self) -> float:
        return self.budget.share(self.spent)

    @property
    def most_steps(self) -> float:
        return self.budget.most_steps(self._probe.step_seconds)

    def curves(self) -> dict[str, Curve]:
        return {each.name: each.curve(self.budget) for each in self.running}

    def share_spending(self) -> None:
        """Tell each trainer what the others have spent."""
        spent = self.spent
        for each in self.candidates.values():
            each.trainer.log.elsewhere = spent.minus(each.spent)

    def clear_the_way(self, candidate: Candidate | None) -> None:
        """Local workers sleep while others have their turn. Those on Ray must give their reservations back."""
        if self._config.options.backend == "ray":
            for other in self.candidates.values():
                if other is not candidate:
                    other.trainer.release_workers()

    def call_up_a_reserve(self) -> None:
        for entry in self._waiting(reserve=True)[:1]:
            self._try_to_open(entry)

    def drop(self, candidate: Candidate, error: Exception) -> None:
        """Go on without a candidate that has failed, if the fault is its own and another can go on. Or else raise."""
        stand_in = lineup.stand_in_for(candidate.entry) if self._is_ours else None
        if isinstance(error, ConfigError) and not stand_in:
            raise error
        candidate.failed = True
        if stand_in:
            self._entries.append(stand_in)
            self._try_to_open(stand_in)
        if not self.running:
            candidate.failed = False
            raise error
        self._display.warn(f"{candidate.name} is dropped. {error}")

    def to_saved(self) -> dict[str, Any]:
        return {
            "entries": [[entry.name, entry.to_saved(), entry.reserve] for entry in self._entries],
            "candidates": {name: each.to_saved() for name, each in self.candidates.items()},
            "may_grow": self._may_grow and self.most_steps < lineup.FEWEST_STEPS_TO_DIVIDE,
        }

    def _remove_new_folders(self) -> None:
        """They hold only untrained agents, and would be in the way of the next attempt."""
        for plan in (each.trainer.plan for each in self.candidates.values()):
            if plan.config.folder and not (self._has_started or plan.checkpoint):
                shutil.rmtree(plan.config.folder.path, ignore_errors=True)

    def _ours(self, saved: Mapping[str, Any] | None) -> list[lineup.Entry]:
        """A resumed run keeps its candidates, whatever would be chosen now."""
        earlier = saved["entries"] if saved else ()
        kept = [
            lineup.Entry(name, *lineup.read_candidate(table), reserve) for name, table, reserve in earlier
        ]
        if saved and not self._may_grow:
            return kept
        suited = lineup.suited_to(self._config, self._probe, self.most_steps)
        return kept + [entry for entry in suited if entry.name not in {each.name for each in kept}]

    def _resume(self, saved: Mapping[str, Any]) -> None:
        entries, tables = (
            {entry.name: entry for entry in self._entries},
            {x[0]: x[1] for x in saved["entries"]},
        )
        for name in saved["candidates"]:
            if name not in entries or (
                not self._is_ours and tables[name] not in (None, entries[name].to_saved())
            ):
                raise ConfigError(
                    f"This run's candidate {name} is {tables[name] or 'your own'}. Name the same candidates again, in "
                    "the same order. You may add more after them."
                )
        for name, state in saved["candidates"].items():
            self._open(entries[name]).restore(state)

    def _waiting(self, reserve: bool) -> list[lineup.Entry]:
        return [x for x in self._entries if x.reserve == reserve and x.name not in self.candidates]

    def _open_the_rest(self) -> None:
        refusals = []
        while waiting := self._waiting(reserve=False):
            if not self._is_ours:
                self._open(waiting[0])
            elif refusal := self._try_to_open(waiting[0]):
                refusals.append((waiting[0].name, refusal))
                if stand_in := lineup.stand_in_for(waiting[0]):
                    self._entries.append(stand_in)
                elif not (self.candidates or waiting[1:] or lineup.ON_POLICY.name in dict(refusals)):
                    self._entries.append(lineup.ON_POLICY)
        if not self.candidates:
            raise dict(refusals).get(lineup.ON_POLICY.name, refusals[0][1])
        for name, refusal in refusals:
            self._display.say(f"{name} is left out. {refusal}")

    def _try_to_open(self, entry: lineup.Entry) -> ConfigError | None:
        try:
            self._open(entry)
        except ConfigError as refusal:
            self._entries.remove(entry)
            return refusal
        return None

    def _open(self, entry: lineup.Entry) -> Candidate:
        self.clear_the_way(None)
        with contextlib.ExitStack() as opened:
            candidate = Candidate(entry, self._config, opened, self._on_update)
            trainer = candidate.trainer
            trainer.signals, trainer.display = self._signals, Relay(entry.name, self._display, self._said)
            trainer.log.elsewhere = self.spent
            trainer.start()
            self.candidates[entry.name] = candidate
            self._resources.enter_context(opened.pop_all())
        return candidate


def _look_at(config: Config) -> Probe:
    """A step is timed only where the workers are still to be chosen."""
    timed = dataclasses.replace(config, options=dataclasses.replace(config.options, workers=None))
    return first_look.look_at(dataclasses.replace(config.source, compiled=config.options.compiled), timed)
