"""What `track=` may be."""

from typing import Any

from sounder._config import schema
from sounder.errors import ConfigError

read_names = schema.several(schema.choice("tracker", "tensorboard", "wandb", "mlflow"))


def split_trackers(track: Any) -> tuple[tuple[str, ...] | None, tuple[Any, ...]]:
    """The names, which a run's config keeps, and the user's own objects. With neither, the names are None."""
    if track is None:
        return None, ()
    given = list(track) if isinstance(track, list | tuple) else [track]
    own = tuple(each for each in given if not isinstance(each, str))
    for each in own:
        if isinstance(each, type) or not callable(getattr(each, "log", None)):
            raise ConfigError(
                "track takes 'tensorboard', 'wandb', 'mlflow', an object with log(metrics, step), or a list of "
                f"those, not {each!r}."
            )
    names = tuple(name for each in given if isinstance(each, str) for name in read_names(each))
    return None if own and not names else names, own
