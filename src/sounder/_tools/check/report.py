"""What `check` returns."""

import statistics
import textwrap
from dataclasses import dataclass, field

from sounder._health.findings import Finding


@dataclass(repr=False)
class CheckReport:
    """The result of `check`. What could not be measured is None.

    Attributes:
        errors: The findings that should be mended before training.
        warnings: The findings about things that may be as intended.
        returns, lengths: Those of a random policy's episodes.
        workers: The number of workers that suits PPO on this machine.
        compiled: Whether a `CompiledEnv` compiles.
    """

    env: str
    observation_space: str | None = None
    action_space: str | None = None
    lists: str | None = None
    masks: str | None = None
    parts: str | None = field(default=None, kw_only=True)
    """The order in which the parts of an action are chosen, if each depends on the earlier ones."""
    durations: str | None = None
    compiled: bool | None = None
    agents: list[str] | None = None
    steps: int = 0
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    steps_per_second: float | None = None
    workers: int | None = None
    errors: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.errors

    @property
    def findings(self) -> list[Finding]:
        return self.errors + self.warnings

    @property
    def random_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    def __repr__(self) -> str:
        score = self.steps and f"no episode ended in {self.steps:,} steps"
        if self.returns:
            score = (
                f"return {self.random_return:,.4g} ± {statistics.pstdev(self.returns):,.3g}, length "
                f"{statistics.fmean(self.lengths):,.0f}, over {len(self.returns):,} episodes"
            )
        as_python = "" if self.compiled is None else ", as Python"
        facts = {
            "agents": self.agents and textwrap.shorten(", ".join(self.agents), 200),
            "observations": self.observation_space and textwrap.shorten(self.observation_space, 200),
            "actions": self.action_space and textwrap.shorten(self.action_space, 200),
            "lists": self.lists,
            "masks": self.masks and f"from the {self.masks}",
            "durations": self.durations,
            "order of parts": self.parts,
            "random policy": score,
            "speed": self.steps_per_second
            and f"{self.steps_per_second:,.0f} steps a second on one core{as_python}",
            "compiled": None if self.compiled is None else "yes" if self.compiled else "no",
            "workers to use": self.workers,
        }
        counts = (
            f"{len(found)} {kind}{'' if len(found) == 1 else 's'}"
            for kind, found in (("error", self.errors), ("warning", self.warnings))
        )
        return "\n".join(
            [
                self.env,
                *(f"  {name:16}{value}" for name, value in facts.items() if value),
                *(f"error: {finding}" for finding in self.errors),
                *(f"warning: {finding}" for finding in self.warnings),
                f"{', '.join(counts)}." if self.findings else "No problems found.",
            ]
        )
