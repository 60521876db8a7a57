"""`env_kwargs` in a config file, from which they must come back with the types that they had."""

import types
from typing import Any

_TUPLE = "__tuple__"


def recorded(value: Any) -> Any:
    """TOML has no tuples, so they are marked. Another kind of container becomes something that it cannot hold."""
    if type(value) is dict:
        return {key: recorded(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        items = [recorded(item) for item in value]
        return items if type(value) is list else {_TUPLE: items}
    return types.SimpleNamespace(value=value) if isinstance(value, dict | list | tuple) else value


def restored(value: Any) -> Any:
    if type(value) is dict:
        if value.keys() == {_TUPLE}:
            return tuple(restored(value[_TUPLE]))
        return {key: restored(item) for key, item in value.items()}
    return [restored(item) for item in value] if type(value) is list else value
