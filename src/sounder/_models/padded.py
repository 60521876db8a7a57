"""The forms in which the user's module is given lists and graphs."""

from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class PaddedList(NamedTuple):
    """A batch of lists, padded with zeros to one size, which is at least 1 and differs from call to call.

    `values` is `[batch, size, ...]`, nested as an item is. `present` is boolean `[batch, size]`. Items come first.
    """

    values: Any
    present: "Tensor"


class PaddedGraph(NamedTuple):
    """A batch of graphs. `edges.values` is None if the space has no `edge_space`.

    `links` is int64 `[batch, edge, 2]`: the places among the nodes of each edge's source and target. An absent edge
    leads from node 0 to node 0.
    """

    nodes: PaddedList
    edges: PaddedList
    links: "Tensor"
