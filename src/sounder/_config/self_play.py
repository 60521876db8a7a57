"""The settings of self-play."""

from dataclasses import dataclass, replace
from typing import Any

from sounder._config.schema import Settings, flag, integer, number, setting
from sounder.errors import ConfigError


@dataclass(frozen=True)
class SelfPlay(Settings):
    """The settings of self-play, in which an agent also meets its earlier versions.

    The run logs a `rating`. The first version, which is rated 0, is always kept. See docs/games.md#self-play.
    """

    pool: int = setting(integer(2), "earlier versions to keep", 16)
    every: int = setting(integer(), "steps between versions", 20_000)
    latest: float = setting(
        number(0, 0.99),
        "share of games in which every player is the latest version (default: 0.5, or 0.95 if hidden)",
    )
    hidden: bool | None = setting(
        flag, "whether the game hides something from a player (default: as random play shows)"
    )

    def settled(self, hides: bool) -> "SelfPlay":
        """Return the settings with all their values, for a game in which random play has shown that much.

        Where something is hidden, a policy that learns to exploit its earlier versions is open to being exploited.
        """
        hidden = hides if self.hidden is None else self.hidden
        usual = 0.95 if hidden else 0.5
        return replace(self, hidden=hidden, latest=usual if self.latest is None else self.latest)


def read_self_play(given: Any) -> SelfPlay | None:
    if isinstance(given, SelfPlay):
        return given
    if given not in (None, False, True):
        raise ConfigError(f"self_play must be True, False or sounder.SelfPlay(...), not {given!r:.80}.")
    return SelfPlay() if given else None
