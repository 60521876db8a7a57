"""The settings of "auto", which is no algorithm of its own: it divides a budget among several."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sounder.learning import Algorithm, setting


def _read_candidates(value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip()]
    if isinstance(value, Mapping) or not isinstance(value, Iterable) or not (candidates := tuple(value)):
        raise ValueError("a list of algorithms, such as ['ppo', sounder.SAC(gamma=0.9)]")
    return candidates


@dataclass(frozen=True, kw_only=True, repr=False)
class Auto(Algorithm):
    """Train several candidates in turns, and keep the best agent.

    A candidate is a name, an algorithm's settings, or a pair of either and a model. Any other setting that is given
    here goes to every candidate that leaves it unset.

    See docs/auto.md.
    """

    candidates: Sequence[Any] = setting(
        _read_candidates, "the algorithms that auto chooses among (default: by the spaces and the budget)"
    )
