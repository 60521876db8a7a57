"""The one time-major buffer: collectors fill it, algorithms add targets, networks read it."""

import copy
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sounder._specs.interface import Interface, Rollout
from sounder._workers.block import Block, Fields
from sounder.errors import ConfigError, _unknown

_CARRIED = ("features", "pixels", "masks", "starts", "valid", "states")
OBSERVED = ("features", "pixels", "masks")
_FINAL_BYTES = 2**16
"""Each environment's room for the observations at its time limits: one for every step, unless they are large."""
FIELD = "fields/"
"""The prefix of a declared field among tables and columns."""
_EMPTY = Block({})


def batch_fields(
    interface: Interface, feedback: int, state: int, steps: int, envs: int, every_final: bool = False
) -> Fields:
    """`feedback` counts the features beside the observation's, and `state` the floats of memory.

    With `every_final`, each step has room for a final observation, however large.
    """
    rows, step_rows = (steps + 1, envs), (steps, envs)
    features, pixels = interface.observations.features + feedback, interface.observations.pixels
    masks = interface.actions.logits if interface.masks else 0
    observed = {"features": (features, np.float32), "pixels": (pixels, np.uint8), "masks": (masks, bool)}
    slots = (
        steps if every_final else min(steps, max(2, _FINAL_BYTES // max(1, 4 * features + pixels + masks)))
    )
    return {
        **{name: ((*rows, width), dtype) for name, (width, dtype) in observed.items()},
        **{f"final_{name}": ((slots, envs, width), dtype) for name, (width, dtype) in observed.items()},
        "states": ((*rows, state), np.float32),
        "outputs": ((*rows, interface.actions.logits + 2 * interface.actions.continuous), np.float32),
        "values": (rows, np.float32),
        "starts": (rows, bool),
        "valid": (rows, bool),
        "actions": ((*step_rows, interface.actions.width), np.float32),
        "costs": ((*step_rows, len(interface.costs)), np.float32),
        "episode_costs": ((*step_rows, len(interface.costs)), np.float64),
        "terminated": (step_rows, bool),
        "truncated": (step_rows, bool),
        "episode_returns": (step_rows, np.float64),
        "episode_discounted_returns": (step_rows, np.float32),
        "episode_lengths": (step_rows, np.int64),
        **dict.fromkeys(("versions", "indices", "moves"), ((1, envs), np.int64)),
        **dict.fromkeys(
            ("rewards", "scaled_rewards", "discounted", "log_probs", "final_values", "advantages", "returns"),
            (step_rows, np.float32),
        ),
    }


def field_shape(steps: tuple[int, ...], width: int) -> tuple[int, ...]:
    return steps if width == 1 else (*steps, width)


def as_table(array: np.ndarray) -> np.ndarray:
    """A matrix that views one row for each step: row `t * envs + n` is environment `n` at time `t`."""
    return array.reshape(array.shape[0] * array.shape[1], math.prod(array.shape[2:]))


class Batch(Rollout):
    """`steps` steps of `envs` environments. An algorithm fills `advantages` and `returns`."""

    states: np.ndarray
    """`[time + 1, env, state]`: memory before each step. A network disregards it where `starts` is set."""
    outputs: np.ndarray
    """`[time + 1, env, output]`: the acting policy's logits, means and log deviations."""
    values: np.ndarray
    """`[time + 1, env]`."""
    actions: np.ndarray
    """`[time, env, part]`: choices counted from 0, then continuous draws before scaling and clipping."""
    log_probs: np.ndarray
    final_values: np.ndarray
    """The value of the episode's last observation, where `truncated`."""
    final_features: np.ndarray
    """`[slot, env, feature]`, and likewise its pixels and masks: that observation. See `slot_of`."""
    latest_final_values: np.ndarray
    """`final_values` by the weights that last predicted this batch."""
    scaled_rewards: np.ndarray
    """Rewards in the units of `values`."""
    advantages: np.ndarray
    returns: np.ndarray
    discounted: np.ndarray
    """The discounted sum of the episode's rewards so far, whose spread scales the rewards."""
    episode_returns: np.ndarray
    episode_discounted_returns: np.ndarray
    episode_costs: np.ndarray
    episode_lengths: np.ndarray
    """Above zero at an episode's last step, where `episode_returns` has its total."""
    versions: np.ndarray
    """`[1, env]`: how many updates the acting weights had had."""
    indices: np.ndarray
    """`[1, env]`: which of the run's environments each is."""
    moves: np.ndarray
    """`[1, env]`: in a game, these add up to the environments' steps."""

    def __init__(self, interface: Interface, block: Block) -> None:
        self.interface, self.block = interface, block
        self.steps, self.envs = block["rewards"].shape
        vars(self).update(block.arrays)
        self.latest_final_values = self.final_values
        self.fields: dict[str, np.ndarray] = {}
        """The fields that the algorithm declared: `[time, env]`, with one more axis if the width is above 1."""

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.fields:
            raise _unknown("field", name, self.fields)
        return self.fields[name]

    def __setitem__(self, name: str, value: Any) -> None:
        if np.shape(value) not in ((), self[name].shape):
            raise ConfigError(f"batch[{name!r}] has shape {self[name].shape}, not {np.shape(value)}.")
        self[name][...] = value

    def clear_fields(self, widths: Mapping[str, int]) -> None:
        """Give it these declared fields, full of zeros."""
        for name, width in widths.items():
            if name not in self.fields:
                self.fields[name] = np.empty(field_shape(self.rewards.shape, width), np.float32)
            self.fields[name][...] = 0

    def __setattr__(self, name: str, value: Any) -> None:
        """Engines read the arrays in place, so `batch.advantages = x` fills the one that is there."""
        if name not in vars(self).get("block", _EMPTY).arrays:
            return super().__setattr__(name, value)
        if np.shape(value) not in ((), self.block[name].shape):
            raise ConfigError(f"batch.{name} has shape {self.block[name].shape}, not {np.shape(value)}.")
        self.block[name][...] = value

    @property
    def durations(self) -> np.ndarray | None:
        """`[time, env]`: how long each step took, in a run with `duration`."""
        name = self.interface.duration
        return None if name is None else self.costs[..., self.interface.costs.index(name)]

    def next_values(self, values: np.ndarray | None = None) -> np.ndarray:
        """The value of the observation that each step led to: as it was acted on, or from predicted `values`."""
        if values is None or values is self.values:
            return np.where(self.truncated, self.final_values, self.values[1:])
        return np.where(self.truncated, self.latest_final_values, values[1:])

    def slot_of(self, t: Any) -> Any:
        """Where step `t` keeps a final observation. Of the steps that share a slot, the last one has it."""
        return t * len(self.final_features) // self.steps

    def keep_finals(self, t: int, ended: np.ndarray) -> None:
        """Set aside the observations that step `t` led to where it `ended`, before a reset overwrites them."""
        slot, cut = self.slot_of(t), ended[:, None]
        for name in OBSERVED:
            if (array := self.block[name]).size:
                np.copyto(self.block[f"final_{name}"][slot], array[t + 1], where=cut)

    def resize(self, interface: Interface) -> None:
        before, arrays = self.interface, self.block.arrays
        moved = {
            name: before.observations.moved(arrays[name], interface.observations)
            for name in ("features", "final_features")
        }
        for name in ("masks", "final_masks", "outputs") if interface.actions.picks else ():
            moved[name] = before.actions.moved(arrays[name], interface.actions)
        block = Block({name: (array.shape, array.dtype) for name, array in moved.items()})
        for name, array in moved.items():
            block[name][:] = array
        block.arrays = arrays | block.arrays
        vars(self).update({name: block[name] for name in moved}, interface=interface, block=block)

    def only(self, steps: np.ndarray) -> "Batch":
        """Return a view of the batch in which only these `[time, env]` steps are valid."""
        view = copy.copy(self)
        vars(view)["valid"] = np.concatenate([steps, self.valid[-1:]])
        return view

    def lost_finals(self) -> np.ndarray:
        """Return the `[time, env]` steps that reached a time limit, and whose slot a later one has taken."""
        lost = np.zeros_like(self.truncated)
        envs, times = self.truncated.T.nonzero()
        taken = (np.diff(envs) == 0) & (np.diff(self.slot_of(times)) == 0)
        lost[times[:-1][taken], envs[:-1][taken]] = True
        return lost

    def lay_out_finals(self, slots: np.ndarray, envs: np.ndarray, into: "Batch") -> None:
        """Make those final observations the first rows of another batch."""
        for name in OBSERVED:
            as_table(into.block[name])[: len(slots)] = self.block[f"final_{name}"][slots, envs]

    def set_targets(self, advantages: np.ndarray, returns: np.ndarray, normalize: bool = False) -> None:
        """If `normalize`, the advantages are standardised over the valid steps."""
        if normalize and len(valid := advantages[self.valid[:-1]]) > 1:
            mean = valid.sum() / len(valid)
            valid -= mean
            advantages = (advantages - mean) / (np.sqrt(np.square(valid).sum() / len(valid)) + 1e-8)
        self.advantages[:], self.returns[:] = advantages, returns

    @cached_property
    def rows(self) -> np.ndarray:
        """`[time + 1, env]`: each step's row in a table."""
        return np.arange((self.steps + 1) * self.envs).reshape(-1, self.envs)

    def continue_from(self, previous: "Batch") -> None:
        """Begin a rollout where `previous`, which may be this batch, ended."""
        for name in _CARRIED:
            if (array := self.block[name]).size:
                array[0] = previous.block[name][-1]
        self.starts[1:] = self.terminated[:] = self.truncated[:] = False
        self.valid[1:] = True

    def join(self, parts: Sequence["Batch"]) -> None:
        """Copy batches in side by side."""
        for name, array in self.block.arrays.items():
            if array.size:
                np.concatenate([part.block[name] for part in parts], axis=1, out=array)


def empty_list_hint(batch: Batch, t: int, n: int) -> str:
    """Return a sentence for an output that is not finite, if a list of that observation is empty."""
    for each in batch.interface.observations.lists:
        if not batch.features[t, n, each.count]:
            return (
                f" {each.name} is empty, so look first for a division by its count, which needs .clamp(min=1), or for "
                "a softmax in which all is masked."
            )
    return ""


def diagnose(batch: Batch, t: int, n: int) -> str | None:
    """What is wrong with an observation on which acting failed; None if the fault is the network's."""
    interface = batch.interface
    if problem := interface.observations.first_non_finite(batch.features[t, n]):
        return problem
    if not np.isfinite(batch.features[t, n]).all():
        return f"the reward is {batch.features[t, n, -2]}"
    if interface.masks:
        parts = np.split(batch.masks[t, n], interface.actions.sizes.cumsum()[:-1])
        if not all(part.any() for part in parts):
            return "the action mask allows no action"
    return None
