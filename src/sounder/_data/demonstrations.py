"""Reading demonstrations as people keep them, into episodes that fit an environment's spaces."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sounder._data import logs
from sounder._data.episodes import allows
from sounder._data.episodes import within_bounds as within_bounds
from sounder._data.logs import Log
from sounder._envs import base, infos, masks
from sounder._specs import structure
from sounder._specs.actions import ActionLayout
from sounder._specs.interface import MASK_KEY, Interface, MaskSource
from sounder._specs.structure import Malformed
from sounder.errors import ConfigError

_EXAMPLES = 4


@dataclass(frozen=True)
class Episode:
    """One episode's steps. Where the observation after the last step is unknown, the one before stands in for it."""

    features: np.ndarray
    """`[time + 1, feature]`."""
    pixels: np.ndarray
    """`[time + 1, pixel]`."""
    masks: np.ndarray | None
    """`[time + 1, logit]`, if the log has them."""
    actions: np.ndarray
    """`[time, part]`, as a batch holds them. They may be beyond the bounds."""
    rewards: np.ndarray
    """`[time]`, NaN if the log has none."""
    terminated: bool
    truncated: bool
    """The episode could have gone on from its last observation. With neither flag, what followed is unknown."""
    place: str
    """Where it is in the demonstrations, for messages."""
    masks_may_follow: bool = False
    """The masks are from one info for each action, which may be the info before it or the one after."""


def read_episodes(given: Any, interface: Interface) -> list[Episode]:
    """Return the episodes of one log or of a collection of logs, each of which is split where its episodes end."""
    episodes: list[Episode] = []
    for place, log in _logs_in(given, interface):
        try:
            episodes += _split(log, interface, place)
        except Malformed as error:
            raise ConfigError(f"In {place}, {error}.") from None
    if not episodes:
        raise ConfigError("The demonstrations hold no episode.")
    return _with_masks_that_fit(episodes, interface.actions)


def describe(given: Any, observation_space: Any, action_space: Any) -> tuple[Interface, list[Any]]:
    """Return the interface of demonstrations in these spaces, and their first few observations."""
    for place, log in _logs_in(given, base.describe(observation_space, action_space, {})):
        try:
            if not (examples := _required(log, "observations", observation_space)[:_EXAMPLES]):
                raise Malformed("there is no observation")
        except Malformed as error:
            raise ConfigError(f"In {place}, {error}.") from None
        offers: dict[MaskSource, bool] = {
            "observation": masks.is_in(examples[0]),
            "info": log.part("masks") is not None or _masks_in(log.part("infos")) is not None,
        }
        return base.describe(observation_space, action_space, offers), examples
    raise ConfigError("The demonstrations hold no episode.")


def _logs_in(given: Any, interface: Interface) -> Iterator[tuple[str, Log]]:
    """Yield each log, after the words by which a message points to it."""
    if isinstance(given, str | bytes) or not (logs.is_log(given) or hasattr(given, "__iter__")):
        raise ConfigError(
            "teacher must be an Agent, a function from an observation to an action, or demonstrations, not "
            f"{given!r:.80}."
        )
    if logs.is_log(given := _as_columns(given, interface)):
        yield "the demonstrations", Log(given)
        return
    for number, log in enumerate(given):
        yield f"episode {number} of the demonstrations", Log(_as_columns(log, interface))


def _as_columns(given: Any, interface: Interface) -> Any:
    """Return a list that has a dict or a named tuple for each step as one log, and anything else as it is."""
    if not isinstance(given, list | tuple | deque) or not given:
        return given
    steps = [each._asdict() if hasattr(each, "_asdict") else each for each in given]
    if not all(isinstance(step, Mapping) for step in steps):
        return given
    try:
        for step in map(Log, steps):
            _stored([step.part("observations")], interface)
            _encoded([step.part("actions")], interface.actions)
    except (TypeError, ValueError, LookupError, Malformed):
        return given
    keys = dict.fromkeys(key for step in steps for key in step)
    return {key: [step.get(key, False) for step in steps] for key in keys}


