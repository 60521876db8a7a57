"""Drawing from a replay buffer into the tables that a loss reads."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from sounder._data.batch import FIELD, OBSERVED
from sounder._data.replay import Drawn, Replay
from sounder._data.replay_kernels import START, n_step_returns
from sounder._specs.interface import Interface
from sounder._workers.block import Block, Fields

OF_A_SUCCESSOR = (*OBSERVED, "noise", "actions", "demonstrated")
"""Without memory these tables have a twin, `next_NAME`, for the observation that `n_step` steps led to."""


class Span(NamedTuple):
    """What one sample covers. With memory it is a `sequence` of steps to learn from, after a `burn_in`."""

    n_step: int
    sequence: int = 0
    burn_in: int = 0

    @property
    def times(self) -> int:
        """The observations of a sample that the network goes through in turn."""
        return self.burn_in + self.sequence + 1


def minibatch_fields(
    interface: Interface, features: int, state: int, fields: Mapping[str, int], span: Span, samples: int
) -> Fields:
    """Without memory, an observation's second time is its successor."""
    actions, rows = interface.actions, (span.times, samples)
    seen = (span.times if state else 2, samples)
    return {
        "features": ((*seen, features), np.float32),
        "pixels": ((*seen, interface.observations.pixels), np.uint8),
        "masks": ((*seen, actions.logits if interface.masks else 0), bool),
        "noise": ((*seen, actions.continuous), np.float32),
        "states": ((1, samples, state), np.float32),
        "actions": ((*seen, actions.width), np.float32),
        "demonstrated": ((*seen, 1), bool),
        "rewards": ((*rows, 1), np.float32),
        **dict.fromkeys(("costs", "cost_weights"), ((*rows, len(interface.limits)), np.float32)),
        "discounts": ((*rows, span.n_step if state else 1), np.float32),
        **dict.fromkeys(("starts", "valid", "rewarded"), ((*rows, 1), bool)),
        **{FIELD + name: ((*rows, width), np.float32) for name, width in fields.items()},
    }


class Minibatches:
    """Room for `samples`. In the `tables`, row `t * samples + n` is sample `n` at time `t`."""

    def __init__(
        self,
        interface: Interface,
        features: int,
        state: int,
        fields: Mapping[str, int],
        span: Span,
        samples: int,
    ) -> None:
        self._span, self._memory, self.samples = span, bool(state), samples
        self.arrays = Block(minibatch_fields(interface, features, state, fields, span, samples)).arrays
        self._fields = [FIELD + name for name in fields]
        self.tables = {name: x.reshape(len(x) * samples, x.shape[2]) for name, x in self.arrays.items()}
        if not state:
            self.tables |= {f"next_{name}": self.arrays[name][1] for name in OF_A_SUCCESSOR}

    def fill(
        self,
        replay: Replay,
        places: slice,
        rng: np.random.Generator,
        n_step: int,
        prepare: Callable[[Drawn, dict[str, np.ndarray]], np.ndarray],
    ) -> bool:
        """Draw the samples at some `places`, if there are any to draw. `n_step` is at most the span's.

        `prepare` may change what was drawn, and returns the discount of each move.
        """
        span, into = self._span, {name: array[:, places] for name, array in self.arrays.items()}
        length = span.times - 1 if self._memory else n_step
        if not (drawn := replay.draw(rng, into["valid"].shape[1], length, across=self._memory)):
            return False
        path = drawn.path
        seen = path if self._memory else path[::length]
        replay.read(seen, into)
        into["actions"][:], acted = replay.actions_on(seen)
        if into["noise"].size:
            into["noise"][:] = rng.standard_normal(into["noise"].shape, np.float32)
        discounts = prepare(drawn, into)
        n_step_returns(*drawn[1:], discounts, n_step, into["rewards"], into["discounts"])
        into["demonstrated"][:], into["rewarded"][:] = acted & replay.demonstrated, True
        if replay.demonstrated:
            unknown = np.isnan(into["rewards"])
            into["rewarded"][unknown], into["rewards"][unknown] = False, 0
        taken = path[1:] if self._memory else path[1:2]
        for name in self._fields:
            into[name][: len(taken)] = replay[name, taken]
        if self._memory:
            starts = replay["kind", path] == START
            into["states"][0], into["starts"][..., 0] = replay["states", path[0]], starts
            # Memory is stale during the burn-in, but only until an episode starts.
            warm = np.logical_or.accumulate(starts[:-1]) | (np.arange(length) >= span.burn_in)[:, None]
            into["valid"][:-1, :, 0] = drawn.is_step & warm
        else:
            into["valid"][:] = True
        return True
