"""What the user has said about a log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gymnasium import spaces


@dataclass(frozen=True, kw_only=True)
class Options:
    """The arguments of `Dataset`, which describes them."""

    parts: Mapping[str, Any] = field(default_factory=dict)
    """For some parts of the log, the name of a column, a list of names, or the values themselves."""
    observation_space: spaces.Space | None = None
    action_space: spaces.Space | None = None
    categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    decimal: str | None = None
    max_gap: float | None = None
    reward_first: bool | None = None
    skip_empty: bool = False
    demonstrations: bool = False
    """It was given to `imitate` as it is, where no argument can settle a doubt, so its rows count as they stand."""

    @property
    def noun(self) -> str:
        return "the demonstrations" if self.demonstrations else "the log"
