"""Gymnasium spaces as trees: their leaves, and a form that JSON can hold."""

import copy
import string
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._specs.pick import Pick
from sounder.errors import ConfigError

Path = tuple[Any, ...]

_WAYS_ROUND = {
    "Text": "choose the characters or words with a MultiDiscrete of fixed length",
    "Sequence": "choose one item at each step, with sounder.Pick",
    "Graph": "choose one node at each step, with sounder.Pick",
    "Pick": "use a Discrete, or mark the item in its list",
    "OneOf": "use a Dict of a Discrete that says which part is in use, and all of the parts",
}


_ANY_SENTENCE = {
    "kind": "Text",
    "shortest": 0,
    "longest": 4096,
    "characters": "".join(sorted(string.ascii_letters + string.digits + string.punctuation + " ")),
}


class _NamedKey(str):
    """A key that JSON cannot hold, such as an enum's member. Only its name survives saving."""

    original: Any


def describe_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return [describe_key(part) for part in key]
    if isinstance(key, np.generic):
        key = key.item()
    if key is None or isinstance(key, str | int | float):
        return key
    named = _NamedKey(key)
    named.original = key
    return named


def build_key(described: Any) -> Any:
    if isinstance(described, list):
        return tuple(map(build_key, described))
    return getattr(described, "original", described)


def describe(space: Any, role: str = "observation", path: Path = ()) -> dict[str, Any]:
    """A space as plain data. Spaces are known by their class's name, so that the old Gym's work too."""
    kinds = [kind.__name__ for kind in type(space).__mro__]
    if "Box" in kinds:
        low, high = (_compact(np.asarray(bound)) for bound in (space.low, space.high))
        return {
            "kind": "Box",
            "shape": list(space.shape),
            "dtype": str(space.dtype),
            "low": low,
            "high": high,
        }
    if "Discrete" in kinds:
        start = int(getattr(space, "start", 0))
        return {"kind": "Discrete", "n": int(space.n), "start": start, "dtype": str(np.dtype(space.dtype))}
    if "MultiDiscrete" in kinds:
        starts = getattr(space, "start", np.zeros_like(space.nvec)).tolist()
        return {
            "kind": "MultiDiscrete",
            "nvec": space.nvec.tolist(),
            "start": starts,
            "dtype": str(space.dtype),
        }
    if "MultiBinary" in kinds:
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if "Tuple" in kinds:
        parts = [describe(part, role, (*path, n)) for n, part in enumerate(space.spaces)]
        return {"kind": "Tuple", "parts": parts}
    if "Dict" in kinds:
        pairs = [
            [describe_key(key), describe(part, role, (*path, key))] for key, part in space.spaces.items()
        ]
        return {"kind": "Dict", "parts": pairs}
    if role == "action" and isinstance(space, Pick):
        return {"kind": "Pick", "path": describe_key(space.path)}
    if role != "action" and "Sequence" in kinds:
        item = _describe_item(space.feature_space, role, path)
        return {"kind": "Sequence", "item": item, "stack": bool(getattr(space, "stack", False))}
    if role != "action" and "Graph" in kinds:
        edge = None if space.edge_space is None else _describe_item(space.edge_space, role, path)
        return {"kind": "Graph", "node": _describe_item(space.node_space, role, path), "edge": edge}
    if role == "observation" and "Text" in kinds:
        lengths = {"shortest": space.min_length, "longest": space.max_length}
        return {"kind": "Text", **lengths, "characters": "".join(sorted(space.character_set))}
    if role == "observation" and getattr(space, "dtype", None) == np.dtype(str):  # MiniGrid's mission is one.
        return dict(_ANY_SENTENCE)
    way = next(
        (_WAYS_ROUND[kind] for kind in kinds if kind in _WAYS_ROUND),
        "convert it to Box, Discrete, MultiDiscrete or MultiBinary spaces",
    )
    place = f" at {label(role, path)}" if path else ""
    if role == "observation" and len(path) == 1:
        way += "; or leave it out with gymnasium.wrappers.FilterObservation"
    raise ConfigError(f"Sounder cannot train on the {role} space {space!r}{place}. In a wrapper, {way}.")


def _describe_item(space: Any, role: str, path: Path) -> dict[str, Any]:
    described = describe(space, role, path)
    if has_kind(described, "Sequence", "Graph"):
        raise ConfigError(
            f"The items of {label(role, path)} hold lists or graphs of their own, and Sounder cannot train on nested "
            "lists. In a wrapper, pad the inner ones to a Box, or make a Graph whose edges say what belongs to what."
        )
    return described


