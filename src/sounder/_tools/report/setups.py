"""Finding runs and searches in folders, and grouping those that differ only in their seed."""

import dataclasses
import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from sounder._algorithms.registry import NAMED
from sounder._config.measure import Measure
from sounder._health.findings import Finding
from sounder._learning.base import Algorithm
from sounder._models.model import Model
from sounder._runs import lock
from sounder._runs.config import flat
from sounder._runs.folder import CANDIDATES, RunFolder
from sounder._search.folder import SUMMARY, read_search
from sounder._tools.limits import Deployed
from sounder._training.resuming import BEFORE_A_SETTING
from sounder.errors import CheckpointError, ConfigError

_DEPTH = 3
_INCIDENTAL = ("seed", "versions.", "checkpoint_seconds", "keep_checkpoints", "track", "address")
"""Settings in which the seeds of one setup may differ."""
_LABELLING_SETTINGS, _LONGEST_LABEL = 3, 70


@dataclass(frozen=True)
class Record:
    """A run or a search. `task` is the environment or the space; a search's `rows` are its batches.

    A run of "auto" has `candidates`, each of which is a run too. One with limits has its `deployed` agent.
    """

    path: Path
    is_search: bool
    task: str
    settings: dict[str, Any]
    rows: list[dict[str, Any]]
    findings: list[Finding]
    state: str
    best_choice: Any = None
    candidates: Sequence["Record"] = ()
    deployed: Deployed | None = None

    def column(self, name: str) -> np.ndarray:
        """NaN where a row has no number."""
        values = (row.get(name) for row in self.rows)
        return np.array(
            [v if isinstance(v, int | float) and abs(v) < 1e300 else math.nan for v in values], float
        )

    def last(self, name: str) -> float | None:
        values = self.column(name)
        known = values[~np.isnan(values)]
        return float(known[-1]) if len(known) else None

    @property
    def has_env(self) -> bool:
        return "env" in self.settings or "code.env" in self.settings

    def result(self, name: str) -> float | None:
        """Return a column's value for the agent that the run gives."""
        return self.deployed.row.get(name) if self.deployed else self.last(name)


@dataclass(frozen=True)
class Setup:
    """`number` counts the setups of a page, and picks the colour."""

    number: int
    label: str
    records: list[Record]
    is_candidate: bool = False

    @property
    def settings(self) -> dict[str, Any]:
        return _essential(self.records[0].settings)

    @property
    def limits(self) -> dict[str, float]:
        return dict(Measure.of(self.settings).limits)


def _essential(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if not name.startswith(_INCIDENTAL)}


def _with_later_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A run that is older than a setting had its default, and belongs with the newer runs that have it too."""
    algorithm = NAMED.get(config["algo"].get("name"), Algorithm)
    for table, kind in (("algo", algorithm), ("model", Model)):
        for field in fields(kind) if config[table] else ():
            default = BEFORE_A_SETTING.get(field.name, field.default)
            config[table].setdefault(field.name, [] if default == () else default)
    return config


def _run(path: Path) -> Record:
    folder, running = RunFolder(path), lock.is_locked(path)
    settings, rows = flat(_with_later_settings(folder.config())), folder.metrics()
    named = (settings.get(table + name) for name in ("env", "data") for table in ("", "code."))
    task = next(filter(None, named), "demonstrations")
    deployed = Deployed.of(measure, rows, path) if (measure := Measure.of(settings)).limits else None
    last = rows[-1] if rows else {"steps": 0}
    if deployed:  # Only an agent within the limits reaches a target.
        last = last | {"return_mean": deployed.row["eval_return"] if deployed.is_within else None}
    state = "stopped early"
    for stop, column in (("seconds", "seconds"), ("steps", "steps"), ("target", "return_mean")):
        reached, limit = last.get(column), settings.get(stop)
        if isinstance(reached, int | float) and isinstance(limit, int | float) and reached >= limit:
            state = "reached the target" if stop == "target" else "finished"
    # The run itself has the findings that count.
    candidates = [
        dataclasses.replace(_run(each), findings=[], state="a candidate")
        for each in _folders(path / CANDIDATES, 1)
    ]
    state = "in progress" if running else state
    return Record(
        path, False, str(task), settings, rows, folder.findings(), state, None, candidates, deployed
    )


def _search(path: Path) -> Record:
    running, search = lock.is_locked(path), read_search(path)
    settings = flat(search.settings)
    state = "in progress" if running else f"stopped by {search.stop_reason or 'a kill'}"
    best = search.best and search.best.get("options", search.best.get("choice"))
    space = json.dumps(search.settings["space"])
    return Record(path, True, space, settings, search.curve, search.findings, state, best)


def _folders(path: Path, depth: int) -> Iterator[Path]:
    if (path / SUMMARY).is_file() or (path / "config.toml").is_file():
        yield path
    elif depth:
        for child in sorted(path.glob("[!.]*/"), key=lambda each: (len(each.name), each.name)):
            yield from _folders(child, depth - 1)


def read(paths: Iterable[Path]) -> tuple[list[Record], list[str]]:
    """What these folders are or hold, and why any was left out."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not (inside := list(_folders(path, _DEPTH))):
            raise ConfigError(f"There is no run or search in {path}.")
        found |= {each.resolve(): each for each in inside}
    records, problems = [], []
    for path in found.values():
        try:
            records.append(_search(path) if (path / SUMMARY).is_file() else _run(path))
        except (CheckpointError, ConfigError) as error:
            problems.append(str(error))
    if not records:
        raise CheckpointError(problems[0])
    return records, problems


