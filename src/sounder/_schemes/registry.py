"""The schemes by name, and what planning must know of each before its kernels are loaded."""

import pkgutil
from typing import Any, NamedTuple

from sounder._learning.base import Algorithm
from sounder.errors import _unknown

WORKER_MODULES = ("sounder._schemes.actor", "sounder._kernels.jit:load_kernels")
"""What a worker loads as soon as it starts."""


class SchemeKind(NamedTuple):
    home: str
    in_step: bool
    """Whether an update waits for the workers, so that all its data is from the present weights."""
    central: bool
    """Whether gradients are computed in the caller's process, and not by the workers."""
    replays: bool = False
    """Whether rollouts go into a replay buffer."""
    collects: bool = True
    """Whether there are environments at all."""

    def load(self) -> Any:
        """Return the subclass of `Scheme`."""
        return pkgutil.resolve_name(f"sounder._schemes.{self.home}")


_KINDS = {
    "synchronous": SchemeKind("synchronous:Synchronous", in_step=True, central=True),
    "distributed": SchemeKind("distributed:Distributed", in_step=True, central=False),
    "actor_learner": SchemeKind("actor_learner:ActorLearner", in_step=False, central=True),
    "hogwild": SchemeKind("hogwild:Hogwild", in_step=False, central=False),
    "replay": SchemeKind("off_policy:Replaying", in_step=False, central=True, replays=True),
    "offline": SchemeKind("off_policy:Offline", in_step=False, central=True, replays=True, collects=False),
}


def scheme_of(algorithm: Algorithm) -> SchemeKind:
    if algorithm.scheme not in _KINDS:
        raise _unknown("scheme", algorithm.scheme, _KINDS)
    return _KINDS[algorithm.scheme]
