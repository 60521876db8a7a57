"""Labels that say what each input and output of a network means, so that weights can follow their meaning."""

import re
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sounder._agent.transfer.alignment import Alignment
from sounder._envs.games import OBSERVATIONS
from sounder._models import built_in, critics, dependence, histograms
from sounder._models.architecture import Architecture
from sounder._specs import structure
from sounder._specs.leaf import Leaf
from sounder._specs.pick import Pick

IDENTITY, TAKEN, FEEDBACK = "identity", "action taken", "feedback"
"""The parts that are not of a space: which agent acts, the action that a critic values, and the last step."""


class Label(NamedTuple):
    part: str
    entry: Hashable
    option: int | None = None


def align_spaces(old: Architecture, new: Architecture) -> Alignment:
    alignment, before, after = Alignment(), old.interface, new.interface
    alignment.add("observation", before.observations.space, after.observations.space)
    alignment.add("action", before.actions.space, after.actions.space)
    if before.state and after.state:
        prefix = before.observations.state[0].path[:1]
        states = structure.build(before.state), structure.build(after.state)
        by_agent = before.central_key == after.central_key == OBSERVATIONS
        known = [name for name in after.everyone if by_agent and name in before.everyone]
        paths: list[list[structure.Path]] = [
            [(OBSERVATIONS, side.everyone.index(name)) for side in (before, after)] for name in known
        ]
        for old_path, new_path in paths or [[(), ()]]:
            parts = structure.at(states[0], old_path), structure.at(states[1], new_path)
            alignment.add("observation", *parts, ((*prefix, *old_path), (*prefix, *new_path)))
    return alignment