def text(value: Any) -> str:
    """A setting as a flag would give it."""
    if isinstance(value, list):
        return ",".join(f"({text(item)})" if isinstance(item, list) else text(item) for item in value)
    return "–" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def differing(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if len({text(table.get(name)) for table in tables}) > 1]


def _in_a_label(name: str, value: Any) -> str:
    if (cost := name.removeprefix("limits.")) != name:
        return f"{cost} unlimited" if value is None else f"{cost}≤{value:g}"
    return f"{name.rpartition('.')[2]}={text(value)}"


def _label(group: list[Record], groups: list[list[Record]]) -> str:
    """The algorithm, with what sets it apart from others of its kind on its task; or else its folder."""
    first = group[0]
    kind = first.settings.get("algo.name", "search")
    others = (g[0] for g in groups)
    peers = [x for x in others if (x.task, x.settings.get("algo.name", "search")) == (first.task, kind)]
    names = differing([_essential(peer.settings) for peer in peers])
    in_tables = [name for name in names if "." in name]  # The algorithm's, the model's and the environment's.
    if len({tuple(text(peer.settings.get(name)) for name in in_tables) for peer in peers}) == len(peers):
        names = in_tables
    label = " ".join([str(kind), *(_in_a_label(name, first.settings.get(name)) for name in names)])
    if len(names) <= _LABELLING_SETTINGS and len(label) <= _LONGEST_LABEL:
        return label
    return f"{kind} {Path(os.path.commonpath([record.path.absolute() for record in group])).name}"


def group(records: Iterable[Record]) -> list[Setup]:
    """Return the setups. One of "auto" is followed by its candidates, which bear its label."""
    alike: dict[str, list[Record]] = {}
    for record in records:
        alike.setdefault(repr(sorted(_essential(record.settings).items())), []).append(record)
    groups = list(alike.values())
    labels = [_label(each, groups) for each in groups]
    uses, setups = Counter(labels), list[Setup]()
    for n, (label, each) in enumerate(zip(labels, groups, strict=True)):
        own = label if uses[label] == 1 else f"{label} ({n + 1})"
        setups.append(Setup(len(setups), own, each))
        by_name: dict[str, list[Record]] = {}
        for candidate in (candidate for record in each for candidate in record.candidates):
            by_name.setdefault(candidate.path.name, []).append(candidate)
        for name, seeds in by_name.items():
            setups.append(Setup(len(setups), f"{own}: {name}", seeds, is_candidate=True))
    return setups


def by_task(setups: Iterable[Setup]) -> dict[str, list[Setup]]:
    """Only setups of one task have scores that belong on one axis."""
    tasks: dict[str, list[Setup]] = {}
    for setup in setups:
        tasks.setdefault(setup.records[0].task, []).append(setup)
    return tasks
