"""From what the user gave to trajectories, with the spaces that they are in."""

import dataclasses
import functools
import re
import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sounder._data import conversion, ragged
from sounder._data.reading import inferred_spaces, masks, replays, saving, sources, splitting
from sounder._data.reading.cells import Cells
from sounder._data.reading.options import Options
from sounder._data.reading.parts import names_in
from sounder._data.reading.rows import Place, read_rows
from sounder._data.trajectories import BadRow, Leaves, Trajectories, joined
from sounder._envs.base import describe
from sounder._specs import columns, structure
from sounder._specs.columns import Column
from sounder._specs.interface import MASK_KEY, Interface
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError


class Loaded(NamedTuple):
    steps: Trajectories
    interface: Interface
    guessed: tuple[str, ...] = ()
    """The columns whose categories are in alphabetical order for want of another."""
    bounds_are_inferred: bool = False
    """The actions' bounds are the least and the greatest in the log, and the environment may allow more."""


def load(source: Any, options: Options) -> Loaded:
    """A source with an attribute `_loaded` is a `Dataset`."""
    own = {name: getattr(source, name, None) for name in ("observation_space", "action_space")}
    known: dict[str, Any] = {
        name: x for name, x in own.items() if isinstance(x, spaces.Space) and vars(options)[name] is None
    }
    options, logs, ready = dataclasses.replace(options, **known), _Logs(options), []
    for given, name in sources.entries(source, options):
        if (loaded := _already_read(given, options)) is None:
            logs.add(sources.opened(given, name, options))
        else:
            ready.append(loaded)
    if logs.parts:
        ready.append(logs.loaded(options))
        if len(ready) == 1:
            return ready[0]
    elif not ready:
        raise ConfigError(
            f"{options.noun.capitalize()} {'hold' if options.demonstrations else 'holds'} no episode."
        )
    elif not options.demonstrations and (options.parts or options.categories):
        unused = next(iter(options.parts), "categories")
        raise ConfigError(
            f"{unused}= is for tables and arrays, and a Dataset or a replay buffer has been read already."
        )
    return _combined(ready, options)


def in_spaces(loaded: Loaded, observation_space: Any, action_space: Any) -> Interface:
    """Return the interface of steps that are to be read in these spaces. With None they keep their own."""
    own = loaded.interface
    given = describe(
        own.observations.space if observation_space is None else observation_space,
        own.actions.space if action_space is None else action_space,
        {own.masks: True} if own.masks and own.offers_masks else {},
        own.next_masks,
    )
    return dataclasses.replace(given, columns=own.columns, capacities=given.capacities_in(own))


def warn_of_guessed_order(loaded: Loaded, interface: Interface, roles: list[str]) -> None:
    """Say which numbers categories have got in spaces that did not come from them."""
    for role in roles:
        own = loaded.interface.columns.get(role, [])
        for name in (column["name"] for column in own if column["name"] in loaded.guessed):
            warnings.warn(
                f"The categories of {name} are numbered in alphabetical order: "
                f"{columns.legends(conversion.space_of(interface, role), own)}. If the environment numbers them "
                f"otherwise, list them in its order with Dataset(..., categories={{{name!r}: [...]}}).",
                stacklevel=1,
            )


def _already_read(given: Any, options: Options) -> Loaded | None:
    if not sources.is_path(given):
        return getattr(given, "_loaded", None)
    if (path := sources.existing(given, options)).is_dir():
        return Loaded(*replays.read(path))
    return Loaded(*saving.read(path)) if saving.is_safetensors(path) else None


