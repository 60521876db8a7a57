"""Asking a teacher, which is an agent, a planner or a function, what it would have done where the student was."""

import copy
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from sounder._agent.agent import Agent
from sounder._data.batch import Batch
from sounder._data.episodes import allows, within_bounds
from sounder._planning.player import searching_policy
from sounder._rollout import mask_trees
from sounder._rollout.scripts import Script
from sounder._specs import feedback, structure, text
from sounder._specs.interface import Interface
from sounder._specs.leaf import Leaf
from sounder._specs.lists import Collection
from sounder.errors import ConfigError

_EARLY_CHECKS, _ANSWERS_KEPT, _SENTENCES_KEPT = 256, 64, 50_000


def expert_for(teacher: Agent | Callable[..., Any], interface: Interface) -> "Expert":
    if isinstance(teacher, Agent):
        return AgentExpert(teacher, interface)
    return PlannerExpert() if searching_policy(teacher) else FunctionExpert(teacher, interface)


class Expert(ABC):
    """An expert labels the student's steps with the teacher's actions."""

    def labels(self, batch: Batch) -> np.ndarray:
        """Return an array like `batch.actions`, which is NaN where the teacher was not asked.

        Masks that depend on earlier parts become those that the teacher's own choices meet.
        """
        steps, labels, layout = batch.steps, np.full_like(batch.actions, np.nan), batch.interface.actions
        legal = batch.masks[:-1] if batch.masks.size else np.ones((steps, batch.envs, layout.logits), bool)
        given = mask_trees.next_masks(batch) if batch.interface.next_masks else legal
        self._fill(labels, batch, given)
        asked = ~np.isnan(labels[..., 0])
        for t, n in np.argwhere(asked) if batch.interface.next_masks else ():
            legal[t, n] = given[t, n].along(labels[t, n])
        if not allows(legal[asked], labels[asked], layout).all():
            raise ConfigError(
                "The teacher chose an action that the mask forbids. Give its function a parameter `mask`."
            )
        return within_bounds(labels, layout)

    @abstractmethod
    def _fill(self, labels: np.ndarray, batch: Batch, legal: np.ndarray) -> None: ...


class AgentExpert(Expert):
    """An agent's memory follows each episode, and its feedback is of what the student did."""

    def __init__(self, teacher: Agent, interface: Interface) -> None:
        self._teacher = teacher
        self._states: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        """By a batch's first environment: the agent's state, and the last rewards."""
        if problem := teacher._interface.mismatch(interface):
            raise ConfigError(f"The teacher cannot play this environment: {problem}.")

    def _fill(self, labels: np.ndarray, batch: Batch, legal: np.ndarray) -> None:
        teacher, width = self._teacher, self._teacher._architecture.feedback
        layout = batch.interface.actions
        first = (teacher.initial_state(batch.envs), np.zeros(batch.envs))
        state, rewards = self._states.setdefault(int(batch.indices[0, 0]), first)
        for t in range(batch.steps):
            state[batch.starts[t]] = 0
            if not len(envs := np.flatnonzero(batch.valid[t])):
                continue
            features = batch.features[t, envs]
            observations = batch.interface.observations.read(features, batch.pixels[t, envs])
            mask = list(legal[t, envs]) if teacher._interface.masks else None
            if mask and not batch.interface.next_masks:
                mask = list(map(layout.unpadded, mask, features))
            actions, after = teacher.act_batch(
                observations, state[envs], deterministic=True, mask=mask, reward=rewards[envs]
            )
            if width:
                taken = layout.separate(batch.actions[t, envs], layout.env_actions(batch.actions[t, envs]))
                own = teacher._interface.with_room_of(batch.interface).actions
                feedback.advance(
                    own, state[envs, -width:], np.array([*map(own.encode, taken)]), after[:, -width:]
                )
            state[envs], rewards[:] = after, batch.rewards[t]
            labels[t, envs] = [layout.encode(structure.member(actions, n)) for n in range(len(envs))]


class PlannerExpert(Expert):
    """A planner needs the state, so the worker's `TaughtSelector` has asked it, and marked its choice."""

    def _fill(self, labels: np.ndarray, batch: Batch, legal: np.ndarray) -> None:
        asked = batch.valid[:-1]
        labels[asked, 0] = batch.outputs[:-1][asked].argmax(-1)


class _Answer(NamedTuple):
    interface: Interface
    features: np.ndarray
    pixels: np.ndarray
    legal: np.ndarray
    action: np.ndarray


class FunctionExpert(Expert):
    """A function that keeps state can follow only one environment, as it does under `evaluate`.

    So where there are several, it is asked earlier questions again, to see whether it sticks to its answers.
    """

    def __init__(self, teacher: Callable[..., Any], interface: Interface) -> None:
        self._script = Script(teacher, interface.offers_masks)
        self._sentences: dict[bytes, str] = {}
        self._answers: deque[_Answer] = deque(maxlen=_ANSWERS_KEPT)
        self._rng, self._checks = np.random.default_rng(0), 0
        self._envs: set[int] = set()
        self._followed: int | None = None
        """The one environment that it is asked about, once it is known to keep state."""

    def hear(self, sentences: Iterable[str]) -> None:
        """Learn the sentences that a batch holds only as hashed words."""
        for sentence in sentences:
            key = text.hashed_words(sentence).tobytes()
            self._sentences.pop(key, None)
            self._sentences[key] = sentence
        while len(self._sentences) > _SENTENCES_KEPT:
            del self._sentences[next(iter(self._sentences))]

    def _fill(self, labels: np.ndarray, batch: Batch, legal: np.ndarray) -> None:
        indices = batch.indices[0].tolist()
        self._envs.update(indices)
        for n in (n for n, index in enumerate(indices) if self._followed in (None, index)):
            for t in np.flatnonzero(batch.valid[:-1, n]):
                if batch.starts[t, n]:
                    self._script.reset()
                rows = batch.features[t, n].copy(), batch.pixels[t, n].copy(), copy.copy(legal[t, n])
                question = batch.interface, *rows
                self._answers.append(_Answer(*question, self._ask(*question)))
                labels[t, n] = self._answers[-1].action
        if self._followed is None and len(self._envs) > 1 and self._answers and self._changes_its_mind():
            self._followed, labels[:] = min(self._envs), np.nan
            self._script.reset()
            warnings.warn(
                "The teacher keeps state or draws at random, so it follows only one of the environments. With "
                "envs=1 it teaches at every step.",
                stacklevel=1,
            )

    def _changes_its_mind(self) -> bool:
        count = len(self._answers) if self._checks < _EARLY_CHECKS else 1
        self._checks += count
        earlier = (self._answers[n] for n in self._rng.permutation(len(self._answers))[:count])
        return any(not np.allclose(self._ask(*answer[:-1]), answer.action, atol=1e-4) for answer in earlier)

    def _ask(
        self, interface: Interface, features: np.ndarray, pixels: np.ndarray, legal: np.ndarray
    ) -> np.ndarray:
        layout = interface.observations
        parts = (self._read(part, pixels if part.in_pixels else features) for part in layout.parts)
        return self._script.act(structure.assemble(layout.space, parts), legal, interface.actions, features)

    def _read(self, part: Leaf | Collection, row: np.ndarray) -> Any:
        if isinstance(part, Collection):
            return part.read(row)
        value = part.read(row)[()]
        return self._sentences.get(value.tobytes(), value) if part.text else value
