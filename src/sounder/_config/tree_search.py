"""How much a search may think about one move."""

from dataclasses import dataclass

from sounder._config import schema
from sounder._config.schema import setting
from sounder.errors import ConfigError


@dataclass(frozen=True)
class TreeSearch(schema.Settings):
    """A search for each move, which ends at the first of `simulations` and `seconds`."""

    simulations: int | None = setting(schema.integer(), "simulations for each move")
    seconds: float | None = setting(schema.number(1e-6, 1e6), "the time for each move")
    random_opening: float = setting(
        schema.number(0, 1), "up to this share of a usual episode is played at random, with no search", 0.0
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.simulations is self.seconds is None:
            raise ConfigError("A search needs a number of simulations, or seconds.")