def _combined(parts: list[Loaded], options: Options) -> Loaded:
    """Return all the steps in the terms of the first. A Box of actions is widened to hold those of the others."""
    first, actions = parts[0], options.action_space
    boxes: list[Any] = [part.interface.actions.space for part in parts]
    are_alike = all(
        isinstance(box, spaces.Box)
        and (box.shape, part.interface.columns) == (boxes[0].shape, first.interface.columns)
        for box, part in zip(boxes, parts, strict=True)
    )
    if actions is None and are_alike:
        low, high = np.min([x.low for x in boxes], 0), np.max([x.high for x in boxes], 0)
        actions = spaces.Box(np.asarray(low), np.asarray(high), dtype=low.dtype)
    interface = in_spaces(first, options.observation_space, actions)
    offered = next((part.interface.masks for part in parts if part.interface.offers_masks), None)
    interface = dataclasses.replace(interface, masks=offered, masks_optional=False)
    for part in parts:
        interface = interface.with_room_of(part.interface)
    steps = []
    for number, part in enumerate(parts):
        try:
            steps.append(conversion.converted(part.steps, part.interface, interface))
        except Malformed as error:
            raise Place(f"dataset {number}" if len(parts) > 1 else "the dataset").error(error) from None
    are_inferred = options.action_space is None and all(part.bounds_are_inferred for part in parts)
    return Loaded(joined(_filled_alike(steps)), interface, first.guessed, are_inferred)


def _filled_alike(parts: list[Trajectories]) -> list[Trajectories]:
    """Where only some logs have them, the others' rewards are unknown and all their actions are legal."""
    rewarded = any(part.rewards is not None for part in parts)
    options = next((part.masks.shape[1] for part in parts if part.masks is not None), 0)
    for n, part in enumerate(parts):
        if rewarded and part.rewards is None:
            parts[n] = part = dataclasses.replace(part, rewards=np.full(part.steps, np.nan, np.float32))
        if options and part.masks is None:
            legal, final = (np.ones((rows, options), bool) for rows in (part.steps, len(part.lengths)))
            parts[n] = dataclasses.replace(part, masks=legal, final_masks=final)
    return parts