def _split(log: Log, interface: Interface, place: str) -> Iterator[Episode]:
    space = interface.observations.space
    observations, actions = (
        _required(log, "observations", space),
        _required(log, "actions", interface.actions.space),
    )
    steps, successors = len(actions), log.members("next_observations", space)
    if not steps or len(observations) < steps or (successors and len(successors) != steps):
        raise Malformed(f"there are {len(observations)} observations and {steps} actions")
    features, pixels = _stored(observations + (successors or []), interface)
    terminations, truncations, dones = (
        _flags(log, part, steps) for part in ("terminations", "truncations", "dones")
    )
    flagged = [flags for flags in (terminations, truncations, dones) if flags is not None]
    ends = np.logical_or.reduce([np.zeros(steps, bool), *flagged])
    if terminations is None and dones is not None and truncations is not None:
        terminations = dones & ~truncations
    episodes = _steps_of_episodes(log, ends)
    if successors and len(observations) == steps:
        episodes = _cut_at_jumps(episodes, features, pixels)
    finals = len(observations) - steps
    in_order = (np.concatenate(episodes) == np.arange(steps)).all()
    if finals and not (in_order and finals in (1, len(episodes))):
        raise Malformed(
            f"there are {len(observations)} observations and {steps} actions, in {len(episodes)} episode(s). Give an "
            "observation for each action, and if you like each episode's last"
        )
    rewards, encoded = _rewards(log, steps), _encoded(actions, interface.actions)
    legal, from_infos = _masks(log, observations, steps, interface)
    for number, own in enumerate(episodes):
        seen, last = own + number * (finals == len(episodes)), own[-1]
        if finals == len(episodes) or (finals and last == steps - 1):
            rows = np.append(seen, seen[-1] + 1)
        else:
            rows = np.append(seen, len(observations) + last if successors else seen[-1])
        own_masks = None
        if legal is not None:
            own_masks = np.ones((len(rows), legal.shape[1]), bool)
            own_masks[:-1] = legal[own if len(legal) == steps else seen]
        terminated = terminations is not None and bool(terminations[last])
        cut_short = terminations is not None or (truncations is not None and bool(truncations[last]))
        yield Episode(
            features[rows],
            pixels[rows],
            own_masks,
            encoded[own],
            rewards[own],
            terminated,
            not terminated and cut_short and rows[-1] != rows[-2],
            place if len(episodes) == 1 else f"the episode from step {own[0]} of {place}",
            from_infos and legal is not None and len(legal) == steps,
        )


def _required(log: Log, part: str, space: Any) -> list[Any]:
    if (members := log.members(part, space)) is None:
        raise Malformed(f"`{part}` is missing. Give it as a key, an attribute, a column or numbered columns")
    return members


def _stored(observations: list[Any], interface: Interface) -> tuple[np.ndarray, np.ndarray]:
    layout = interface.observations
    features = np.zeros((len(observations), layout.features), np.float32)
    pixels = np.zeros((len(observations), layout.pixels), np.uint8)
    for step, observation in enumerate(observations):
        try:
            layout.write(observation, features[step], pixels[step])
        except Malformed as error:
            raise Malformed(f"at step {step}, {error}") from None
    for step in np.flatnonzero(~np.isfinite(features).all(1)).tolist():
        raise Malformed(f"at step {step}, {layout.first_non_finite(features[step])}")
    return features, pixels


def _encoded(actions: list[Any], layout: ActionLayout) -> np.ndarray:
    encoded = np.zeros((len(actions), layout.width))
    for step, action in enumerate(actions):
        try:
            encoded[step] = layout.encode(action)
        except Malformed as error:
            raise Malformed(f"at step {step}, {error}") from None
    return encoded


def _rewards(log: Log, steps: int) -> np.ndarray:
    if (rewards := log.numbers("rewards")) is None:
        return np.full(steps, np.nan, np.float32)
    if len(rewards) != steps:
        raise Malformed(f"`rewards` is not one number for each of the {steps} actions")
    return rewards.astype(np.float32)


def _flags(log: Log, part: str, steps: int) -> np.ndarray | None:
    """Return a flag for each step. A single flag is the last step's, and one for each observation is shifted."""
    if (flags := log.numbers(part)) is None:
        return None
    if len(flags) not in (1, steps, steps + 1):
        raise Malformed(f"`{part}` has {len(flags)} flags, and there are {steps} actions")
    return np.append(np.zeros(steps, bool), flags != 0)[-steps:]


