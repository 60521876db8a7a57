"""Acting one part at a time. The network runs once, and only what depends on a choice is computed after it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sounder._compiler.engines.engine import Arguments, Engine, Outputs
from sounder._compiler.graph import substitute
from sounder._compiler.operations.foreign import CallModule
from sounder._compiler.operations.lists import item_count, padded, trimmed
from sounder._compiler.operations.rows import load, recall
from sounder._compiler.operations.sources import parameter
from sounder._compiler.order import dependants, reachable
from sounder._compiler.sizes import lists_in
from sounder._compiler.values import Value
from sounder._data.batch import Batch
from sounder._kernels.sampling import Choices, choose
from sounder._models.dependence import by_part, taken
from sounder._specs.interface import Interface, Rollout
from sounder._specs.parts import Chosen

LegalAfter = Callable[[Rollout, int, int, Chosen], np.ndarray]
"""From a rollout, a time, a column and its earlier choices to the flags of the next part."""


class _Room(NamedTuple):
    """A row for each column of one batch. `at` has the arguments in which a time's steps are the first rows."""

    tables: dict[str, np.ndarray]
    choices: list[Choices]
    env_actions: list[np.ndarray]
    valid: np.ndarray
    at: dict[int, Arguments]


def _is_learnt(value: Value) -> bool:
    return value.operation in (parameter, recall) or isinstance(value.operation, CallModule)


class PartByPart:
    """The `engine` runs the network. The `scorer` runs the later passes, which hold none of the user's code."""

    def __init__(self, interface: Interface, engine: Engine, scorer: Engine) -> None:
        self._engine, self._scorer, graph = engine, scorer, engine.graph.outputs
        parts, actions = by_part(interface, graph["outputs"]), taken(interface.actions)
        values = reachable(parts)
        later, learnt = dependants(values, lambda value: value is actions), dependants(values, _is_learnt)
        read = (x for value in values if value in later for x in value.inputs)
        kept = dict.fromkeys(x for x in read if x.per_step and x in learnt and x not in later)
        counts = {x.settings[1]: x for x in values if x.operation is item_count}
        stored, loaded = [], {}
        for n, x in enumerate(kept):
            count = next((counts[number] for number in lists_in(x.width)), None)
            stored.append((f"kept {n}", whole := padded(x, count) if count else x))
            loaded[x] = (
                trimmed(load(f"kept {n}", whole.width), count) if count else load(f"kept {n}", x.width)
            )
        named = [(f"part {k}", part) for k, part in enumerate(parts)]
        at_once = [(name, part) for name, part in named if part not in later]
        self._thinking = (*stored, *at_once, ("next_states", graph["states"]))
        self._acting = (*self._thinking, ("values", graph["values"]))
        self._passes: list[Outputs] = [
            ((name, substitute(part, lambda x, _: loaded.get(x))),) if part in later else ()
            for name, part in named
        ]
        self._widths = {name: value.width for name, value in (*stored, *named)}

    def act(
        self,
        batch: Batch,
        views: tuple[Arguments, Choices],
        t: int,
        columns: np.ndarray | None,
        draws: tuple[np.ndarray, float],
        env_actions: np.ndarray,
        legal_after: LegalAfter | None,
    ) -> int:
        """Do what `Runner.act` does, and narrow each later part's mask. `draws` are the streams and the epsilon."""
        room, parts = self._room(batch, *views), batch.interface.parts
        arguments = room.at.get(t) or self._arguments(room, views[0], t)
        rows = batch.rows[0] if columns is None else columns
        own = slice(None) if columns is None else columns
        self._engine.forward(self._acting if columns is None else self._thinking, arguments, rows)
        room.valid[:] = False
        room.valid[own] = batch.valid[t, own]
        room.choices[0].features[:] = batch.features[t]
        asked, masks, actions = room.valid.nonzero()[0], batch.masks[t], batch.actions[t]
        for k, (outputs, choices) in enumerate(zip(self._passes, room.choices, strict=True)):
            if outputs:
                self._scorer.forward(outputs, arguments, rows)
            if k < len(parts):
                span, place = parts.spans[k], slice(k, k + 1)
                if k and legal_after:
                    for column, chosen in zip(asked.tolist(), parts.chosen(actions[asked], k), strict=True):
                        masks[column, span] = legal_after(batch, t, column, chosen)
                choices.masks[:] = masks[:, span]
            else:
                span, place = slice(parts.spans[-1].stop, None), slice(k, None)
            if (failed := choose.unchecked(choices, 0, *draws, room.env_actions[k])) >= 0:
                return failed
            batch.outputs[t, own, span], actions[own, place] = choices.outputs[own], choices.actions[own]
        env_actions[own] = room.env_actions[-1][own]
        return -1

    def _room(self, batch: Batch, arguments: Arguments, whole: Choices) -> _Room:
        if (room := arguments.bound.get(self)) is None:

            def rows(width: int, dtype: type = np.float32) -> np.ndarray:
                return np.zeros((batch.envs, width), dtype)

            tables = {name: rows(width) for name, width in self._widths.items()}
            room = arguments.bound[self] = _Room(tables, [], [], np.zeros(batch.envs, bool), {})
            for k in range(len(self._passes)):
                sizes = whole.sizes[k : k + 1].copy()
                continuous = 0 if len(sizes) else whole.bounds.shape[1]
                one = whole._replace(
                    sizes=sizes,
                    features=rows(0 if k else whole.features.shape[1]),
                    masks=rows(sizes.sum(), bool),
                    outputs=tables[f"part {k}"],
                    actions=rows(len(sizes) + continuous),
                    valid=room.valid,
                )
                room.choices.append(one)
                room.env_actions.append(rows(continuous))
        return room

    def _arguments(self, room: _Room, whole: Arguments, t: int) -> Arguments:
        first = t * whole.envs
        arrays = {
            name: x[first : first + whole.envs] if x.ndim == 2 else x for name, x in whole.arrays.items()
        }
        room.at[t] = Arguments(arrays | room.tables, whole.envs)
        return room.at[t]


def with_last_actions(arguments: Arguments) -> Arguments:
    """Return a batch's arguments with actions for its last row too, on which nothing has been chosen yet."""
    actions = arguments.arrays["actions"]
    if (longer := arguments.bound.get(with_last_actions)) is None:
        table = np.zeros((len(actions) + arguments.envs, actions.shape[1]), np.float32)
        longer = arguments.bound[with_last_actions] = Arguments(
            {**arguments.arrays, "actions": table}, arguments.envs
        )
    longer.arrays["actions"][: len(actions)] = actions
    return longer
