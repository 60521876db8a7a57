"""Logged steps, to learn from and to judge an agent by."""

import copy
import datetime
import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._config import schema
from sounder._data import conversion, ragged, summary
from sounder._data.episodes import Episodes
from sounder._data.reading import loading, saving, sources, tables
from sounder._data.reading.loading import Loaded
from sounder._data.reading.options import Options
from sounder._data.reading.rows import Place
from sounder._data.trajectories import AT_ONCE, Leaves, take
from sounder._runs import files
from sounder._specs import structure
from sounder._specs.interface import Interface
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError

_EXAMPLES = 4
_SPACES = "observation_space", "action_space"


class Dataset:
    """Logged episodes. Print one for a summary; `len` gives its number of steps. See docs/logs.md.

    Arrays that are already in order are not copied, so do not change them afterwards.

    Args:
        source: A list of episodes, a Minari dataset, a dict of flat arrays, a data frame, a path, or a list of any of
            these. A path leads to a CSV, Parquet or `.npz` file, a saved `Dataset`, or a run with a replay buffer.
        observations, actions, rewards, episodes, truncations, masks, next_observations: The columns of each part, where
            they do not have the usual names.
        terminations: The column of terminations, or True if every episode ended for good.
        time: The column of times, or False if the rows are in order as they stand.
        observation_space, action_space: The spaces. One that is not given is inferred from the data.
        categories: The options of each column of text, in order.
        decimal: The decimal mark, where the numbers do not show it.
        max_gap: An episode is cut where two rows are further apart in time than this.
        reward_first: Whether each row has the reward that the row before it earned.
        skip_empty: Whether a row with an empty cell is a gap, and not an error.
    """

    name = "a log"
    """What a run calls it: the name of its file, if it was read from one."""
    path: Path | None = None
    """The file or folder from which `Dataset(path)` gives these steps again, if there is one."""
    _origin: tuple[Path, dict[str, Any]] | None = None
    """The file that it was read from and how, as `read_again` takes them."""

    def __init__(
        self,
        source: Any,
        *,
        observations: Any = None,
        actions: Any = None,
        rewards: Any = None,
        episodes: Any = None,
        terminations: Any = None,
        truncations: Any = None,
        masks: Any = None,
        next_observations: Any = None,
        time: Any = None,
        observation_space: spaces.Space | None = None,
        action_space: spaces.Space | None = None,
        categories: Mapping[str, Sequence[Any]] | None = None,
        decimal: str | None = None,
        max_gap: float | datetime.timedelta | None = None,
        reward_first: bool | None = None,
        skip_empty: bool = False,
    ) -> None:
        parts = {
            "observations": observations,
            "actions": actions,
            "rewards": rewards,
            "episodes": episodes,
            "terminations": terminations,
            "truncations": truncations,
            "masks": masks,
            "next_observations": next_observations,
            "time": time,
        }
        if decimal not in (None, ".", ","):
            raise ConfigError(f'decimal must be "." or ",", not {decimal!r}.')
        if isinstance(max_gap, datetime.timedelta):
            max_gap = max_gap.total_seconds()
        options = Options(
            parts={name: choice for name, choice in parts.items() if choice is not None},
            observation_space=_space("observation", observation_space),
            action_space=_space("action", action_space),
            categories=_categories(categories),
            decimal=decimal,
            max_gap=None if max_gap is None else schema.read("max_gap", schema.positive, max_gap),
            reward_first=None
            if reward_first is None
            else schema.read("reward_first", schema.flag, reward_first),
            skip_empty=schema.read("skip_empty", schema.flag, skip_empty),
        )
        self._take(loading.load(source, options))
        if sources.is_path(source) and not options.parts and options == Options():
            self.path = Path(source).expanduser()
        if sources.is_path(source):
            self.name, self._origin = Path(source).name, (Path(source).expanduser(), _arguments_of(options))

    @classmethod
    def _of(cls, loaded: Loaded) -> "Dataset":
        data = cls.__new__(cls)
        data._take(loaded)
        return data

    def _take(self, loaded: Loaded) -> None:
        self._loaded, self._steps, self._interface = loaded, loaded.steps, loaded.interface

    def __len__(self) -> int:
        return self._steps.steps

    @property
    def observation_space(self) -> spaces.Space:
        """The space of the observations, as given or inferred."""
        return self._interface.observations.space

    @property
    def action_space(self) -> spaces.Space:
        """The space of the actions, as given or inferred."""
        return self._interface.actions.space

    @property
    def episodes(self) -> int:
        """The number of episodes."""
        return int(np.count_nonzero(self._steps.opens))

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps in each episode."""
        return np.add.reduceat(self._steps.lengths, np.flatnonzero(self._steps.opens))

    @property
    def returns(self) -> np.ndarray:
        """The sum of each episode's rewards, or NaN if it has none."""
        if self.rewards is None:
            return np.full(self.episodes, np.nan)
        chunks = (chunk for _, chunk in self._steps.chunks())
        sums = [np.add.reduceat(np.asarray(chunk.rewards, np.float64), chunk.firsts) for chunk in chunks]
        return np.add.reduceat(np.concatenate(sums), np.flatnonzero(self._steps.opens))

    @property
    def observations(self) -> Any:
        """The observation that each step acted on, as `[step, ...]` arrays that are nested as the space is.

        The array of a list or a graph has one of those for each step.
        """
        return _nested(self._loaded.interface.observations.space, self._steps.observations)

    @property
    def actions(self) -> Any:
        """Each step's action, as `[step, ...]` arrays that are nested as the space is."""
        return _nested(self._loaded.interface.actions.space, self._steps.actions)

    @property
    def rewards(self) -> np.ndarray | None:
        """The reward that each action earned, if the log has rewards."""
        return self._steps.rewards

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one safetensors file, which `Dataset(path)` reads."""
        file = Path(path).expanduser()
        if file.suffix.lower() in (*tables.TEXT_SUFFIXES, *tables.PARQUET_SUFFIXES):
            raise ConfigError(
                f"A Dataset is not saved as a table. Give it a name such as {file.with_suffix('.safetensors')}."
            )
        with files.writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
        saving.write(file, *self._loaded)
        self.path, self._origin = file, None
        return file

    def __str__(self) -> str:
        return summary.summary(self._steps, self._loaded.interface, self.returns, self.lengths)

    def __repr__(self) -> str:
        steps, episodes = summary.counted(len(self), "step"), summary.counted(self.episodes, "episode")
        return f"Dataset({steps} in {episodes})"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Show the summary in a notebook."""
        printer.text(str(self))

    @property
    def _pieces(self) -> int:
        """The number of unbroken runs of steps."""
        return len(self._steps.lengths)

    def _encoded(self, interface: Interface) -> Iterator[Episodes]:
        """Yield all the steps, a few whole pieces at a time, as a network with this interface reads them."""
        try:
            if not interface.columns:
                loading.warn_of_guessed_order(self._loaded, interface, ["observation", "action"])
            yield from conversion.encoded(self._steps, self._loaded.interface, interface)
        except Malformed as error:
            raise _misfit(error) from None

    def _examples(self) -> list[Any]:
        """Return the first few observations of the first episode."""
        count = min(_EXAMPLES, int(self._steps.lengths[0]))
        first = take(self._steps.observations, slice(count))
        try:
            leaves = conversion.leaves_in(first, self._loaded.interface, self._interface, "observation")
        except Malformed as error:
            raise _misfit(error) from None
        return [
            _nested(self.observation_space, {path: x[n] for path, x in leaves.items()}) for n in range(count)
        ]

    def _digest(self) -> str:
        """Return a fingerprint that is the same for the same steps, however they were laid out."""
        digest = hashlib.sha256()
        space = self._loaded.interface.observations.space
        observed = {
            name: ragged.stored(space, vars(self._steps)[name]) for name in ("observations", "finals")
        }
        for part in (vars(self._steps) | observed).values():
            for array in part.values() if isinstance(part, dict) else [] if part is None else [part]:
                for first in range(0, len(array), at_once := max(1, 16 * AT_ONCE // max(1, array[0].size))):
                    digest.update(array[first : first + at_once].astype(np.float32, order="C").ravel().data)
        return digest.hexdigest()[:16]


def as_dataset(
    given: Any, observation_space: Any = None, action_space: Any = None, demonstrations: bool = False
) -> Dataset:
    """Return a dataset in these spaces, from one that may be in others or from anything that `Dataset` takes.

    `demonstrations` are those of `imitate`, whose rows are taken in the order in which they stand.
    """
    if not isinstance(given, Dataset):
        as_they_stand: Any = {"parts": {"time": False}, "reward_first": False} if demonstrations else {}
        options = Options(
            observation_space=observation_space,
            action_space=action_space,
            demonstrations=demonstrations,
            **as_they_stand,
        )
        data = Dataset._of(loading.load(given, options))
        if sources.is_path(given):
            data.path, data.name = Path(given).expanduser(), Path(given).name
        return data
    if observation_space is None and action_space is None:
        return given
    data = copy.copy(given)
    data._interface = loading.in_spaces(given._loaded, observation_space, action_space)
    return data


def read_again(path: Any, arguments: Mapping[str, Any]) -> Dataset:
    """Return the log in a file, read by the arguments that a config holds."""
    schema.require_known("argument of Dataset", arguments, [*inspect.signature(Dataset).parameters][1:])
    try:
        built = {name: structure.build(json.loads(arguments[name])) for name in _SPACES if name in arguments}
    except (ValueError, TypeError, LookupError) as error:
        raise ConfigError(f"A space in data_kwargs is damaged: {error!r}.") from None
    return Dataset(path, **{**arguments, **built})


def _arguments_of(options: Options) -> dict[str, Any]:
    """Return the arguments of `Dataset` that were given, with each space as text."""
    usual = vars(Options())
    given = {name: value for name, value in vars(options).items() if name == "parts" or value != usual[name]}
    described = {
        name: json.dumps(structure.describe(given[name], name.removesuffix("_space")))
        for name in _SPACES
        if name in given
    }
    return given.pop("parts", {}) | given | described


def _nested(space: spaces.Space, leaves: Leaves) -> Any:
    return structure.assemble(space, iter(leaves.values()))


def _misfit(error: Malformed) -> ConfigError:
    problem = Place("the dataset").error(error)
    return ConfigError(f"The dataset does not fit the agent's or the environment's spaces. {problem}")


def _space(role: str, given: Any) -> spaces.Space | None:
    if given is not None and not hasattr(given, "sample"):
        raise ConfigError(f"{role}_space must be a Gymnasium space, not {given!r:.80}.")
    return None if given is None else structure.build(structure.describe(given, role))


def _categories(given: Any) -> dict[str, list[Any]]:
    lists = given.values() if isinstance(given, Mapping) else [given] if given is not None else []
    if not isinstance(given, Mapping | None) or any(
        isinstance(x, str | set) or not np.iterable(x) for x in lists
    ):
        raise ConfigError(
            'categories must list the options of each column, as {"valve": ["shut", "open"]} does, not '
            f"{given!r:.80}."
        )
    return {name: list(each) for name, each in (given or {}).items()}
