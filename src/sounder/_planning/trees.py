"""The trees of a search, as a kernel that knows neither the environment nor the network.

The root is Gumbel's, with sequential halving and completed Q-values (Danihelka et al. 2022). Below it, PUCT chooses.

A node holds no state. Each simulation plays from a new copy of the root, so chance is drawn anew each time, and a node
is known by the move that led to it and, after chance, by what its player then sees. Every player has a return of its
own, which `gamma` discounts at that player's moves, as in training. A network values only the turns of the player that
it is shown to, so past the tree the policy plays on until everyone who moved in it has had a turn again.

`proceed` works on one tree until it needs something, and returns a request. The caller answers it, and calls again.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import boolean, float64, int64, uint8

from sounder._kernels.jit import (
    DOUBLES,
    FLAG_ROWS,
    FLAGS,
    INDEX_ROWS,
    INDICES,
    MATRIX,
    VECTOR,
    inlined,
    kernel,
    record_type,
)
from sounder._kernels.views import address, bytes_at, integers_at

RESTART, MOVE, SHOW, EVALUATE, FINISHED, STUCK = range(6)
"""The requests. `RESTART`: copy the root's state. `MOVE`: take the `ACTION`, and write `rewards`, `TURN`, `STATUS` and
`CHANCY`. `SHOW`: write what the player who is `ASKED` sees into the tree's row, or set `ABSENT`. `EVALUATE`: run the
network on that row. After `FINISHED`, `ACTION` is the choice. `STUCK` says that a mask allowed nothing."""
GOING, OVER, CUT = range(3)
"""The values of `STATUS`."""
REQUEST, TURN, STATUS, CHANCY, ACTION, ASKED, ABSENT, BUDGET, DONE, NODES = range(10)
_DEPTH, _BEYOND, _KEY, _RIVALS, _SHARE = range(10, 15)
"""The columns of `trees`. `_BEYOND` says that a simulation has left the tree. `_RIVALS` counts the root's
actions that are still in the race, and `_SHARE` is the simulations for each round of it."""
_NODE_KEY, _SIBLING, _NODE_VISITS, _LEGAL = range(4)
PRIOR, VISITS, _CHILD, MEANS = range(4)
"""The columns of `edges`. An illegal action has no prior. `MEANS` is the first of one for each player."""
_UNVALUED, _LAST_EDGE, _FIRST_NODE = range(3)
NOISE, SCORE, _QUOTA = range(3)
"""The columns of `root`. `SCORE` is the improved policy's logit. An action out of the race has a quota of -1."""
TREE_FIELDS, NODE_FIELDS, SEAT_FIELDS, ROOT_FIELDS = 15, 4, 3, 3
NO_COLUMN, NO_NETWORK = -1, -2
LONGEST = 128
"""The most moves in one simulation."""
PER_VALUE, OFFSET, PER_LOGIT, TRUST = range(4)
"""The `units`: what turns the network's values into the environment's and its outputs into logits, and c_scale."""
_MOST_RIVALS, _FIRST_VISITS = 16, 50
"""The paper's m and c_visit. Its values range from 0 to 1, and here they are measured by their spread."""
_LEGS_OF_THE_FINAL = 4
_DOUBT = 0.35
"""Below the root the priors share so much more, so that a move which the policy overlooks is soon tried."""
_ROUNDING = 1e-6
_CURIOSITY, _UNIFORM, _RECENCY = 1.25, 0.02, 2
"""PUCT's constant; the uniform share of a prior; and the power of its number that a sample weighs without chance."""


class Forest(NamedTuple):
    """Tree `n` has row `n` of the network's tables, and an equal share of the `nodes` and their `edges`.

    `path` has each move's edge, or -1, and its player, and `gains` has its rewards. `spreads` has the most that two of
    a player's moves from one node have differed in value. `identities` has the column that tells the network that it is
    that player, or `NO_COLUMN`, or `NO_NETWORK` for a player that it has not learnt to be. While the one flag of
    `zero_sum` is set, one value serves both players. If something is `hidden`, each player has a tree of its own.
    """

    trees: np.ndarray
    nodes: np.ndarray
    estimates: np.ndarray
    edges: np.ndarray
    root: np.ndarray
    seats: np.ndarray
    spreads: np.ndarray
    path: np.ndarray
    gains: np.ndarray
    rewards: np.ndarray
    features: np.ndarray
    pixels: np.ndarray
    masks: np.ndarray
    outputs: np.ndarray
    values: np.ndarray
    identities: np.ndarray
    units: np.ndarray
    zero_sum: np.ndarray
    hidden: bool
    has_chance: bool
    gamma: float


