"""A search's folder. The log of evaluations is the record; the controller can be rebuilt from it."""

import contextlib
import dataclasses
import json
import math
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from sounder._health.findings import Finding
from sounder._runs import checkpoints, files, lock
from sounder._search import saving
from sounder._search.controller import Controller
from sounder._search.evaluation import Scored
from sounder._search.results import score_curve
from sounder._search.spaces import Named, Space
from sounder._version import __version__
from sounder.errors import CheckpointError, ConfigError

SUMMARY, LOG, CONTROLLER = "search.json", "evaluations.jsonl", "controller.safetensors"
_SYNC_SECONDS = 1.0


class SavedSearch(NamedTuple):
    settings: dict[str, Any]
    """Every setting, with `space` and `network`."""
    stop_reason: str | None
    """None while it runs, or if it was killed."""
    findings: list[Finding]
    curve: list[dict[str, Any]]
    best: dict[str, Any] | None
    """The log's record of the best evaluation."""


def read_search(path: Path) -> SavedSearch:
    """What a report shows of a search folder, even one that is being written. It runs no code."""
    summary = _read_summary(path)
    records = files.read_lines(path / LOG)
    with saving.reading(path):
        settings = {"space": summary["space"], "network": summary["network"], **summary["settings"]}
        scored = [record for record in records if record["score"] is not None]
        return SavedSearch(
            settings,
            summary["stop_reason"],
            [Finding(**finding) for finding in summary["findings"]],
            score_curve([_score(record) for record in records], settings["batch"], settings["maximize"]),
            (max if settings["maximize"] else min)(scored, key=_score, default=None),
        )


def saved_seed(path: Path) -> int | None:
    """The seed of the search in this folder, if there is one."""
    with saving.reading(path / SUMMARY):
        return _read_summary(path)["settings"]["seed"] if (path / SUMMARY).exists() else None


def _read_summary(path: Path) -> dict[str, Any]:
    summary = files.read_json(path / SUMMARY)
    checkpoints.require_known_format(summary.get("format"), path / SUMMARY)
    return summary


def _score(record: Mapping[str, Any]) -> float:
    return math.nan if record["score"] is None else float(record["score"])


def _to_record(evaluation: Scored, space: Space) -> dict[str, Any]:
    record = {
        "proposal": evaluation.proposal,
        "score": None if evaluation.error else evaluation.score,
        "seconds": round(evaluation.seconds, 6),
        "choice": evaluation.row.tolist(),
    }
    if isinstance(space, Named):
        record["options"] = space.labels(evaluation.row)
    if evaluation.error:
        record["error"] = evaluation.error
    return record


class Folder:
    """The one writer of a search folder."""

    def __init__(
        self, path: Path, log: BinaryIO, controller: Controller, settings: Mapping[str, Any]
    ) -> None:
        self.path = path
        self._log, self._controller, self._settings = log, controller, settings
        self._synced = -math.inf

    def append(self, evaluations: Sequence[Scored]) -> None:
        """Once this returns they outlive a kill. Against a power cut, they are synced about once a second."""
        space = self._controller._space
        with files.writing(self.path / LOG):
            data = memoryview(files.encode_lines(_to_record(each, space) for each in evaluations))
            while data:
                data = data[self._log.write(data) :]
        if time.monotonic() - self._synced >= _SYNC_SECONDS:
            self._sync()

    def save_controller(self, logged: int) -> None:
        """`logged` is how many lines of the log it has learnt from."""
        self._sync()
        header, arrays = self._controller._state()
        saving.write_controller(self.path / CONTROLLER, header | {"logged": logged}, arrays)

    def save_summary(self, findings: Sequence[Finding], stop_reason: str | None) -> None:
        summary = {"format": checkpoints.FORMAT, "sounder": __version__, **self._controller._describe()}
        summary["settings"] |= self._settings
        summary |= {"stop_reason": stop_reason, "findings": [dataclasses.asdict(each) for each in findings]}
        files.write_atomic(self.path / SUMMARY, (json.dumps(summary, indent=1) + "\n").encode())

    def _sync(self) -> None:
        with files.writing(self.path / LOG):
            os.fsync(self._log.fileno())
        self._synced = time.monotonic()


@contextlib.contextmanager
def open_folder(
    path: Path, resume: bool | str, controller: Controller, settings: Mapping[str, Any]
) -> Iterator[tuple[Folder, list[Scored]]]:
    """The folder, locked, and the evaluations already in it, from which `controller` has then learnt."""
    if resume is True and not (path / SUMMARY).exists():
        raise ConfigError(f"There is no search in {path} to resume. With resume='auto' it would start one.")
    with lock.lock_folder(path):
        past: list[Scored] = []
        if (path / SUMMARY).exists():
            if not resume:
                raise ConfigError(f"{path} already holds a search. Resume it, or choose another folder.")
            past = _catch_up(path, controller)
        elif any(not entry.name.startswith(".") and entry.stat().st_size for entry in path.iterdir()):
            raise ConfigError(f"{path} holds other files. Choose a new or empty folder.")
        with files.writing(path / LOG):
            log = (path / LOG).open("a+b", buffering=0)
        with log:
            log.seek(0)
            log.truncate(log.read().rfind(b"\n") + 1)  # A kill may have cut the last line short.
            yield Folder(path, log, controller, settings), past


def _catch_up(path: Path, controller: Controller) -> list[Scored]:
    """Bring a new controller to where the search was: its last save, and then the rest of the log."""
    with saving.reading(path / SUMMARY):
        controller._require_like(_read_summary(path), path)
    with saving.reading(path / LOG):
        records = files.read_lines(path / LOG)
        rows = controller._space.check([record["choice"] for record in records])
        past = [
            Scored(int(record["proposal"]), row, _score(record), record["seconds"], record.get("error"))
            for record, row in zip(records, rows, strict=True)
        ]
    try:
        header, arrays = saving.read_controller(path / CONTROLLER)
    except CheckpointError as error:
        warnings.warn(f"{error} Rebuilding the controller from the log.", stacklevel=2)
        unlearnt = past
    else:
        with saving.reading(path / CONTROLLER):
            controller._restore(header, arrays, path / CONTROLLER)
            unlearnt = past[header["logged"] :]
    controller._learn([each.row for each in unlearnt], [each.score for each in unlearnt])
    # The random numbers of the logged proposals are spent: using them again would propose the same choices.
    controller._seek(max((each.proposal + 1 for each in past), default=0))
    return past
