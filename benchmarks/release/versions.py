"""The two versions of Sounder, and how a process is made to run one of them."""

import compileall
import dataclasses
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.speed.sides import VARIABLES, Trial, Variables

COMMIT = "43a0eb1"


@dataclasses.dataclass(frozen=True)
class Version:
    name: str
    source: Path

    @property
    def cache(self) -> Path:
        """Its own, so that it can be emptied, and so that the other version does not prune it."""
        return harness.PEERS / f"kernels-{self.name}"

    @property
    def variables(self) -> Variables:
        return VARIABLES | {"PYTHONPATH": str(self.source), "SOUNDER_CACHE": str(self.cache)}

    def call(self, function: str, **arguments: Any) -> Any:
        """A function of `benchmarks`, in a fresh process."""
        return harness.call(f"benchmarks.{function}", arguments, env=self.variables)

    def watch_cache(self, trial: Callable[[], Trial]) -> tuple[Trial, int]:
        """A trial's result, and how many files and folders it added to the cache."""
        before = set(self.cache.rglob("*"))
        result = trial()
        return result, len(set(self.cache.rglob("*")) - before)

    def warm(self, trial: Callable[[], Trial]) -> Trial:
        """A trial that had to compile is taken again."""
        result, compiled = self.watch_cache(trial)
        return trial() if compiled else result


PRESENT = Version("present", harness.ROOT / "src")
RELEASE = Version(COMMIT, harness.PEERS / COMMIT / "src")


@functools.cache
def prepare() -> None:
    """Extract the release if that has not been done, and see that each version is the one that gets imported."""
    if not RELEASE.source.exists():
        RELEASE.source.parent.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", COMMIT, "src"], cwd=harness.ROOT)
        with tempfile.TemporaryDirectory(dir=harness.PEERS) as folder:
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            Path(folder, "src").rename(RELEASE.source)
    for version in (PRESENT, RELEASE):
        compileall.compile_dir(version.source, quiet=1)
        if not Path(found := version.call("release.trials:origin")).is_relative_to(version.source):
            raise harness.TrialError(f"Sounder was imported from {found}, and not from {version.source}.")