class Labels:
    """The labels of one network. An old network has an `alignment`, which puts them in the new one's terms.

    `seats` names the old agent that each of the agents that share this network goes on from.
    """

    def __init__(
        self, architecture: Architecture, seats: Sequence[str | None], alignment: Alignment | None = None
    ) -> None:
        self.architecture, self._seats, self._alignment = architecture, seats, alignment
        self.logits: list[Label] = []
        self.numbers: list[Label] = []
        """The labels of the continuous actions."""
        for path, leaf in structure.leaves(architecture.interface.actions.space):
            if isinstance(leaf, Pick):
                continue
            is_box = isinstance(leaf, spaces.Box)
            labels = self._entries(structure.label("action", path), leaf, one_hot=not is_box)
            (self.numbers if is_box else self.logits).extend(labels)

    @cached_property
    def inputs(self) -> list[Label]:
        """In the order of a `Scaling`."""
        leaves = self.architecture.interface.observations.leaves
        features, pixels = (
            [label for leaf in leaves if leaf.in_pixels == in_pixels for label in self.observed(leaf)]
            for in_pixels in (False, True)
        )
        return features + self._feedback + pixels

    def observed(self, leaf: Leaf) -> list[Label]:
        if leaf is self.architecture.interface.observations.identity:
            return [Label(IDENTITY, seat) for seat in self._seats]
        if leaf.image:
            return self._of_image(leaf, leaf.columns.stop - leaf.columns.start)
        return self._entries(leaf.name, leaf.space, leaf.one_hot)

    def role(self, name: str) -> str:
        """Return what a parameter is for: its name, but with an image's key, an action's part or the kind of critic."""
        architecture, heads = self.architecture, self.architecture.heads
        for kind in ("choice", "output"):
            if labels := self._of_part(kind, name):
                return f"{kind} of {'the means' if labels is self.numbers else labels[0][:2]}"
        found = re.match(r"(encoder|critic)\.images\.(\d+)", name)
        if found and not (found[1] == "encoder" and architecture.own):
            leaves = architecture.visible if found[1] == "encoder" else self._encoded_by_critic
            leaf = [leaf for leaf in leaves if leaf.image][int(found[2])]
            name = f"{found[1]}.{self._leaf_name(leaf.name)}{name[found.end() :]}"
        return f"{name} {heads.q_values, bool(heads.critics)}" if is_critic(name) else name

    def rows(self, name: str) -> list[Label] | None:
        """Return the actions that a built-in parameter has a row for, if it has."""
        layer = name.rpartition(".")[0]
        if name == "log_std" or layer == "deviation" or layer.startswith("actor.corrections."):
            return self.numbers
        if layer == "policy":
            atoms = self.architecture.heads.atoms
            if atoms > 1:
                return [
                    Label(x.part, (x.entry, n, atoms), x.option) for x in self.logits for n in range(atoms)
                ]
            return self.logits + self.numbers
        if re.fullmatch(r"critic\.q\.\d+\.value", layer):
            if self.architecture.categorical:
                return _numbered("bin", histograms.WIDTH)
            return self.logits or [Label("action", "any")]
        return self._of_part("output", name)

    def columns(self, name: str, width: int) -> list[Label] | None:
        """Return the inputs that a built-in matrix has a column for, unless it reads only the layer before it."""
        architecture, layer = self.architecture, name.removesuffix(".weight")
        if layer == name:
            return None
        if not architecture.model and layer.startswith("actor.corrections."):
            return self.numbers
        if not architecture.model and layer == dependence.CONTEXT:
            return self.logits + self._encoded(dependence.plain_leaves(architecture))
        if labels := self._of_part("choice", name):
            return labels
        if architecture.heads.critics and layer.startswith("critic."):
            return self._read_by_q_critic(layer, width)
        if not (model := architecture.model):
            return self._read_beside_own_network if layer == "critic.hidden.0" else None
        heads = ["policy", "deviation", "actor.joint", "actor.corrections.", dependence.CONTEXT]
        if built_in.has_own_critic(architecture) and not architecture.q_values:
            hidden = model.hidden if model.critic_hidden is None else model.critic_hidden
            if layer in _first_layers("critic", hidden, model.memory, ["value"]):
                return self._after_encoder(self._told + self._encoded(architecture.unseen), width)
        else:
            heads.append("value")
        if layer.startswith(_first_layers("actor", model.hidden, model.memory, heads)):
            return self._after_encoder(self._told, width)
        return None

    def _of_part(self, kind: str, name: str) -> list[Label] | None:
        """Return the options or means of the part whose "choice" a parameter embeds, or whose "output" it gives."""
        interface = self.architecture.interface
        found = re.fullmatch(rf"{re.escape(dependence.LAYERS)}\.{kind}(\d+)\.weight", name)
        if not found or interface.actions.picks:  # With those, weights are carried by their names.
            return None
        spans = interface.parts.spans[int(found[1]) :]
        return self.logits[spans[0]] if spans else self.numbers

    def _read_by_q_critic(self, layer: str, width: int) -> list[Label] | None:
        architecture = self.architecture
        model = critics.model_of(architecture, memory=False)
        tail, own = [], re.fullmatch(r"critic\.q\.\d+\.(.*)", layer)
        if own and own[1] in (("hidden.0",) if model.hidden else ("value", "joint")):
            tail = [Label(TAKEN, label) for label in self.numbers]
        elif layer != ("critic.hidden.0" if model.hidden else "critic.memory.0.input"):
            return None
        if architecture.model:
            size = (model.memory_size or 0) if own and model.memory else 0
            rest = self._told + self._encoded(architecture.unseen) + _numbered("memory", size) + tail
            return self._after_encoder(rest, width)
        read = self._read_beside_own_network
        return read + _numbered("memory", width - len(read) - len(tail)) + tail

    @property
    def _read_beside_own_network(self) -> list[Label]:
        if self.architecture.interface.observations.images:
            return self._told + self._encoded(self._encoded_by_critic)
        return self.inputs

    def _after_encoder(self, rest: list[Label], width: int) -> list[Label]:
        if self.architecture.own:
            return _numbered("encoder", width - len(rest)) + rest
        return self._encoded(self.architecture.visible) + rest

    @property
    def _encoded_by_critic(self) -> list[Leaf]:
        architecture = self.architecture
        return architecture.unseen if architecture.model else [*architecture.visible, *architecture.unseen]

    @cached_property
    def _feedback(self) -> list[Label]:
        meanings = [*self.logits, *self.numbers, "reward", "step"] if self.architecture.feedback else []
        return [Label(FEEDBACK, meaning) for meaning in meanings]

    @cached_property
    def _told(self) -> list[Label]:
        identity = self.architecture.interface.observations.identity
        return (self.observed(identity) if identity else []) + self._feedback

    def _encoded(self, leaves: Sequence[Leaf]) -> list[Label]:
        labels, model = [], critics.model_of(self.architecture, memory=False)
        for leaf in leaves:
            last = built_in.windows(model, leaf)[-1] if leaf.image else None
            labels += (
                self._of_image(leaf, last.down * last.across * last.filters) if last else self.observed(leaf)
            )
        return labels

    def _leaf_name(self, name: str) -> str:
        return (self._alignment.leaf(name) or f"the old {name}") if self._alignment else name

    def _of_image(self, leaf: Leaf, width: int) -> list[Label]:
        """They match only those of an image that is just like it."""
        name = self._leaf_name(leaf.name)
        return [Label(name, (leaf.space.shape, leaf.in_pixels, width, n)) for n in range(width)]

    def _entries(self, name: str, leaf: spaces.Space, one_hot: bool) -> list[Label]:
        entries: list[tuple[str, Hashable]] = []
        for element in np.ndindex(leaf.shape or (1,)):
            if self._alignment:
                gone = self._alignment.leaf(name) or name, ("gone", name, element)
                entries.append(self._alignment.entry(name, element) or gone)
            else:
                entries.append((name, element))
        if not one_hot:
            return [Label(*entry) for entry in entries]
        return [
            Label(*entry, option)
            for entry, size, first in zip(entries, *structure.options(leaf), strict=True)
            for option in range(first, first + size)
        ]


def is_critic(name: str) -> bool:
    return name.startswith(("critic.", "value."))


def _numbered(part: str, count: int) -> list[Label]:
    return [Label(part, (count, n)) for n in range(count)]


def _first_layers(
    trunk: str, hidden: Sequence[int] | None, memory: str | None, heads: list[str]
) -> tuple[str, ...]:
    if hidden:
        return (f"{trunk}.hidden.0",)
    return (f"{trunk}.memory.0.input",) if memory else tuple(heads)


def matches(old: Sequence[Label], new: Sequence[Label]) -> np.ndarray:
    """Return two rows: the places in each that mean the same."""
    places = {label: n for n, label in enumerate(old)}
    return np.array([(places[x], n) for n, x in enumerate(new) if x in places], int).reshape(-1, 2).T
