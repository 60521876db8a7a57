"""The settings of self-play."""

from dataclasses import dataclass
from typing import Any

from sounder._config.schema import Settings, integer, number, setting
from sounder.errors import ConfigError


@dataclass(frozen=True)
class SelfPlay(Settings):
    """Play against earlier versions too, and log a `rating`. The first version, rated 0, is always kept."""

    pool: int = setting(integer(2), "earlier versions to keep", 16)
    every: int = setting(integer(), "steps between versions", 20_000)
    latest: float = setting(
        number(0, 0.99), "share of games in which every player is the latest version", 0.5
    )


def read_self_play(given: Any) -> SelfPlay | None:
    if isinstance(given, SelfPlay):
        return given
    if given not in (None, False, True):
        raise ConfigError(f"self_play must be True, False or sounder.SelfPlay(...), not {given!r:.80}.")
    return SelfPlay() if given else None
