"""Carrying a saved agent into a new one whose spaces differ.

Each input and output has a label that says what it means. Weights and statistics follow their labels.
"""

import itertools
import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sounder._agent.policy import Policy
from sounder._envs import structure
from sounder._envs.observations import Leaf
from sounder._networks import built_in
from sounder._networks.architecture import Architecture
from sounder._networks.network import own_module
from sounder._runs.checkpoints import Saved

_KEPT_COUNT = 1024
"""Where there are new inputs, the old statistics weigh only this many steps, so that the new ones settle soon."""


class _Label(NamedTuple):
    part: str
    meaning: Hashable


_Axes = dict[int, list[_Label]]
"""The labels along some axes of a parameter."""


def _labels(root: str, path: structure.Path, leaf: spaces.Space, one_hot: bool) -> list[_Label]:
    part = structure.label(root, path)
    elements = list(np.ndindex(leaf.shape or (1,)))
    if not one_hot:
        return [_Label(part, element) for element in elements]
    return [
        _Label(part, (element, option))
        for element, size, first in zip(elements, *structure.options(leaf), strict=True)
        for option in range(first, first + size)
    ]


def _observed(leaf: Leaf) -> list[_Label]:
    if leaf.image:
        return _of_image(leaf, leaf.columns.stop - leaf.columns.start)
    return _labels("observation", leaf.path, leaf.space, leaf.one_hot)


def _of_image(leaf: Leaf, width: int) -> list[_Label]:
    """They match only those of an image that is just like it."""
    return [_Label(leaf.name, (leaf.space.shape, leaf.in_pixels, width, n)) for n in range(width)]


def _actions(architecture: Architecture) -> tuple[list[_Label], list[_Label]]:
    """Of the logits, and of the continuous numbers."""
    logits, numbers = [], []
    for path, leaf in structure.leaves(architecture.interface.actions.space):
        if isinstance(leaf, spaces.Box):
            numbers += _labels("action", path, leaf, one_hot=False)
        else:
            logits += _labels("action", path, leaf, one_hot=True)
    return logits, numbers


def _feedback(architecture: Architecture) -> list[_Label]:
    logits, numbers = _actions(architecture)
    meanings = [*logits, *numbers, "reward", "step"] if architecture.feedback else []
    return [_Label("feedback", meaning) for meaning in meanings]


def _inputs(architecture: Architecture) -> list[_Label]:
    """In the order of a `Scaling`."""
    leaves = architecture.interface.observations.leaves
    features, pixels = (
        [label for leaf in leaves if leaf.in_pixels == in_pixels for label in _observed(leaf)]
        for in_pixels in (False, True)
    )
    return features + _feedback(architecture) + pixels


def _axes(architecture: Architecture, name: str, shape: tuple[int, ...]) -> _Axes:
    """Of a built-in parameter."""
    logits, numbers = _actions(architecture)
    if name == "log_std":
        return {0: numbers}
    if architecture.model is None:
        return {}
    axes = {}
    if name in ("policy.weight", "policy.bias"):
        kind = architecture.q_values, architecture.distribution
        axes[0] = [_Label(part, (meaning, kind[0])) for part, meaning in logits]
        axes[0] += [_Label(part, (meaning, kind[1])) for part, meaning in numbers]
    if (hidden := built_in.first_layers(architecture).get(name)) is not None:
        identity = architecture.interface.observations.identity
        rest = (
            (_observed(identity) if identity else [])
            + _feedback(architecture)
            + _encoded(architecture, hidden)
        )
        own = [_Label("encoder", (shape[1] - len(rest), n)) for n in range(shape[1] - len(rest))]
        axes[1] = (own if architecture.own else _encoded(architecture, architecture.visible)) + rest
    return axes


def _encoded(architecture: Architecture, leaves: Sequence[Leaf]) -> list[_Label]:
    labels = []
    for leaf in leaves:
        last = built_in.windows(architecture.model, leaf)[-1] if architecture.model and leaf.image else None
        labels += _of_image(leaf, last.down * last.across * last.filters) if last else _observed(leaf)
    return labels


def _guessed_axes(sides: Sequence[Architecture], shapes: Sequence[tuple[int, ...]]) -> list[_Axes]:
    """In the user's module, a matrix whose width changed just as a flat space did is taken to read or write it."""
    found: list[_Axes] = [{}, {}]
    observed = [
        _inputs(side) if len(side.visible) == 1 and not side.visible[0].image else [] for side in sides
    ]
    acted = [[*logits, *numbers] for logits, numbers in map(_actions, sides)]
    for axis, labels in ((0, acted), (1, observed)):
        sizes = [shape[axis] for shape in shapes if axis < len(shape) <= 2]
        if sizes == list(map(len, labels)) and sizes[0] != sizes[1]:
            found[0][axis], found[1][axis] = labels
    return found


