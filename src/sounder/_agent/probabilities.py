"""What a policy thinks of the actions, in the environment's own terms."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from sounder._agent.part_by_part import LegalAfter
from sounder._agent.runner import Runner
from sounder._compiler.engines.engine import Arguments
from sounder._compiler.operations.elementwise import exp
from sounder._compiler.operations.rows import load
from sounder._data.batch import Batch
from sounder._kernels.sampling import INSIDE
from sounder._models.distributions import policy_of
from sounder._specs import structure
from sounder._specs.parts import NextMask


def probabilities(runner: Runner, batch: Batch) -> Any:
    """Return the policy at the batch's one step, on which the runner has acted greedily."""
    architecture, layout = runner.network.architecture, batch.interface.actions
    policy = policy_of(architecture, load("outputs", architecture.outputs))
    values = {"chances": exp(policy.discrete.log_probs)} if policy.discrete else {}
    values |= (
        dict(zip(("centres", "deviations"), policy.continuous.moments(), strict=True))
        if policy.continuous
        else {}
    )
    found = {name: np.zeros((1, value.width), np.float32) for name, value in values.items()}
    arguments = Arguments({**runner.arguments(batch).arrays, **found}, 1)
    runner.scorer.forward(tuple(values.items()), arguments, batch.rows[0])
    ends = layout.sizes.cumsum()
    if architecture.q_values:  # Its policy is the greedy one.
        found["chances"][:] = 0
        found["chances"][0, ends - layout.sizes + batch.actions[0, 0].astype(int)] = 1

    def part(leaf: Any, columns: slice) -> Any:
        if isinstance(leaf, spaces.Box):
            centre, half_range = layout.bounds[:2, columns]
            mean = centre + half_range * found["centres"][0, columns]
            deviation = half_range * found["deviations"][0, columns]
            return mean.reshape(leaf.shape), deviation.reshape(leaf.shape)
        chances = np.zeros((columns.stop - columns.start, layout.sizes[columns].max()), np.float32)
        for row, end, size in zip(chances, ends[columns], layout.sizes[columns], strict=True):
            row[:size] = found["chances"][0, end - size : end]
        if columns.start in layout.picks:
            return chances[0, : layout.options(batch.features[0, 0])[columns.start]]
        return chances.reshape(*leaf.shape, -1)

    return structure.assemble(layout.space, (part(*leaf) for leaf in layout.leaves))


def log_prob(runner: Runner, batch: Batch, action: Any, legal_after: LegalAfter | None) -> float:
    """Return the log probability of an action at the batch's one step, on which the runner has acted greedily."""
    architecture, layout = runner.network.architecture, batch.interface.actions
    row, choices = layout.encode(action, batch.features[0, 0]), len(layout.sizes)
    if architecture.q_values:
        return 0.0 if (row == batch.actions[0, 0]).all() else -np.inf
    if legal_after:
        later = functools.partial(legal_after, batch, 0, 0)
        batch.masks[0, 0] = NextMask(
            batch.interface.parts, batch.masks[0, 0], batch.features[0, 0], later
        ).along(row)
    if (
        batch.masks.size
        and not batch.masks[0, 0, layout.sizes.cumsum() - layout.sizes + row[:choices].astype(int)].all()
    ):
        return -np.inf
    if architecture.distribution != "gaussian":
        if (np.abs(row[choices:]) > 1 + 1e-6).any():
            return -np.inf
        row[choices:] = row[choices:].clip(-INSIDE, INSIDE)
    batch.actions[0, 0] = row
    if runner.in_parts:
        runner.think(batch, batch.rows[0])
    runner.score(batch)
    half_range = layout.bounds[1]
    return float(batch.log_probs[0, 0] - np.log(half_range[half_range > 0]).sum())
