"""Functions whose source is copied into an exported NumPy module. They can use only what that module has."""

import base64
from typing import Any

import numpy as np

from sounder._specs.structure import at


def decoded(dtype: str, text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


def checked(name: str, given: Any, shape: tuple[int, ...]) -> np.ndarray:
    array = np.asarray(given)
    if array.dtype.kind not in "biuf" or not (np.abs(array) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{name} must be finite numbers, not {given!r:.80}.")
    if array.shape != shape and not array.size == np.prod(shape) == 1:
        raise ValueError(f"{name} must have the shape {tuple(map(int, shape))}, not {array.shape}.")
    return array.ravel()


def require_options(name: str, x: np.ndarray, first: np.ndarray, last: np.ndarray) -> None:
    if ((x < first) | (x > last) | (x % 1 != 0)).any():
        raise ValueError(f"{name} must be whole numbers from {first} to {last}, not {x}.")


def require_pixels(name: str, x: np.ndarray) -> None:
    if x.dtype != np.uint8 and (x.min() < 0 or x.max() > 255 or (x.max() <= 1 and (x % 1).any())):
        raise ValueError(f"{name} must be whole numbers from 0 to 255, and has {x.min()} to {x.max()}.")


def observed(name: str, observation: Any, path: tuple[Any, ...]) -> Any:
    try:
        return at(observation, path)
    except (LookupError, TypeError):
        raise ValueError(f"{name} is missing.") from None


def graph_parts(name: str, graph: Any, has_edge_space: bool) -> list[Any]:
    """The nodes, the edges and their links. One that is None has no items."""
    try:
        nodes, edges, links = (
            map(graph.get, ("nodes", "edges", "edge_links")) if hasattr(graph, "get") else graph
        )
    except (TypeError, ValueError):
        raise ValueError(f"{name} must have nodes, edges and edge_links, not {graph!r:.80}.") from None
    if not has_edge_space and edges is not None and np.size(edges):
        raise ValueError(f"{name}.edges has values, but the graph's edge_space is None.")
    return [() if part is None else part for part in (nodes, edges, links)]


def of_each_item(name: str, items: Any, path: tuple[Any, ...], stacked: bool) -> Any:
    """One part of all the items of a list. Items that are dicts may come stacked or not."""
    try:
        if len(items) and path:
            by_key = hasattr(items, "keys") or getattr(getattr(items, "dtype", None), "names", None)
            whole, items = items, at(items, path) if stacked or by_key else [at(item, path) for item in items]
            numbers_in_tuple = isinstance(items, tuple) and not all(isinstance(x, str) for x in items)
            if stacked and (numbers_in_tuple or not isinstance(whole, tuple)):
                raise ValueError(f"{name} has stack=True, so it must be an array in a tuple of all parts.")
            if not stacked and isinstance(whole, tuple) and all(isinstance(x, np.ndarray) for x in whole):
                raise ValueError(f"{name} lacks stack=True, so each item must be a tuple, and not an array.")
        return items if len(items) else []
    except (LookupError, TypeError):
        raise ValueError(f"{name} is missing, or is not in a list of items.") from None


def checked_items(name: str, items: Any, count: int, shape: tuple[int, ...]) -> np.ndarray:
    if len(items) != count:
        raise ValueError(f"{name} has {len(items)} items, but the rest of its list has {count}.")
    if np.prod(shape) == 1 and np.size(items) == count:
        items = np.reshape(items, (count, *shape))
    if count and np.shape(items)[1:] != shape:
        raise ValueError(
            f"{name} must have a row of shape {shape} for each item, not the shape {np.shape(items)}."
        )
    rows = checked(name, items, (count, *shape)) if count else np.zeros(0)
    return rows.reshape(count, int(np.prod(shape)))


def legal_options(mask: Any, options: int, optional: bool) -> np.ndarray:
    if not options and (mask is None or not len(mask)):
        return np.zeros(0)
    if mask is None and not optional:
        raise ValueError("This policy was trained with action masks. Pass mask=...")
    flags = np.ones(options) if mask is None else checked("mask", mask, (options,))
    if flags.min() < 0 or not flags.any():
        raise ValueError(f"mask must be 1 for each legal option and 0 for the rest, not {mask!r:.80}.")
    return flags


def last_reward(reward: Any, state: np.ndarray) -> np.ndarray:
    if reward is None and state[0]:
        raise ValueError("This policy was trained with feedback. Pass reward=..., or reset() it first.")
    return checked("reward", 0 if reward is None else reward, ())


def places(offset: int, *axes: int) -> np.ndarray:
    """The offset, plus each multiple of each axis's stride. An axis is a count and a stride."""
    found = np.array([offset])
    for count, stride in zip(axes[::2], axes[1::2]):  # noqa: B905  # An export may run on Python 3.9.
        found = np.add.outer(found, stride * np.arange(count)).ravel()
    if np.abs(found).max() > 2**24:
        raise ValueError("The lists are too long for this network, whose indices are float32.")
    return found.astype(np.float32)


def put_runs(runs: np.ndarray, index: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros((count, runs.shape[1]), np.float32)
    np.add.at(sums, index, runs)
    return sums


def patches(frame: np.ndarray, height: int, width: int, down: int, across: int) -> np.ndarray:
    """A row for each position of a kernel on a frame that is `[y, x, channel]`."""
    kernel = height, width, frame.shape[2]
    return np.lib.stride_tricks.sliding_window_view(frame, kernel)[::down, ::across].reshape(
        -1, np.prod(kernel)
    )
