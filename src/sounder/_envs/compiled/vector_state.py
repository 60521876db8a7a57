"""Telling the kernels how an agent reads observations and gives actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numba import types

from sounder._envs.compiled import stepping
from sounder._envs.compiled.journal import Journal
from sounder._envs.compiled.machine_code import MachineCode
from sounder._envs.compiled.stepping import Steps, VectorEnvState
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import Interface, Rollout
from sounder._specs.leaf import Leaf
from sounder._specs.observations import ObservationLayout

_KINDS = {"b": stepping.UNSIGNED, "u": stepping.UNSIGNED, "i": stepping.SIGNED, "f": stepping.FLOATING}


def vector_state_of(
    code: MachineCode,
    states: np.ndarray,
    interface: Interface,
    limit: int,
    restarts: bool,
    journal: Journal,
    summed: Sequence[str],
) -> VectorEnvState:
    return VectorEnvState(
        entry=code.address,
        states=states,
        limit=limit,
        restarts=restarts,
        **_observing(code.form.out, interface.observations),
        **_acting(interface.actions),
        masked=bool(code.form.options),
        logged=_places(code, code.form.logged),
        totals=np.zeros(len(code.form.logged)),
        summed=_places(code, summed),
        sums=np.zeros((len(states), len(summed))),
        journal=journal.actions.view(np.uint8),
        notes_bytes=journal.actions.itemsize == 1,
        progress=journal.progress,
        seconds=np.zeros(1),
    )


def _places(code: MachineCode, names: Sequence[str]) -> np.ndarray:
    places = [(code.fields[name].word, code.fields[name].kind == types.float64) for name in names]
    return np.array(places, np.int64).reshape(-1, 2)


def steps_of(rollout: Rollout) -> Steps:
    wide = rollout.features, rollout.pixels, rollout.masks, rollout.costs
    narrow = rollout.rewards, rollout.terminated, rollout.truncated, rollout.starts
    rows = (array.reshape(array.shape[0] * array.shape[1], array.shape[2]) for array in wide)
    return Steps(*rows, *map(np.ravel, narrow))


def _observing(out: np.dtype, layout: ObservationLayout) -> dict[str, Any]:
    leaf, target = layout.leaves[0], stepping.BY_ELEMENT
    if not (out.names or leaf.one_hot or leaf.order) and leaf.offset is None:
        if leaf.in_pixels and out.base == np.uint8:
            target = stepping.IN_PIXELS
        elif not leaf.in_pixels and out.base == np.float32:
            target = stepping.IN_FEATURES
    parts: Any = out.fields
    tables = [np.zeros((0, 7))]
    if target == stepping.BY_ELEMENT:
        tables += [_elements(leaf, *(parts[leaf.path[0]] if parts else (out, 0))) for leaf in layout.leaves]
    table = np.concatenate(tables)
    return {
        "target": target,
        "out": np.zeros(out.itemsize // 8 + 1, np.int64),
        "elements": table[:, :-1].astype(np.int64, order="C"),
        "shifts": table[:, -1].copy(),
        "observed": layout.features,
    }


def _elements(leaf: Leaf, dtype: np.dtype, offset: int) -> np.ndarray:
    """Return rows of `VectorEnvState.elements`, each with its shift."""
    size, places = dtype.base.itemsize, np.arange(dtype.itemsize // dtype.base.itemsize)
    columns, options = places, np.zeros_like(places)
    shifts = 0 if leaf.offset is None else leaf.offset
    if leaf.one_hot:
        options, shifts = leaf.options
        columns = np.cumsum(options) - options
    elif leaf.order:
        places = places.reshape(dtype.shape).transpose(leaf.order).ravel()
    parts = offset + size * places, _KINDS[dtype.base.kind], size, leaf.in_pixels, leaf.start + columns
    return np.stack(np.broadcast_arrays(*parts, options, shifts), axis=1)


def _acting(layout: ActionLayout) -> dict[str, Any]:
    """Return the fields by which kernels decode an action as `ActionLayout.separate` does."""
    space, bounds, exact = layout.space, np.zeros((4, 0)), False
    if isinstance(space, spaces.Box):
        exact = layout.exact_bounds is not None and space.dtype != np.float32
        scale = layout.bounds if layout.exact_bounds is None else layout.exact_bounds
        bounds = np.vstack([scale[:2], space.low.ravel(), space.high.ravel()]).astype(np.float64)
    return {
        "action": np.zeros(layout.width, np.int64),
        "firsts": layout.starts,
        "sizes": layout.sizes,
        "bounds": bounds,
        "exact": bool(exact),
        "whole": not np.issubdtype(space.dtype, np.floating),
    }