FOREST = record_type(
    Forest,
    *(INDEX_ROWS, INDEX_ROWS, VECTOR, MATRIX, float64[:, :, ::1], int64[:, :, ::1], float64[:, ::1]),
    *(int64[:, :, ::1], float64[:, :, ::1], float64[:, ::1]),
    *(MATRIX, uint8[:, ::1], FLAG_ROWS, MATRIX, VECTOR),
    *(INDICES, DOUBLES, FLAGS, boolean, boolean, float64),
)


@inlined
def _mixed(key: int, number: int) -> int:
    key = (key ^ number) * 0x5851F42D4C957F2D
    return key ^ (key >> 29)


@inlined
def _digest(key: int, at: int, size: int) -> int:
    for k in range(size // 8):
        key = _mixed(key, integers_at(at, 0)[k])
    for k in range(size // 8 * 8, size):
        key = _mixed(key, bytes_at(at, 0)[k])
    return key


@inlined
def _completion(edges: np.ndarray, first: int, options: int, player: int, estimate: float) -> float:
    """Return the value that stands in for the actions that are untried. The network's `estimate` may be NaN."""
    visits = weight = total = 0.0
    for edge in range(first, first + options):
        if edges[edge, VISITS]:
            visits += edges[edge, VISITS]
            weight += edges[edge, PRIOR]
            total += edges[edge, PRIOR] * edges[edge, MEANS + player]
    if not abs(estimate) < np.inf:
        return total / weight if visits else 0.0
    return (estimate + visits * total / weight) / (1 + visits) if visits else estimate


@inlined
def _per_spread(spreads: np.ndarray, n: int, player: int) -> float:
    return 1 / spreads[n, player] if spreads[n, player] else 0.0


@inlined
def _keep_best(forest: Forest, n: int, node: int, count: int, quota: int) -> int:
    """Score the root's actions, and leave the best `count` in the race with this quota. Return the very best.

    One that has dropped out may return while there is a budget, in case those that stayed have since been refuted.
    """
    edges, root, options, player = forest.edges, forest.root, forest.root.shape[1], forest.path[n, 0, 1]
    first, most = node * options, 0.0
    untried = _completion(edges, first, options, player, forest.estimates[node])
    for action in range(options):
        most = max(most, edges[first + action, VISITS])
    weight = (_FIRST_VISITS + most) * forest.units[TRUST] * _per_spread(forest.spreads, n, player)
    for action in range(options):
        prior = edges[first + action, PRIOR]
        if prior:
            value = edges[first + action, MEANS + player] if edges[first + action, VISITS] else untried
            root[n, action, SCORE] = math.log(prior) + weight * (value - untried)
        may_return = edges[first + action, VISITS] > 0 and forest.trees[n, DONE] < forest.trees[n, BUDGET]
        root[n, action, _QUOTA] = 0 if may_return else min(root[n, action, _QUOTA], 0)
    winner = -1
    for _ in range(count):
        best, highest = -1, 0.0
        for action in range(options):
            score = root[n, action, SCORE] + root[n, action, NOISE]
            if root[n, action, _QUOTA] == 0 and (best < 0 or score > highest):
                best, highest = action, score
        root[n, best, _QUOTA] = quota
        winner = best if winner < 0 else winner
    for action in range(options):
        root[n, action, _QUOTA] = root[n, action, _QUOTA] or -1
    return winner


@inlined
def _race(forest: Forest, n: int, node: int) -> int:
    """Return the root's action for the next simulation, by sequential halving, or the winner if the budget is spent."""
    tree, root, options = forest.trees[n], forest.root, forest.root.shape[1]
    left = tree[BUDGET] - tree[DONE]
    while True:
        chosen = 0
        for action in range(options):
            if root[n, action, _QUOTA] > root[n, chosen, _QUOTA]:
                chosen = action
        if tree[_RIVALS] and left > 0 and root[n, chosen, _QUOTA] > 0:
            root[n, chosen, _QUOTA] -= 1
            return chosen
        if tree[_RIVALS]:
            tree[_RIVALS] = max((tree[_RIVALS] + 1) // 2, min(tree[_RIVALS], 2))
        else:
            for action in range(options):
                legal = forest.edges[node * options + action, PRIOR] > 0
                root[n, action, _QUOTA] = 0 if legal else -1
                tree[_RIVALS] += legal
            tree[_RIVALS] = min(tree[_RIVALS], _MOST_RIVALS, max(left // 2, 2))
            tree[_SHARE] = left // max(1, math.ceil(math.log2(tree[_RIVALS]) - 1e-9))
        quota = tree[_SHARE] // tree[_RIVALS] // (_LEGS_OF_THE_FINAL if tree[_RIVALS] == 2 else 1)
        best = _keep_best(forest, n, node, tree[_RIVALS], max(1, quota))
        if left <= 0:
            tree[_RIVALS] = 0  # A larger budget would begin a new race.
            return best


@inlined
def _select(forest: Forest, n: int, node: int, player: int) -> int:
    edges, options = forest.edges, forest.root.shape[1]
    first, scale = node * options, _per_spread(forest.spreads, n, player)
    untried = _completion(edges, first, options, player, forest.estimates[node])
    doubt = _DOUBT / forest.nodes[node, _LEGAL]
    curiosity, best, highest = _CURIOSITY * math.sqrt(1 + forest.nodes[node, _NODE_VISITS]), -1, 0.0
    for action in range(options):
        prior = edges[first + action, PRIOR]
        if prior:
            visits = edges[first + action, VISITS]
            value = edges[first + action, MEANS + player] if visits else untried
            score = scale * (value - untried) + curiosity * (prior + doubt) / (1 + visits)
            if best < 0 or score > highest:
                best, highest = action, score
    return best


@inlined
def _favourite(forest: Forest, n: int, by_network: bool) -> int:
    """Return the legal action that the network likes best, or else any legal one. With none, return -1."""
    best, highest, masked = -1, 0.0, forest.masks.shape[1] > 0
    for action in range(forest.root.shape[1]):
        if not masked or forest.masks[n, action]:
            salt = forest.trees[n, DONE] * LONGEST + forest.trees[n, _DEPTH]
            score = forest.outputs[n, action] if by_network else _mixed(_mixed(1, salt), action) & 0xFFFFF
            if best < 0 or score > highest:
                best, highest = action, score
    return best


@inlined
def _expand(forest: Forest, n: int, node: int, best: int, by_network: bool) -> None:
    """Give a node its priors. A little of each is uniform, so that search can overrule a policy that is sure."""
    edges, options, masked = forest.edges, forest.root.shape[1], forest.masks.shape[1] > 0
    first, total, count = node * options, 0.0, 0
    for action in range(options):
        for column in range(edges.shape[1]):
            edges[first + action, column] = 0
        if not masked or forest.masks[n, action]:
            logit = (
                forest.units[PER_LOGIT] * (forest.outputs[n, action] - forest.outputs[n, best])
                if by_network
                else 0.0
            )
            edges[first + action, PRIOR] = weight = math.exp(max(logit, -30.0))
            total, count = total + weight, count + 1
    forest.nodes[node, _LEGAL] = count
    for edge in range(first, first + options):
        if edges[edge, PRIOR]:
            edges[edge, PRIOR] = (1 - _UNIFORM) * edges[edge, PRIOR] / total + _UNIFORM / count


@inlined
def _back_up(forest: Forest, n: int) -> None:
    """Add a simulation's returns to the means along its path.

    A move that was only tried says nothing of the moves before it, so those get the means of the best move instead.
    Under chance the highest mean is partly luck, and the best move is the one that is tried most.
    """
    edges, options, returns = forest.edges, forest.root.shape[1], forest.rewards[n]
    recency = 0 if forest.has_chance else _RECENCY
    for player in range(len(returns)):
        returns[player] = 0
    for depth in range(forest.trees[n, _DEPTH] - 1, -1, -1):
        edge, mover = forest.path[n, depth, 0], forest.path[n, depth, 1]
        for player in range(len(returns)):
            returns[player] += forest.gains[n, depth, player]
        if edge >= 0:
            node, own = edge // options, MEANS + mover
            forest.nodes[node, _NODE_VISITS] += 1
            edges[edge, VISITS] += 1
            step = (1 + recency) / (edges[edge, VISITS] + recency)
            for player in range(len(returns)):
                edges[edge, MEANS + player] += (returns[player] - edges[edge, MEANS + player]) * step
            best, by = edge, VISITS if forest.has_chance else own
            spread = 0.0
            for other in range(node * options, (node + 1) * options):
                if edges[other, VISITS]:
                    best = other if edges[other, by] > edges[best, by] else best
                    spread = max(spread, abs(edges[other, own] - edges[edge, own]))
            if spread > _ROUNDING * abs(edges[edge, own]):
                forest.spreads[n, mover] = max(forest.spreads[n, mover], spread)
            if not forest.hidden and (best != edge or not forest.has_chance):
                for player in range(len(returns)):
                    returns[player] = edges[best, MEANS + player]
        returns[mover] *= forest.gamma
    forest.trees[n, DONE] += 1


@inlined
def _note_rewards(forest: Forest, n: int) -> None:
    """Keep the last move's rewards, but not those of a player whose future the network has already valued."""
    tree, total, size = forest.trees[n], 0.0, 0.0
    for player in range(forest.rewards.shape[1]):
        reward = forest.rewards[n, player]
        counts = not tree[_BEYOND] or forest.seats[n, player, _UNVALUED]
        forest.gains[n, tree[_DEPTH] - 1, player] = reward if counts else 0.0
        total, size = total + reward, size + abs(reward)
    if abs(total) > 1e-6 * size:
        forest.zero_sum[0] = False


@inlined
def _credit(forest: Forest, n: int, asked: int, value: float) -> None:
    """End a player's return with the value of what it has been shown."""
    for player in range(forest.rewards.shape[1]):
        if forest.seats[n, player, _UNVALUED] and (player == asked or forest.zero_sum[0]):
            forest.seats[n, player, _UNVALUED] = False
            forest.gains[n, forest.trees[n, _DEPTH] - 1, player] += forest.gamma * (
                value if player == asked else -value
            )


@inlined
def _unvalued(forest: Forest, n: int) -> int:
    """Return a player whose return still lacks a value that the network could give, or else -1."""
    for player in range(forest.rewards.shape[1]):
        if forest.seats[n, player, _UNVALUED] and forest.identities[player] != NO_NETWORK:
            return player
    return -1


@inlined
def _parent(forest: Forest, n: int) -> int:
    """Return the edge among whose children the present node is, or -1 at a player's first turn in its own tree."""
    tree = forest.trees[n]
    return forest.seats[n, tree[TURN], _LAST_EDGE] if forest.hidden else forest.path[n, tree[_DEPTH] - 1, 0]


@kernel((FOREST, int64), ahead=False)
def proceed(forest: Forest, n: int) -> int:
    """Go on with a tree whose last request has been answered, and return its next.

    A new tree is all zeros but for its `BUDGET`, its `TURN`, the same as `ASKED`, and an `EVALUATE` that is answered.
    """
    tree, nodes, seats, options = forest.trees[n], forest.nodes, forest.seats, forest.root.shape[1]
    room, players = len(nodes) // len(forest.trees), forest.rewards.shape[1]
    origin, answered, turn, asked = n * room, tree[REQUEST], tree[TURN], tree[ASKED]
    stopped = tree[STATUS] == CUT or tree[_DEPTH] == LONGEST
    by_network = forest.identities[asked] != NO_NETWORK
    request, node, action = -1, -1, -1

    if answered == RESTART:
        node, turn, action = origin, forest.path[n, 0, 1], tree[ACTION]
    elif answered == MOVE:
        _note_rewards(forest, n)
        tree[_KEY], tree[ASKED] = 0, turn
        if tree[STATUS] != OVER:
            request = SHOW
    elif answered == SHOW:
        if tree[CHANCY] and not tree[_BEYOND]:
            key = _digest(1 + turn, address(forest.masks[n]), forest.masks.shape[1])
            key = _digest(key, address(forest.pixels[n]), forest.pixels.shape[1])
            for player in range(players):
                if forest.identities[player] >= 0:
                    forest.features[n, forest.identities[player]] = 0
            tree[_KEY] = _digest(key, address(forest.features[n]), 4 * forest.features.shape[1])
        if by_network and not tree[ABSENT]:
            request = EVALUATE

    # Look for the node that the simulation has come to. Without chance, that takes no observation.
    may_be_known = not tree[_BEYOND] and tree[STATUS] == GOING and not stopped
    if may_be_known and answered == (SHOW if tree[CHANCY] else MOVE):
        parent = _parent(forest, n)
        child = seats[n, turn, _FIRST_NODE] if parent < 0 else int(forest.edges[parent, _CHILD])
        while child and nodes[origin + child, _NODE_KEY] != tree[_KEY]:
            child = nodes[origin + child, _SIBLING]
        if child:
            node = origin + child
            action = _select(forest, n, node, turn)

    # At a leaf, add a node, and find every value that the simulation needs.
    if action < 0 and request < 0 and SHOW <= answered <= EVALUATE:
        value = (
            forest.values[n] * forest.units[PER_VALUE] + forest.units[OFFSET] if answered == EVALUATE else 0.0
        )
        best = -1 if stopped else _favourite(forest, n, by_network)
        if best < 0 and not stopped:
            tree[REQUEST] = STUCK
            return STUCK
        if not tree[NODES]:
            forest.path[n, 0, 1] = turn
            for player in range(players):
                seats[n, player, _FIRST_NODE] = seats[n, player, _UNVALUED] = 0
                forest.spreads[n, player] = 0
        if not tree[NODES] or (may_be_known and tree[NODES] < room):
            new = origin + tree[NODES]
            _expand(forest, n, new, best, by_network)
            forest.estimates[new] = value if by_network else np.nan
            nodes[new, _NODE_KEY], nodes[new, _NODE_VISITS] = tree[_KEY], 0
            parent = _parent(forest, n) if tree[NODES] else -1
            if parent >= 0:
                nodes[new, _SIBLING], forest.edges[parent, _CHILD] = forest.edges[parent, _CHILD], tree[NODES]
            elif tree[NODES]:
                nodes[new, _SIBLING], seats[n, turn, _FIRST_NODE] = seats[n, turn, _FIRST_NODE], tree[NODES]
            tree[NODES] += 1
        tree[_BEYOND] = True
        if by_network:
            _credit(forest, n, asked, value)
        waiting = _unvalued(forest, n)
        if waiting >= 0:
            if stopped:  # As at a time limit in training, a player is valued although it is not to move.
                request, tree[ASKED] = SHOW, waiting
            else:
                action = best

    if action >= 0:
        edge = node * options + action if node >= 0 else -1
        forest.path[n, tree[_DEPTH], 0], forest.path[n, tree[_DEPTH], 1] = edge, turn
        if node >= 0:
            seats[n, turn, _UNVALUED], seats[n, turn, _LAST_EDGE] = True, edge
        request, tree[ACTION] = MOVE, action
        tree[_DEPTH] += 1
    elif request == EVALUATE:
        for player in range(players):
            if forest.identities[player] >= 0:
                forest.features[n, forest.identities[player]] = player == asked
    elif request < 0:
        if tree[_DEPTH]:
            _back_up(forest, n)
        tree[ACTION] = _race(forest, n, origin)
        request = RESTART if tree[DONE] < tree[BUDGET] else FINISHED
        tree[_DEPTH], tree[_BEYOND], tree[STATUS], tree[CHANCY] = 0, False, GOING, forest.hidden
        for player in range(players):
            seats[n, player, _UNVALUED], seats[n, player, _LAST_EDGE] = False, -1
    tree[REQUEST], tree[ABSENT] = request, False
    return request