class _Logs:
    """Logs that are read one by one, and then given spaces together."""

    def __init__(self, options: Options) -> None:
        self.parts: list[Trajectories] = []
        self._reader = Cells(options.categories)
        self._origins: list[tuple[Place, np.ndarray | None]] = []
        self._firsts = [0]
        self._done: list[np.ndarray] = []
        self._masks_may_follow: list[np.ndarray] = []
        self._pickings: list[Interface] = []

    def add(self, found: sources.Found) -> None:
        try:
            rows = read_rows(*found, self._reader)
            steps, origins, done = splitting.split(rows, found.options)
            if self.parts and (theirs := _shapes(self.parts[0])) != (ours := _shapes(steps)):
                name = next(name for name in ours | theirs if ours.get(name) != theirs.get(name))
                raise Malformed(f"{name} has shape {ours.get(name)}, and earlier it had {theirs.get(name)}")
        except Malformed as error:
            raise found.place.error(error) from None
        self.parts.append(steps)
        self._origins.append((found.place, origins))
        self._firsts.append(self._firsts[-1] + steps.steps)
        self._done.append(done)
        if rows.picking:
            self._pickings.append(rows.picking)
        self._masks_may_follow.append(np.full(len(done), rows.masks_may_follow))

    def loaded(self, options: Options) -> Loaded:
        try:
            self._widen_masks()
            return self._loaded(joined(_filled_alike(self.parts)), options)
        except Malformed as error:
            step = error.row if isinstance(error, BadRow) else 0
            number = int(np.searchsorted(self._firsts, step, side="right")) - 1
            (place, origins), step = self._origins[number], step - self._firsts[number]
            if isinstance(error, BadRow):
                error.row = step if origins is None else int(origins[step])
            raise place.error(error) from None

    def _widen_masks(self) -> None:
        """With a `Pick`, lay the masks of every log out for the longest lists of all."""
        if self._pickings:
            widest = functools.reduce(Interface.with_room_of, self._pickings)
            pairs = zip(self.parts, self._pickings, strict=True)
            self.parts, self._pickings = (
                [conversion.with_masks_for(*pair, widest) for pair in pairs],
                [widest],
            )

    def _loaded(self, steps: Trajectories, options: Options) -> Loaded:
        self._reader.require_all_used()
        observed, (observations, finals), observed_columns = self._in_a_space(
            "observation", [steps.observations, steps.finals], options
        )
        acted, (actions,), action_columns = self._in_a_space("action", [steps.actions], options)
        has_categories = any(column["categories"] for column in action_columns)
        if options.action_space is None and steps.masks is not None and not has_categories:
            acted = inferred_spaces.with_all_options(acted, steps.masks.shape[1])
        offer = {"observation": (MASK_KEY,) in observations, "info": True} if steps.masks is not None else {}
        named = {"observation": observed_columns, "action": action_columns}
        interface = dataclasses.replace(
            describe(observed, acted, offer),  # type: ignore[arg-type]
            columns={role: each for role, each in named.items() if each},
        )
        if self._pickings:
            interface = interface.resized(self._pickings[0].capacities)
        else:
            interface = ragged.with_room_for(interface, observations, finals)
        steps = dataclasses.replace(
            steps,
            observations=observations,
            finals=finals,
            actions=actions,
            terminated=steps.terminated | splitting.terminated_among(steps, np.concatenate(self._done)),
        )
        steps = conversion.converted(steps, interface, interface)
        if interface.actions.picks:
            masks.require_present(steps, interface)
        if steps.masks is not None:
            steps = masks.that_allow_the_actions(
                steps, np.concatenate(self._masks_may_follow), interface.actions
            )
        names = [column["name"] for each in named.values() for column in each]
        guessed = tuple(filter(self._reader.is_in_alphabetical_order, names))
        loaded = Loaded(steps, interface, guessed, options.action_space is None)
        warn_of_guessed_order(
            loaded, interface, [x for x in named if vars(options)[f"{x}_space"] is not None]
        )
        return loaded

    def _in_a_space(
        self, role: str, tables: list[Leaves], options: Options
    ) -> tuple[spaces.Space, list[Leaves], list[Column]]:
        """Return the space, the tables as its leaves, and the columns by which the user knows its members."""
        space = vars(options)[f"{role}_space"]
        if not all(isinstance(key, str) for key in tables[0]):
            return inferred_spaces.of_arrays(*tables) if space is None else space, tables, []
        named = [self._column(name, tables) for name in tables[0]]
        are_known = bool(names_in(options.parts.get(f"{role}s"))) or any(x["categories"] for x in named)
        if space is not None:
            space = structure.build(structure.describe(space, role))
            _require_an_option_for_each_category(space, named)
        elif role == "action" and (are_known or not options.demonstrations):
            space = inferred_spaces.of_action_columns(named, tables[0])
        elif are_known:
            space = inferred_spaces.of_observed_columns(named)
        else:
            tables = [{(): _side_by_side(table)} for table in tables]
            return inferred_spaces.of_arrays(*tables), tables, []
        return space, [columns.to_leaves(space, named, table) for table in tables], named if are_known else []

    def _column(self, name: str, tables: list[Leaves]) -> Column:
        """Describe a column, and give its categories their final numbers in the tables."""
        categories = None
        if found := self._reader.categories(name):
            categories, places = found
            for table in tables:
                table[name] = places.astype(np.int16 if len(places) < 2**15 else int)[table[name].astype(int)]
        return Column(name=name, width=tables[0][name][0].size, categories=categories)


def _shapes(steps: Trajectories) -> dict[str, tuple[int, ...]]:
    leaves = {
        f"column {key!r}" if isinstance(key, str) else structure.label(role, key): array
        for role, each in (("observation", steps.observations), ("action", steps.actions))
        for key, array in each.items()
    }
    return {name: array.shape[1:] if array[:1].size > 1 else () for name, array in leaves.items()}


def _side_by_side(table: Leaves) -> np.ndarray:
    """Return columns as one array. One that stands alone keeps its shape, unless it is numbered."""
    first, *others = table
    return np.column_stack([*table.values()]) if others or re.search(r"_\d+$", first) else table[first]


def _require_an_option_for_each_category(space: spaces.Space, named: list[Column]) -> None:
    """If some options never occur in the log, its categories cannot be told their numbers by their order."""
    for _, leaf, own in columns.places(space, named):
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            sizes = structure.options(leaf)[0][np.cumsum([column["width"] for column in own]) - 1]
            for column, size in zip(own, sizes, strict=True):
                if column["categories"] and len(column["categories"]) != size:
                    raise Malformed(
                        f"column {columns.legend(column)} does not have the {size} options of {leaf}. List one for "
                        f"each, in order, in categories={{{column['name']!r}: [...]}}"
                    )