def _matches(old: Sequence[_Label], new: Sequence[_Label]) -> np.ndarray:
    """Two rows: the places in each that mean the same."""
    places = {label: n for n, label in enumerate(old)}
    return np.array([(places[x], n) for n, x in enumerate(new) if x in places], int).reshape(-1, 2).T


def _copy(source: np.ndarray, target: np.ndarray, old: _Axes, new: _Axes) -> bool:
    """Whether it fits. New inputs get weights of zero, so that at first they change nothing."""
    if source.ndim != target.ndim or old.keys() != new.keys():
        return False
    places = []
    for axis, (before, after) in enumerate(zip(source.shape, target.shape, strict=True)):
        if axis not in new and before != after:
            return False
        places.append(_matches(old[axis], new[axis]) if axis in new else np.tile(np.arange(after), (2, 1)))
    if not all(place.size for place in places):
        return False
    if 1 in new:
        target[places[0][1]] = 0
    target[np.ix_(*(place[1] for place in places))] = source[np.ix_(*(place[0] for place in places))]
    return True


def _role(architecture: Architecture, name: str) -> str:
    """A parameter's name, but with an image's key in place of its number."""
    if not (found := re.match(r"(encoder|critic)\.images\.(\d+)", name)) or architecture.model is None:
        return name
    seen = found[1] == "encoder"
    images = [x for x in architecture.interface.observations.images if (x in architecture.visible) == seen]
    return name if seen and architecture.own else images[int(found[2])].name + name[found.end() :]


def _carry_weights(saved: Saved, old: Architecture, policy: Policy) -> tuple[list[str], list[str]]:
    """The names of the saved parameters that were left out, and of the new ones that start afresh."""
    new, weights = policy.architecture, saved.group("weights")
    unused, fresh = {_role(old, name): name for name in weights}, []
    for name, target in policy.network.graph.layout.views(policy.weights).items():
        if earlier := unused.get(role := _role(new, name)):
            source = weights[earlier]
            axes = [_axes(old, earlier, source.shape), _axes(new, name, target.shape)]
            if new.own and name.startswith(new.own.role):
                axes = _guessed_axes((old, new), (source.shape, target.shape))
            if _copy(source, target, *axes):
                del unused[role]
                continue
        fresh.append(name)
    return list(unused.values()), fresh


def _offsets(architecture: Architecture) -> np.ndarray:
    offsets = np.zeros(architecture.features + architecture.interface.observations.pixels)
    for leaf in architecture.interface.observations.leaves:
        if leaf.offset is not None:
            offsets[leaf.columns] = leaf.offset
    return offsets


def _carry_statistics(saved: Saved, old: Architecture, policy: Policy) -> None:
    scaling, moments = policy.scaling, policy.moments
    before, after = _matches(_inputs(old), _inputs(policy.architecture))
    count = int(saved.state["agent"]["observed"])
    moments.count = count if len(after) == len(scaling.mean) else min(count, _KEPT_COUNT)
    moments.mean[:-1] = scaling.mean
    shift = _offsets(old)[before] - _offsets(policy.architecture)[after]
    scaling.mean[after] = saved.arrays["scaling/mean"][before] + shift
    scaling.scale[after] = saved.arrays["scaling/scale"][before]
    scaling.reward[:] = saved.arrays["scaling/reward"]
    before, after = np.append(before, -1), np.append(after, -1)  # The discounted reward.
    moments.mean[after] = saved.arrays["moments/mean"][before] + np.append(shift, 0)
    moments.squares[after] = saved.arrays["moments/squares"][before] * moments.count / max(count, 1)


def _only_in(side: Architecture, other: Architecture) -> list[str]:
    ours, theirs = ([*_inputs(each), *itertools.chain(*_actions(each))] for each in (side, other))
    known, counts = set(theirs), dict[str, list[int]]()
    for label in ours:
        count = counts.setdefault(label.part, [0, 0])
        count[0] += label not in known
        count[1] += 1
    return [
        part if absent == total else f"{absent} of the {total} entries of {part}"
        for part, (absent, total) in counts.items()
        if absent
    ]


def carry_buffers(saved: Saved, architecture: Architecture) -> None:
    """Those in the `state_dict` of the user's module that fit. Before it is lowered, which takes them as constants."""
    if own_module(architecture) and (own := architecture.own):
        for name, array in saved.group("buffers").items():
            if (
                name in own.state_keys.values()
                and name in own.buffers
                and own.buffers[name].shape == array.shape
            ):
                own.buffers[name] = array


def carry_over(saved: Saved, old: Architecture, policy: Policy) -> str | None:
    """Fill a new policy with what fits, and say what did not. None if nothing fits."""
    left_out, fresh = _carry_weights(saved, old, policy)
    if len(left_out) == len(saved.group("weights")):
        return None
    _carry_statistics(saved, old, policy)
    new = policy.architecture
    lists = {"Left out": _only_in(old, new) + left_out, "New": _only_in(new, old) + fresh}
    return " ".join(f"{title}: {', '.join(names) or 'nothing'}." for title, names in lists.items())