def has_kind(description: dict[str, Any], *kinds: str) -> bool:
    """Return whether a described space is of one of these kinds, or has a part that is."""
    parts = description.get("parts", ())
    return description["kind"] in kinds or any(
        has_kind(part[1] if description["kind"] == "Dict" else part, *kinds) for part in parts
    )


def is_collection(space: Any) -> bool:
    return isinstance(space, spaces.Sequence | spaces.Graph)


def _compact(bound: np.ndarray) -> Any:
    """One number if all are equal. JSON has no infinity, so floats are written as text."""
    bound = next(bound.flat, bound.dtype.type()) if (bound.ravel() == bound.flat[:1]).all() else bound
    return (np.asarray(bound, float).astype(str) if bound.dtype.kind == "f" else bound).tolist()


def build(description: dict[str, Any]) -> spaces.Space:
    kind = description["kind"]
    if kind == "Box":
        shape, dtype = tuple(description["shape"]), np.dtype(description["dtype"])
        low, high = (
            np.broadcast_to(np.array(description[end]).astype(dtype), shape) for end in ("low", "high")
        )
        return spaces.Box(low, high, shape, dtype.type)
    if kind == "Discrete":
        # Gymnasium 1.2.0 has only int64, and no argument for it.
        typed = {} if description["dtype"] == "int64" else {"dtype": description["dtype"]}
        return spaces.Discrete(description["n"], start=description["start"], **typed)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(description["nvec"], description["dtype"], start=description["start"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(description["n"])
    if kind == "Text":
        return spaces.Text(
            description["longest"], min_length=description["shortest"], charset=description["characters"]
        )
    if kind == "Sequence":
        return spaces.Sequence(build(description["item"]), stack=description["stack"])
    if kind == "Graph":
        nodes: Any = build(description["node"])
        return spaces.Graph(nodes, description["edge"] and build(description["edge"]))
    if kind == "Pick":
        return Pick(*map(build_key, description["path"]))
    if kind == "Tuple":
        return spaces.Tuple(build(part) for part in description["parts"])
    return spaces.Dict([(build_key(key), build(part)) for key, part in description["parts"]])


def leaves(space: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def at(nested: Any, path: Path) -> Any:
    for key in path:
        try:
            nested = nested[key]
        except KeyError:  # A saved agent knows some keys only by name.
            nested = {str(other): part for other, part in nested.items()}[key]
    return nested


def flattened(space: Any, nested: Any) -> dict[Path, Any]:
    """Return the value for each leaf of the space, by its path."""
    return {path: at(nested, path) for path, _ in leaves(space)}


def member(batched: Any, n: int) -> Any:
    """The `n`th of a batch that is nested as a vector environment nests it."""
    if isinstance(batched, Mapping):
        return {key: member(part, n) for key, part in batched.items() if not str(key).startswith("_")}
    return tuple(member(part, n) for part in batched) if isinstance(batched, tuple) else batched[n]


def assemble(space: Any, values: Iterator[Any], dicts: Callable = dict, tuples: Callable = tuple) -> Any:
    """Nest one value for each leaf as the space is nested."""
    if isinstance(space, spaces.Dict):
        return dicts([(key, assemble(part, values, dicts, tuples)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return tuples([assemble(part, values, dicts, tuples) for part in space.spaces])
    return next(values)


def for_sampling(space: Any) -> Any:
    """Return a copy of an action space in which each `Pick`, which knows no length, has the first item alone."""
    parts = [part for _, part in leaves(space)]
    if any(isinstance(part, Pick) for part in parts):
        known = (spaces.Discrete(1) if isinstance(part, Pick) else part for part in parts)
        space = assemble(space, known, spaces.Dict, spaces.Tuple)
    return copy.deepcopy(space)


def options(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """The number of options and the first option of each element of a discrete leaf."""
    if isinstance(leaf, spaces.MultiBinary):
        return np.full(leaf.shape, 2).ravel(), np.zeros(leaf.shape, np.int64).ravel()
    sizes = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.ravel(sizes).astype(np.int64), np.ravel(leaf.start).astype(np.int64)


def label(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


class Malformed(Exception):
    """Data that does not fit its space. The catcher says where it came from."""
