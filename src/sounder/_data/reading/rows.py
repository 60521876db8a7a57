"""One log as arrays of numbers, with its rows still in the order in which they were given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sounder._data import ragged
from sounder._data.reading import cells, clocks, masks, numerals
from sounder._data.reading.cells import Cells
from sounder._data.reading.options import Options
from sounder._data.reading.parts import Log, Table, by_position, is_table
from sounder._data.trajectories import BadRow, Leaves, count
from sounder._envs.base import describe
from sounder._specs import columns, structure, text
from sounder._specs.interface import Interface
from sounder._specs.lists import Collection
from sounder._specs.structure import Malformed, Path
from sounder.errors import ConfigError

_MORE_THAN_A_CELL = spaces.Dict, spaces.Tuple, spaces.Text, spaces.Sequence, spaces.Graph


class Place(NamedTuple):
    """The words by which a message points to a log, and to one of its rows."""

    name: str
    row: Callable[[int], str] = "step {}".format

    def error(self, problem: Malformed) -> ConfigError:
        at = f"at {self.row(problem.row)}, " if isinstance(problem, BadRow) else ""
        return ConfigError(f"In {self.name}, {at}{problem}.")


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Each array has a row for each action, but there may be more `observations` and `masks`. An empty cell is NaN."""

    place: Place
    is_table: bool
    observations: Leaves
    next_observations: Leaves | None
    actions: Leaves
    rewards: np.ndarray | None
    reward_name: str
    terminations: np.ndarray | None
    truncations: np.ndarray | None
    dones: np.ndarray | None
    starts: np.ndarray | None
    episodes: np.ndarray | None
    """Numbers that sort as the episodes' names do."""
    clock: clocks.Clock | None
    masks: np.ndarray | None
    picking: Interface | None
    """If an action has a `Pick`, the interface for whose capacities the masks are laid out."""
    masks_may_follow: bool
    """The masks are from one info for each action, which may be the info before it or the one after."""

    @property
    def steps(self) -> int:
        return count(self.actions)


def read_rows(log: Log, place: Place, options: Options, reader: Cells) -> Rows:
    reader.decimal = options.decimal or _decimal_mark(log)
    observations = _required(log, "observations", options.observation_space, reader)
    actions = _required(log, "actions", options.action_space, reader)
    steps, successors = count(actions), _successors(log, observations, options, reader)
    if not steps or count(observations) < steps or (successors and count(successors) != steps):
        raise Malformed(f"there are {count(observations)} observations and {steps} actions")
    if (rewards := log.part("rewards")) is not None:
        rewards = reader.numbers(_one_column(rewards, "rewards"), _title(log, "rewards")).ravel()
        if len(rewards) != steps:
            raise Malformed(f"`rewards` is not one number for each of the {steps} actions")
    picking = _picking(options, observations, successors)
    legal, from_infos = masks.read(log, observations, steps, options.action_space, reader, picking)
    starts = log.part("episode_starts")
    starts = (
        None if starts is None else reader.flags(by_position(starts), _title(log, "episode_starts")).ravel()
    )
    return Rows(
        place=place,
        is_table=is_table(log.given) or any(isinstance(key, str) for key in observations),
        observations=observations,
        next_observations=successors,
        actions=actions,
        rewards=rewards,
        reward_name=_title(log, "rewards"),
        terminations=_ends(log, "terminations", steps, reader),
        truncations=_ends(log, "truncations", steps, reader),
        dones=_ends(log, "dones", steps, reader),
        starts=None if starts is None or len(starts) < steps else starts[:steps],
        episodes=_episodes(log, steps),
        clock=clocks.clock_of(log, steps, reader, by_working_days=options.max_gap is None),
        masks=legal,
        picking=picking,
        masks_may_follow=from_infos and legal is not None and len(legal) == steps,
    )


