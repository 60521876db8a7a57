"""Holding an export to the agent it was made from, on extreme inputs too unless the user's code sees them."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from sounder._agent.exports import trials
from sounder._agent.exports.runtimes import Runtime
from sounder._agent.exports.step import ActStep
from sounder._agent.policy import Policy
from sounder._data.batch import Batch
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder.errors import SounderError

_ROUNDS = ((1, 1.0, (None, 0, 1)), (16, 1.0, (2, 5, 17)), (16, 1e4, (3, 4, 9)))
"""The size of a batch, the spread of its observations in the agent's own deviations, and each step's longest list."""
_TOLERANCE, _TIE = 5e-3, 1e-4


class Exportable(Protocol):
    """What exporting needs of an `Agent`. `_batch` has what it last acted on."""

    _policy: Policy
    _batch: Batch
    _exported: dict[Path, int]

    def initial_state(self, n: int) -> np.ndarray: ...

    def act_batch(
        self, observations: Any, state: np.ndarray, *, deterministic: bool, mask: Any, reward: Any
    ) -> tuple[Any, np.ndarray]: ...


def _decided(batch: Batch) -> np.ndarray:
    """The rows of the agent's last batch in which rounding cannot decide between two legal options."""
    layout = batch.interface.actions
    logits = batch.outputs[0, :, : layout.logits]
    margin = _TIE * np.abs(logits).max(1, keepdims=True, initial=0)
    logits = np.where(batch.masks[0], logits, -np.inf) if batch.masks.size else logits
    decided = np.ones(batch.envs, bool)
    for part in np.split(logits, layout.sizes.cumsum()[:-1], axis=1) if layout.logits else ():
        decided &= (part >= part.max(1, keepdims=True) - margin).sum(1) == 1
    return decided


def _allowances(layout: ActionLayout) -> list[Any]:
    """How far each part of an action may be off. A Box of integers may round the other way."""
    return [
        (_TOLERANCE * layout.bounds[1, columns] + (leaf.low.dtype.kind != "f")).reshape(leaf.shape)
        if isinstance(leaf, spaces.Box)
        else None
        for leaf, columns in layout.leaves
    ]


def check(agent: Exportable, step: ActStep, runtime: Runtime) -> None:
    """Raise unless the runtime acts as the agent does."""
    policy = agent._policy
    rng, layout = np.random.default_rng(0), policy.architecture.interface.actions
    for count, spread, steps in _ROUNDS:
        state = agent.initial_state(count)
        for longest in steps:
            counts = trials.counts_for(step, count, longest, runtime.capacities, rng)
            inputs: dict[Any, np.ndarray] = trials.inputs_for(policy, step, count, counts, spread, rng)
            for port in inputs:
                if runtime.only_floats and port.conversion and not port.options:
                    inputs[port] = inputs[port].astype(np.float32)
            inputs |= {step.state: state[:, step.state_columns]} if step.state else {}
            observations = trials.as_observed(policy, step, inputs, count)
            mask = trials.as_mask(policy, step, inputs, count)
            actions, state = agent.act_batch(
                observations, state, deterministic=True, mask=mask, reward=inputs.get(step.reward)
            )
            wanted = [structure.at(actions, path) for path, _ in structure.leaves(layout.space)]
            wanted.append(state[:, step.state_columns])
            found, rows = runtime.run(inputs), _decided(agent._batch)
            allowances = [*_allowances(layout), _TOLERANCE]
            for port, got, want, allowed in zip(step.outputs, found, wanted, allowances, strict=False):
                _compare(
                    port.name, got, want.astype(np.float32) if runtime.only_floats else want, rows, allowed
                )
            state[::3] = 0 if count > 1 else state[::3]


def _compare(name: str, got: np.ndarray, want: np.ndarray, rows: np.ndarray, allowed: Any) -> None:
    if got.shape != want.shape or got.dtype != want.dtype:
        raise _differs(name, f"{got.dtype}{list(got.shape)}", f"{want.dtype}{list(want.shape)}")
    got, want = got[rows].astype(float), want[rows].astype(float)
    close = got == want if allowed is None else abs(got - want) <= allowed + 1e-3 * abs(want)
    if not close.all():
        raise _differs(name, f"{got[~close][0]:g}", f"{want[~close][0]:g}")


def _differs(name: str, got: str, wanted: str) -> SounderError:
    return SounderError(
        f"The export's {name} is {got} where the agent's is {wanted}, so nothing was written. A module "
        "that draws random numbers, or keeps state outside its `state`, cannot be exported."
    )
