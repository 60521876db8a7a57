"""The action masks of a log."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from sounder._data import ragged
from sounder._data.episodes import allows
from sounder._data.reading import cells
from sounder._data.reading.parts import Log, Table, by_position, is_table
from sounder._data.trajectories import BadRow, Leaves, Trajectories, count
from sounder._envs import infos
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import MASK_KEY, Interface
from sounder._specs.structure import Malformed


def read(
    log: Log, observations: Leaves, steps: int, space: Any, reader: cells.Cells, picking: Interface | None
) -> tuple[np.ndarray | None, bool]:
    """Return a flat mask for each observation or for each action, and whether they are from infos.

    With a `Pick`, they are laid out for the capacities of `picking`.
    """
    given, from_infos = log.part("masks"), False
    if "masks" not in log.chosen and _is_one_number_each(given):
        given = None  # Some logs have a "mask" that is 0 where an episode terminates.
    if given is None:
        given = observations.get((MASK_KEY,))
    if given is None:
        given, from_infos = _masks_in(log.part("infos")), True
    if given is None:
        return None, False
    if picking:
        return _of_picks(by_position(given), observations, steps, picking), False
    layout = None if space is None else ActionLayout(space)
    if layout and not layout.logits:
        if "masks" in log.chosen:
            raise Malformed(f"masks are for discrete actions, and these are {space}")
        return None, False
    if isinstance(given, Table):
        given = np.column_stack([_option(column, name, reader) for name, column in given.items()])
    legal = _flat(by_position(given), layout, (steps, count(observations)), reader)
    if len(legal) not in (steps, count(observations)):
        raise Malformed(f"there are {len(legal)} action masks for {steps} actions")
    return legal, from_infos


def _of_picks(given: Any, observations: Leaves, steps: int, interface: Interface) -> np.ndarray:
    """Each mask is as long as the list of its own observation."""
    layout, counts = interface.actions, ragged.count_rows(observations, interface)
    given = list(_members(given) if isinstance(given, Mapping) else given)
    if len(given) not in (steps, len(counts)):
        raise Malformed(f"there are {len(given)} action masks for {steps} actions")
    legal, features = np.zeros((len(given), layout.logits), bool), np.zeros(interface.observations.features)
    columns = [each.count for each in interface.observations.lists]
    for row, mask in enumerate(given):
        features[columns] = counts[row]
        try:
            legal[row] = layout.flat_mask(cells.parsed(mask), features)
        except Malformed as error:
            raise BadRow(row, str(error)) from None
    return legal


def require_present(steps: Trajectories, interface: Interface) -> None:
    """Refuse a `Pick` of an item that its list does not have."""
    layout, counts = interface.actions, ragged.count_rows(steps.observations, interface)
    chosen = layout.encode_all([*steps.actions.values()])
    for place, number in layout.picks.items():
        for row in np.flatnonzero(chosen[:, place] >= np.maximum(counts[:, number], 1)):
            name = interface.observations.lists[number].name
            raise BadRow(
                row, f"the action picks item {chosen[row, place]:.0f}, and {name} has {counts[row, number]}"
            )


def that_allow_the_actions(steps: Trajectories, may_follow: np.ndarray, layout: ActionLayout) -> Trajectories:
    """Choose, between masks from before each step and from after it, those that allow the actions taken.

    `may_follow` says of each piece whether its masks could be from after.
    """
    assert steps.masks is not None
    assert steps.final_masks is not None
    if steps.masks.shape[1] != layout.logits:
        raise Malformed(
            f"the masks have {steps.masks.shape[1]} options, and {layout.space} has {layout.logits}"
        )
    if (forbidden := _forbidden(steps, layout)) is None:
        return steps
    if may_follow.any():
        masks, finals, moved = steps.masks.copy(), steps.final_masks.copy(), may_follow.repeat(steps.lengths)
        masks[moved] = np.roll(steps.masks, 1, axis=0)[moved]
        masks[steps.firsts[may_follow]] = True
        finals[may_follow] = steps.masks[steps.lengths.cumsum() - 1][may_follow]
        shifted = dataclasses.replace(steps, masks=masks, final_masks=finals | ~finals.any(1, keepdims=True))
        if _forbidden(shifted, layout) is None:
            return shifted
    raise BadRow(
        forbidden,
        "the action is one that its mask forbids. Each mask must be that of the observation on which the action "
        "was chosen",
    )


def _forbidden(steps: Trajectories, layout: ActionLayout) -> int | None:
    for first, chunk in steps.chunks():
        assert chunk.masks is not None
        for step in np.flatnonzero(
            ~allows(chunk.masks, layout.encode_all([*chunk.actions.values()]), layout)
        ):
            return first + int(step)
    return None


def _is_one_number_each(given: Any) -> bool:
    numbers = None if isinstance(given, Mapping) else cells.as_numbers(given)
    return numbers is not None and numbers.ndim == 1


def _option(column: Any, name: str, reader: cells.Cells) -> np.ndarray:
    """Return whether one option is legal in each row, or several if each cell holds a list."""
    return reader.flags(column, f"column {name!r}")


def _flat(given: Any, layout: ActionLayout | None, sizes: tuple[int, int], reader: cells.Cells) -> np.ndarray:
    is_nested = isinstance(given, Mapping) or (isinstance(given, tuple) and len(given) not in sizes)
    array = None if is_nested else cells.as_numbers(given)
    if layout is None and not is_nested:
        array = reader.numbers(given, "the action mask")
    if array is not None and array.ndim == 2 and (layout is None or array.shape[1] == layout.logits):
        for row in np.flatnonzero((array < 0).any(1)) if array.dtype != bool else ():
            raise BadRow(row, "the action mask is negative. Mark each option 1 if it is legal and 0 if not")
        legal = array.astype(bool, copy=False)
        return layout.with_idle_parts(legal) if layout and len(layout.sizes) > 1 else legal
    if layout is None:
        raise Malformed("the action masks are not one flag for each option. Pass action_space=")
    masks = []
    for n, mask in enumerate(_members(given) if is_nested else given):
        try:
            masks.append(layout.flat_mask(cells.parsed(mask)))
        except Malformed as error:
            raise BadRow(n, str(error)) from None
    return np.array(masks, bool)


def _members(nested: Any) -> Iterator[Any]:
    for n in itertools.count():
        try:
            yield structure.member(nested, n)
        except IndexError:
            return


def _masks_in(given: Any) -> Any:
    if given is None:
        return None
    if isinstance(given, Mapping) or is_table(given):
        return Log(given).part("masks")
    found = [infos.as_mapping(info).get(MASK_KEY) for info in by_position(given)]
    return found if any(mask is not None for mask in found) else None
