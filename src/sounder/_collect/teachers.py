"""What a student imitates: an agent or a function, which can be asked, or else demonstrations."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._agent.agent import Agent
from sounder._collect.baselines import Script
from sounder._data import feedback
from sounder._data.batch import Batch
from sounder._envs import structure
from sounder._envs.interface import Interface
from sounder._envs.structure import Malformed
from sounder._networks.network import Network
from sounder.errors import ConfigError


def can_be_asked(teacher: Any) -> bool:
    return isinstance(teacher, Agent) or callable(teacher)


class Adviser:
    """Says what the teacher would have done where the student was. An agent's memory follows each episode."""

    def __init__(self, teacher: Agent | Callable[..., Any], interface: Interface) -> None:
        self._interface = interface
        self._teacher = teacher if isinstance(teacher, Agent) else Script(teacher, bool(interface.masks))
        self._states: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """By a batch's first environment: an agent's state, and the last rewards."""
        if isinstance(teacher, Agent) and (problem := teacher._interface.mismatch(interface)):
            raise ConfigError(f"The teacher cannot play this environment: {problem}.")

    def labels(self, batch: Batch) -> np.ndarray:
        """Like `batch.actions`."""
        labels, layout = np.zeros_like(batch.actions), self._interface.actions
        for t in range(batch.steps):
            envs = np.flatnonzero(batch.valid[t])
            if len(envs):
                observations = self._interface.observations.read(
                    batch.features[t, envs], batch.pixels[t, envs]
                )
                legal = (
                    batch.masks[t, envs] if batch.masks.size else np.ones((len(envs), layout.logits), bool)
                )
                labels[t, envs] = self._ask(batch, t, envs, observations, legal)
                chosen = (
                    labels[t, envs, : len(layout.sizes)].astype(int) + layout.sizes.cumsum() - layout.sizes
                )
                if not np.take_along_axis(legal, chosen, 1).all():
                    raise ConfigError(
                        "The teacher chose an action that the mask forbids. Give its function a parameter `mask`."
                    )
        return labels

    def _ask(self, batch: Batch, t: int, envs: np.ndarray, observations: Any, legal: np.ndarray) -> list[Any]:
        teacher, layout = self._teacher, self._interface.actions
        if isinstance(teacher, Script):
            return [
                teacher.act(structure.member(observations, n), row, layout) for n, row in enumerate(legal)
            ]
        first = (teacher.initial_state(batch.envs), np.zeros(batch.envs))
        state, rewards = self._states.setdefault(int(batch.indices[0, 0]), first)
        state[batch.starts[t]] = 0
        mask = legal if teacher._interface.masks else None
        actions, state[envs] = teacher.act_batch(observations, state[envs], mask=mask, reward=rewards[envs])
        rewards[:] = batch.rewards[t]
        return [layout.encode(structure.member(actions, n)) for n in range(len(envs))]


def demonstrated(episodes: Iterable[Any], network: Network) -> Iterator[Batch]:
    """A batch for each episode. A reward is NaN if it, or what followed it, is unknown."""
    if isinstance(episodes, str | Mapping) or not hasattr(episodes, "__iter__"):
        raise ConfigError(
            "teacher must be an Agent, a function from an observation to an action, or a list of episodes, not "
            f"{episodes!r:.80}."
        )
    for number, episode in enumerate(episodes):
        try:
            yield _batch_of(episode, network)
        except Malformed as error:
            raise ConfigError(f"In episode {number} of the demonstrations, {error}.") from None


def _part(episode: Any, name: str) -> Any:
    return episode.get(name) if isinstance(episode, Mapping) else getattr(episode, name, None)


def _steps(episode: Any, name: str, space: spaces.Space) -> list[Any]:
    """From a sequence of members of the space, or from arrays that are nested as it is."""
    given = _part(episode, name)
    try:
        if isinstance(given, Mapping) or (isinstance(given, tuple) and isinstance(space, spaces.Tuple)):
            count = min(len(structure.at(given, path)) for path, _ in structure.leaves(space))
            return [structure.member(given, n) for n in range(count)]
        return list(given)
    except (TypeError, LookupError):
        raise Malformed(f"`{name}` is missing, or does not hold a member of {space} for each step") from None


def _batch_of(episode: Any, network: Network) -> Batch:
    interface, width = network.architecture.interface, network.architecture.feedback
    observations = _steps(episode, "observations", interface.observations.space)
    actions = _steps(episode, "actions", interface.actions.space)
    if not actions or len(observations) - len(actions) not in (0, 1):
        raise Malformed(f"there are {len(observations)} observations and {len(actions)} actions")
    batch = network.blank_batch(len(actions), 1)
    batch.valid[:] = batch.masks[:] = batch.starts[0] = True
    for t in range(batch.steps + 1):
        observation = observations[min(t, len(observations) - 1)]
        interface.observations.write(observation, batch.features[t, 0], batch.pixels[t, 0])
        if problem := interface.observations.first_non_finite(batch.features[t, 0]):
            raise Malformed(problem)
    batch.actions[:, 0] = list(map(interface.actions.encode, actions))
    batch.rewards[:, 0] = _rewards(episode, batch.steps)
    if width and np.isnan(batch.rewards).any():
        raise Malformed("there are no rewards, and feedback=True shows them to the network")
    for t in range(batch.steps if width else 0):
        after = batch.features[t + 1, :, -width:]
        feedback.advance(interface.actions, batch.features[t, :, -width:], batch.actions[t], after)
        after[:, feedback.REWARD] = batch.rewards[t]
    terminations = _part(episode, "terminations")
    batch.terminated[-1] = terminations is not None and bool(np.ravel(terminations)[-1])
    if not (batch.terminated[-1] or (terminations is not None and len(observations) > len(actions))):
        batch.rewards[-1] = np.nan
    return batch


def _rewards(episode: Any, steps: int) -> Any:
    if (given := _part(episode, "rewards")) is None:
        return np.nan
    try:
        rewards = np.asarray(given, np.float32).reshape(steps)
    except (TypeError, ValueError):
        raise Malformed(f"`rewards` is not one number for each of the {steps} actions") from None
    if not np.isfinite(rewards).all():
        raise Malformed("a reward is not finite")
    return rewards