def _steps_of_episodes(log: Log, ends: np.ndarray) -> list[np.ndarray]:
    """Return each episode's steps. Episodes that are told apart by name may be interleaved."""
    by_name: dict[Any, list[int]] = {None: list(range(len(ends)))}
    names = np.ravel(logs.by_position(log.part("episodes")))
    if len(names) == len(ends):
        by_name = {}
        for step, name in enumerate(names.tolist()):
            if name != name:
                raise Malformed(f"the episode of step {step} is not given")
            by_name.setdefault(name, []).append(step)
    starts = log.numbers("episode_starts")
    if starts is None or len(starts) < len(ends):
        starts = np.zeros(len(ends))
    streams = map(np.array, by_name.values())
    return [own for each in streams for own in _cut(each, ends[each[:-1]] | (starts[each[1:]] != 0))]


def _cut_at_jumps(episodes: list[np.ndarray], features: np.ndarray, pixels: np.ndarray) -> list[np.ndarray]:
    """Cut where a step does not begin with what the one before led to. The arrays have all successors last."""
    steps = len(features) // 2

    def jumps(own: np.ndarray) -> np.ndarray:
        led_to, began = steps + own[:-1], own[1:]
        return ~np.isclose(features[led_to], features[began]).all(1) | (pixels[led_to] != pixels[began]).any(
            1
        )

    return [part for own in episodes for part in _cut(own, jumps(own))]


def _cut(steps: np.ndarray, after: np.ndarray) -> list[np.ndarray]:
    return np.split(steps, np.flatnonzero(after) + 1)


def _masks(
    log: Log, observations: list[Any], steps: int, interface: Interface
) -> tuple[np.ndarray | None, bool]:
    """Return a flat mask for each observation or for each action, and whether they are from infos."""
    if not interface.masks:
        return None, False
    given, from_infos = log.part("masks"), False
    if given is None and all(map(masks.is_in, observations)):
        given = [observation[MASK_KEY] for observation in observations]
    if given is None:
        given, from_infos = _masks_in(log.part("infos")), True
    if given is None:
        return None, False
    given = logs.by_position(given)
    is_nested = isinstance(given, Mapping) or (
        isinstance(given, tuple) and len(given) not in (steps, len(observations))
    )
    each = list(_members(given)) if is_nested else list(given)
    if len(each) not in (steps, len(observations)):
        raise Malformed(f"there are {len(each)} action masks for {steps} actions")
    return np.array([interface.actions.flat_mask(mask) for mask in each], bool), from_infos


def _members(nested: Any) -> Iterator[Any]:
    for n in itertools.count():
        try:
            yield structure.member(nested, n)
        except IndexError:
            return


def _masks_in(given: Any) -> Any:
    if given is None:
        return None
    if isinstance(given, Mapping) or logs.is_table(given):
        return Log(given).part("masks")
    found = [infos.as_mapping(info).get(MASK_KEY) for info in logs.by_position(given)]
    return found if any(mask is not None for mask in found) else None


def _with_masks_that_fit(episodes: list[Episode], layout: ActionLayout) -> list[Episode]:
    """Choose, between masks from before each step and from after it, those that allow the actions taken."""
    first = next(filter(None, (_forbidden(episode, layout) for episode in episodes)), None)
    if first is None:
        return episodes
    shifted = [_shifted(episode) for episode in episodes]
    if any(_forbidden(episode, layout) for episode in shifted):
        raise ConfigError(
            f"{first} Each mask must be that of the observation on which the action was chosen."
        )
    return shifted


def _shifted(episode: Episode) -> Episode:
    if episode.masks is None or not episode.masks_may_follow:
        return episode
    return dataclasses.replace(episode, masks=np.roll(episode.masks, 1, axis=0))


def _forbidden(episode: Episode, layout: ActionLayout) -> str | None:
    if episode.masks is not None:
        for step in np.flatnonzero(~allows(episode.masks[:-1], episode.actions, layout)):
            return f"In {episode.place}, the action of step {step} is one that its mask forbids."
    return None