def _picking(options: Options, *tables: Leaves | None) -> Interface | None:
    acted = options.action_space
    if acted is None or not structure.has_kind(structure.describe(acted, "action"), "Pick"):
        return None
    if options.observation_space is None:
        raise Malformed(f"{acted} chooses from a list, whose space is not known. Pass observation_space=")
    return ragged.with_room_for(describe(options.observation_space, acted, {}), *filter(None, tables))


def _decimal_mark(log: Log) -> str | None:
    if not hasattr(log.given, "iloc"):
        return None
    texts = log.given.iloc[: cells.SAMPLE // 10].select_dtypes(exclude=["number", "bool"])
    return numerals.decimal_mark(cell for cell in texts.to_numpy().ravel() if isinstance(cell, str))


def _title(log: Log, part: str) -> str:
    return f"column {log.name_of(part)!r}" if is_table(log.given) or part in log.chosen else f"`{part}`"


def _one_column(given: Any, part: str) -> Any:
    if not isinstance(given, Table):
        return given
    if len(given) > 1:
        raise Malformed(f"`{part}` must be one column, not {', '.join(given)}")
    return next(iter(given.values()))


def _required(log: Log, part: str, space: Any, reader: Cells) -> Leaves:
    if (given := log.part(part)) is not None:
        return _leaves(given, space, log, part, reader)
    if is_table(log.given):
        known = ", ".join(map(str, log.labels))
        raise Malformed(f"`{part}` is missing. Name its columns with {part}=[...], from {known:.400}")
    raise Malformed(f"`{part}` is missing. Give it as a key, an attribute, a column or numbered columns")


def _successors(log: Log, observations: Leaves, options: Options, reader: Cells) -> Leaves | None:
    """Their columns are read under the names of the observations' own, so that both have the same categories."""
    given, names = log.part("next_observations"), [key for key in observations if isinstance(key, str)]
    if names and "next_observations" not in log.chosen:
        for form in ("next_{}", "{}_next"):
            if None not in (labels := [log.label(columns.plain(form.format(name))) for name in names]):
                given = Table({str(label): log.given[label] for label in labels})
    if given is None:
        return None
    if names:
        each = list(given.values()) if isinstance(given, Table) else [given]
        if len(each) != len(names):
            raise Malformed(
                f"there are {len(names)} columns of observations, and {len(each)} of next observations"
            )
        given = Table(zip(names, each, strict=True))
    successors = _leaves(given, options.observation_space, log, "next_observations", reader)
    for key, array in observations.items():
        if key not in successors or successors[key][:1].size != array[:1].size:
            raise Malformed("`next_observations` has other parts or another shape than `observations`")
        successors[key] = successors[key].reshape(len(successors[key]), *array.shape[1:])
    return successors


def _leaves(given: Any, space: Any, log: Log, part: str, reader: Cells) -> Leaves:
    """Return the columns of a table by name, and the arrays of anything else by their paths in the space."""
    role = "action" if part == "actions" else "observation"
    try:
        if isinstance(given, Table) and isinstance(space, spaces.Dict) and not given.is_chosen:
            given = {key: given[columns.find(key, given)] for key in space.spaces}
        if isinstance(given, Table):
            found: Leaves = {name: reader.values(column, name) for name, column in given.items()}
        elif not isinstance(space, _MORE_THAN_A_CELL) and _is_one_column(given, log, part):
            found = {log.name_of(part): reader.values(given, log.name_of(part))}
        else:
            found = {
                path: ragged.checked(Collection(path, leaf), map(cells.parsed, by_position(values)))
                if structure.is_collection(leaf)
                else _array(values, leaf, structure.label(role, path), reader)
                for path, leaf, values in _by_leaf(given, space)
            }
        if len({len(array) for array in found.values()}) != 1:
            raise Malformed(f"the parts of `{part}` do not all have the same number of steps")
    except (TypeError, LookupError):
        wanted = f"a member of {space}" if space is not None else "numbers, or a dict of them,"
        raise Malformed(f"`{part}` does not hold {wanted} for each step") from None
    return found


def _is_one_column(given: Any, log: Log, part: str) -> bool:
    """Return whether a part that is no table has a cell for each step, which the user knows by the part's name."""
    if isinstance(given, Mapping):
        return False
    first: Any = given.iloc[0] if hasattr(given, "iloc") else next(iter(by_position(given)), None)
    if isinstance(first, str):
        return not np.iterable(cell := cells.parsed(first)) or isinstance(cell, str)
    is_named = is_table(log.given) or isinstance(log.chosen.get(part), str)
    return np.ndim(first) == 0 and not isinstance(first, Mapping) and is_named


def _by_leaf(given: Any, space: Any) -> list[tuple[Path, Any, Any]]:
    """Return each leaf's path, its space if known, and its values: from steps, or from arrays nested as the space."""
    if isinstance(given, Mapping) or (isinstance(given, tuple) and isinstance(space, spaces.Tuple)):
        if space is not None and not isinstance(space, spaces.Dict | spaces.Tuple):
            raise TypeError
        return [(path, leaf, structure.at(given, path)) for path, leaf in _paths(given, space)]
    first = None if space is not None else next(iter(by_position(given)), None)
    if not isinstance(space, spaces.Dict | spaces.Tuple) and not isinstance(first, Mapping):
        return [((), space, given)]
    steps = [cells.parsed(step) for step in by_position(given)]
    return [(path, leaf, [structure.at(step, path) for step in steps]) for path, leaf in _paths(first, space)]


def _paths(nested: Any, space: Any) -> list[tuple[Path, Any]]:
    if space is not None:
        return list(structure.leaves(space))
    if not isinstance(nested, Mapping):
        return [((), None)]
    return [((key, *path), None) for key in nested for path, _ in _paths(nested[key], None)]


def _array(values: Any, leaf: Any, name: str, reader: Cells) -> np.ndarray:
    if leaf is not None and leaf.dtype.kind == "U" and cells.as_numbers(values) is None:
        for row in (row for row, sentence in enumerate(by_position(values)) if not isinstance(sentence, str)):
            raise BadRow(row, f"{name} is not text")
        return np.array([text.hashed_words(sentence) for sentence in by_position(values)])
    return reader.numbers(values, name)


def _ends(log: Log, part: str, steps: int, reader: Cells) -> np.ndarray | None:
    """Return a flag for each step. A single flag is the last step's, and one for each observation is shifted."""
    if (given := log.part(part)) is None:
        return None
    flags = reader.flags(_one_column(given, part), _title(log, part)).ravel()
    if len(flags) not in (1, steps, steps + 1):
        raise Malformed(f"`{part}` has {len(flags)} flags, and there are {steps} actions")
    return flags[-steps:] if len(flags) >= steps else np.append(np.zeros(steps - 1, bool), flags)


def _episodes(log: Log, steps: int) -> np.ndarray | None:
    """Several columns may name an episode together, such as a machine and its batch."""
    if (given := log.part("episodes")) is None:
        return None
    named = given if isinstance(given, Table) else {log.name_of("episodes"): given}
    if any(np.size(column) != steps for column in named.values()):
        if "episodes" in log.chosen:
            raise Malformed(f"`episodes` is not one name for each of the {steps} actions")
        return None
    first, *others = (_ranks(column, name) for name, column in named.items())
    for other in others:
        first, other = (np.unique(each, return_inverse=True)[1] for each in (first, other))
        first = first * (other.max() + 1) + other
    return first


def _ranks(column: Any, name: str) -> np.ndarray:
    if (ranks := cells.as_numbers(column)) is None:
        codes, values = cells.distinct(column)
        names = [value.strip() if isinstance(value, str) else value for value in values]
        places = {each: n for n, each in enumerate(sorted(set(names) - {""}, key=cells.natural_order))}
        ranks = np.array([places.get(each, np.nan) for each in names])[codes]
    for row in np.flatnonzero(ranks != ranks):
        raise BadRow(row, f"column {name!r} is empty, so the episode is not given")
    return ranks.ravel()
