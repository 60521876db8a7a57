"""Holding an export to the agent it was made from, on extreme inputs too unless the user's code sees them."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from sounder._agent.exports.runtimes import Runtime
from sounder._agent.exports.step import ActStep, Port
from sounder._agent.policy import Policy
from sounder._data.batch import Batch
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.leaf import Leaf
from sounder.errors import SounderError

_ROUNDS = ((1, 1.0), (16, 1.0), (16, 1e4))
"""The size of a batch, and the spread of its observations in the agent's own deviations."""
_STEPS = 3
_TOLERANCE, _TIE = 5e-3, 1e-4


class Exportable(Protocol):
    """What exporting needs of an `Agent`. `_batch` has what it last acted on."""

    _policy: Policy
    _batch: Batch
    _exported: dict[Path, int]

    def initial_state(self, n: int) -> np.ndarray: ...

    def act_batch(
        self, observations: Any, state: np.ndarray, *, mask: Any, reward: Any
    ) -> tuple[Any, np.ndarray]: ...


def _made_up(policy: Policy, leaf: Leaf, count: int, spread: float, rng: np.random.Generator) -> np.ndarray:
    space, scaling = leaf.space, policy.scaling
    if not isinstance(space, spaces.Box):
        sizes, first = leaf.options
        values = first + rng.integers(sizes, size=(count, len(sizes)))
    elif leaf.in_pixels:
        values = 128 + 64 * spread * rng.standard_normal((count, space.low.size))
        values = values.clip(space.low.ravel(), space.high.ravel())
    else:
        noise = spread * rng.standard_normal((count, space.low.size))
        values = scaling.mean[leaf.columns] + noise / scaling.scale[leaf.columns]
        values += 0 if leaf.offset is None else leaf.offset
        if space.low.dtype.kind == "f" and not policy.architecture.own:
            values = values.clip(np.finfo(space.low.dtype).min, np.finfo(space.low.dtype).max)
        else:
            values = values.clip(space.low.ravel(), space.high.ravel())
    return values.astype(space.dtype).reshape(count, *space.shape)


def _observations(policy: Policy, count: int, spread: float, rng: np.random.Generator) -> list[np.ndarray]:
    """A batch for each leaf that the policy sees. The user's module gets real ones, if the agent has kept any."""
    architecture = policy.architecture
    own, leaves = architecture.own, architecture.visible
    if own is None or own.examples is None:
        return [_made_up(policy, leaf, count, 1.0 if own else spread, rng) for leaf in leaves]
    rows = own.examples[rng.integers(len(own.examples), size=count)]
    features, pixels = np.split(rows, [architecture.interface.observations.features], axis=1)
    return [leaf.read(pixels if leaf.in_pixels else features).copy() for leaf in leaves]


def _masks(layout: ActionLayout, count: int, rng: np.random.Generator) -> np.ndarray:
    masks = rng.random((count, layout.logits)) < 0.5
    one_each = layout.sizes.cumsum() - 1 - rng.integers(layout.sizes, size=(count, len(layout.sizes)))
    np.put_along_axis(masks, one_each, True, axis=1)
    return masks


def _inputs(
    policy: Policy, step: ActStep, count: int, spread: float, rng: np.random.Generator
) -> dict[Port, np.ndarray]:
    """All but the state."""
    inputs = dict(zip(step.observations, _observations(policy, count, spread, rng), strict=True))
    own = policy.architecture.own
    if step.mask or (step.mask_parts and not (own and own.examples is not None)):
        rest = _masks(policy.architecture.interface.actions, count, rng)
        for port in [step.mask] if step.mask else step.mask_parts:
            part, rest = np.split(rest, [port.value.width], axis=1)
            inputs[port] = part.reshape(count, *port.shape).astype(port.dtype)
    return inputs | ({step.reward: rng.standard_normal(count, np.float32)} if step.reward else {})


def _decided(batch: Batch, layout: ActionLayout) -> np.ndarray:
    """The rows of the agent's last batch in which rounding cannot decide between two legal options."""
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
    for count, spread in _ROUNDS:
        state = agent.initial_state(count)
        for _ in range(_STEPS):
            inputs: dict[Any, np.ndarray] = _inputs(policy, step, count, spread, rng)
            for port, leaf in zip(step.observations, policy.architecture.visible, strict=True):
                if runtime.only_floats and port.conversion and not leaf.one_hot:
                    inputs[port] = inputs[port].astype(np.float32)
            inputs |= {step.state: state[:, step.state_columns]} if step.state else {}
            observations = structure.assemble(
                policy.architecture.visible_space, map(inputs.get, step.observations)
            )
            mask: Any = inputs.get(step.mask)
            if policy.architecture.interface.next_masks:  # The one mask has every part's.
                mask = mask, [lambda chosen: None] * count
            actions, state = agent.act_batch(observations, state, mask=mask, reward=inputs.get(step.reward))
            wanted = [structure.at(actions, path) for path, _ in structure.leaves(layout.space)]
            wanted.append(state[:, step.state_columns])
            found, rows = runtime.run(inputs), _decided(agent._batch, layout)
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
