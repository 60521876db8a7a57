"""The rules by the names of PyTorch's operations. A rule takes a `Codebook` and the operation's own arguments.

Tensors come as codes. What has no rule is broken into simpler operations by PyTorch's decompositions.
"""

from collections.abc import Callable
from typing import Any, TypeVar

_F = TypeVar("_F", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register
