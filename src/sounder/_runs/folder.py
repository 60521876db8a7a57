"""A run folder: `config.toml`, `metrics.jsonl`, `findings.jsonl` and `checkpoints/`."""

import contextlib
import dataclasses
import os
import shutil
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sounder._config.measure import Measure
from sounder._health.findings import Finding
from sounder._runs import checkpoints, config, files, sb3_archive, seal
from sounder._runs.checkpoints import Saved
from sounder.errors import CheckpointError, ConfigError

CANDIDATES = "candidates"
"""The folder in a run of "auto" that has a run folder for each candidate."""


class RunFolder:
    """Anyone may read. A writer holds `lock.lock_folder(path)`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.toml"
        self._metrics, self._findings = self.path / "metrics.jsonl", self.path / "findings.jsonl"
        self._checkpoints = self.path / "checkpoints"
        self._best = self._checkpoints / "best.json"

    def holds_run(self) -> bool:
        return self.config_file.exists() or self._metrics.exists() or bool(self.checkpoint_steps())

    def config(self) -> dict[str, Any]:
        if not self.config_file.exists():
            sb3_archive.refuse(self.path)
            raise CheckpointError(f"{self.path} is not a run folder: it has no config.toml.{self._hint()}")
        return config.read(self.config_file)

    def metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self._metrics)

    def findings(self) -> list[Finding]:
        try:
            return [Finding(**record) for record in files.read_lines(self._findings)]
        except TypeError as error:
            raise CheckpointError(f"{self._findings} is damaged: {error}.") from error

    def checkpoint_steps(self) -> list[int]:
        """Oldest first."""
        return sorted(int(path.name) for path in self._checkpoints.glob("[0-9]" * 12))

    def best(self) -> dict[str, Any] | None:
        """The `steps` and `score` of the best checkpoint. Without a whole `best.json`, by the metrics."""
        if self._best.exists():
            try:
                return self._read_best()
            except CheckpointError as error:
                warnings.warn(f"{error} Going by the metrics.", stacklevel=2)
        saved, scored = self.checkpoint_steps(), []
        with contextlib.suppress(CheckpointError, ConfigError):
            rows, settings = self.metrics(), self._settings()
            scored = [
                (Measure.of(settings).standing(rows, settings, n), row["steps"])
                for n, row in enumerate(rows)
                if row.get("steps") in saved
            ]
        best = max((pair for pair in scored if pair[0] is not None), default=None)
        return best and {"steps": best[1], "score": best[0]}

    def read_checkpoint(self, which: str | int | None, memory: float) -> Saved:
        """ "best", one by its steps, or "latest": the newest that is whole. None is "best" under limits."""
        available = self.checkpoint_steps()
        if not available:
            raise CheckpointError(f"{self.path} holds no checkpoint.{self._hint()}")
        if which is None:
            which = "best" if self._has_limits() else "latest"
        if which == "best":
            best = self.best()
            which = best["steps"] if best else "latest"
        if which != "latest":
            if not str(which).isdigit() or int(which) not in available:
                raise ConfigError(
                    f"checkpoint must be 'latest', 'best' or one of {available}, not {which!r}."
                )
            available = [int(which)]
        while True:
            try:
                return checkpoints.read(self._checkpoint(available.pop()), memory)
            except CheckpointError as error:
                if not available or isinstance(error, checkpoints.NewerFormat):
                    raise
                warnings.warn(f"{error} Using the checkpoint at step {available[-1]:,}.", stacklevel=2)

    def write_config(self, settings: dict[str, Any]) -> None:
        """If the run is now judged by another measure, the best is chosen again among the checkpoints."""
        if Measure.of(settings) != Measure.of(self._settings()):
            self.forget_best()
        whole = {"format": checkpoints.FORMAT, **settings, "versions": config.versions()}
        files.write_atomic(self.config_file, config.dumps(whole).encode())

    def add_metrics(self, row: dict[str, Any]) -> None:
        files.append_line(self._metrics, row)

    def add_finding(self, finding: Finding) -> None:
        files.append_line(self._findings, dataclasses.asdict(finding))

    def write_findings(self, findings: Iterable[Finding]) -> None:
        files.write_atomic(self._findings, files.encode_lines(map(dataclasses.asdict, findings)))

    def replace_best(self, steps: int, saved: Saved) -> None:
        """Make this the only checkpoint but for the one before, and the best, even if there is one at these steps."""
        if steps in self.checkpoint_steps():
            self._delete(steps)
        self.forget_best()
        checkpoints.write_folder(self._checkpoint(steps), saved)
        self.write_best(steps, 0.0)
        for old in self.checkpoint_steps()[:-2]:
            self._delete(old)

    def add_checkpoint(self, steps: int, saved: Saved, score: float | None, keep: int) -> None:
        """Then delete all but the latest `keep` and the one with the best `score`."""
        best = self.best()
        if steps not in self.checkpoint_steps():
            checkpoints.write_folder(self._checkpoint(steps), saved)
        if score is not None and (best is None or score >= best["score"]):
            best = {"steps": steps, "score": score}
        if best:
            self.write_best(**best)
        for old in self.checkpoint_steps()[:-keep]:
            if best is None or old != best["steps"]:
                self._delete(old)

    def forget_best(self) -> None:
        """Have the best chosen again, by the metrics since the environment last changed."""
        self._best.unlink(missing_ok=True)

    def write_best(self, steps: int, score: float) -> None:
        files.write_atomic(self._best, seal.sealed({"steps": steps, "score": score}).encode())

    def keep_copy(self, steps: int) -> Path:
        """Copy the run into a folder inside it. Arrays are never rewritten, so both share those where they can."""
        copy, partial = self.path / f"before-change-{steps}", self.path / ".before-change.partial"
        if not copy.exists():
            shutil.rmtree(partial, ignore_errors=True)
            parts = (self.config_file, self._metrics, self._findings, self._checkpoints, self.path / "replay")
            try:
                partial.mkdir()
                for part in filter(Path.exists, parts):
                    if part.is_dir():
                        shutil.copytree(part, partial / part.name, copy_function=_link_or_copy)
                    else:
                        shutil.copy(part, partial)
                partial.rename(copy)
            except OSError as error:
                raise CheckpointError(f"Could not write {copy}: {error}.") from error
        return copy

    def rewind(self, steps: int) -> None:
        """Forget what came after the checkpoint at `steps`. Later, damaged checkpoints are set aside.

        `best.json` is written afresh, which mends it.
        """
        for leftover in self._checkpoints.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        if (best := self.best()) is None or best["steps"] > steps:
            self._best.unlink(missing_ok=True)
            best = None
        for later in self.checkpoint_steps():
            if later > steps:
                aside = self._checkpoints / f"damaged-{later}-{time.time_ns()}"
                files.when_free(self._checkpoint(later).rename, aside)
        if best := best or self.best():
            self.write_best(**best)
        for file in (self._metrics, self._findings):
            if file.exists():
                kept = (record for record in files.read_lines(file) if record.get("steps", 0) <= steps)
                files.write_atomic(file, files.encode_lines(kept))

    def _delete(self, steps: int) -> None:
        """It is renamed first, so that a kill cannot leave half a checkpoint under a real name."""
        with contextlib.suppress(PermissionError):  # On Windows, one that is being read goes next time.
            doomed = self._checkpoint(steps).rename(self._checkpoints / f".{steps}.partial")
            files.when_free(shutil.rmtree, doomed)

    def _settings(self) -> dict[str, Any]:
        return self.config() if self.config_file.exists() else {}

    def _has_limits(self) -> bool:
        try:
            return bool(self._settings().get("limits"))
        except ConfigError as error:
            warnings.warn(f"{error} Using the latest checkpoint.", stacklevel=2)
            return False

    def _read_best(self) -> dict[str, Any]:
        best = seal.unsealed(files.read_json(self._best), self._best)
        if best.get("steps") not in self.checkpoint_steps() or not isinstance(best.get("score"), int | float):
            raise CheckpointError(f"{self._best} is damaged: it does not give a checkpoint and its score.")
        return {"steps": int(best["steps"]), "score": float(best["score"])}

    def _hint(self) -> str:
        inner = sorted(self.path.glob("*/config.toml")) or sorted(self.path.glob("*/*/config.toml"))
        return f" Name one of the runs in it, such as {inner[0].parent}." if inner else ""

    def _checkpoint(self, steps: int) -> Path:
        return self._checkpoints / f"{steps:012d}"


def _link_or_copy(source: str, target: str) -> None:
    try:
        Path(target).hardlink_to(source)
    except OSError:
        shutil.copy(source, target)
