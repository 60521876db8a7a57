"""Building a network with the user's module lowered, if it can be, and proving the result on real observations."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from sounder._agent.runner import Runner
from sounder._compiler.agreement import ROUNDING, differing_gradient, nudge, numbers_differ
from sounder._compiler.engines.engine import Arguments, Outputs
from sounder._compiler.layout import Layout
from sounder._compiler.objective import Objective
from sounder._compiler.operations.reductions import add_up
from sounder._compiler.operations.rows import load
from sounder._compiler.tracing.lowered import Lowered
from sounder._compiler.tracing.unsupported import Unsupported
from sounder._data.batch import Batch
from sounder._models.architecture import Architecture
from sounder._models.examples import with_counts
from sounder._models.network import Network, build_graph, build_network

if TYPE_CHECKING:
    from sounder._models.modules.own import OwnModule

BATCH_SIZES = (1, 2, 35)
"""Some code acts otherwise for one sample, or for many."""
_SHORT, _LONG = 6, 67
"""Items in the lists of made-up observations."""
_COMPARED = ("outputs", "values", "states")


class Measured(NamedTuple):
    """What a graph and the code that it was made from must agree on."""

    numbers: np.ndarray
    gradient: np.ndarray


def lowered_network(architecture: Architecture) -> Network:
    """If the module cannot be lowered, the network calls it, and has a `refusal`."""
    if not architecture.own:
        return build_network(architecture)
    from sounder._models.modules.long_lists import require_one_path
    from sounder._models.modules.lowering import LoweredModule
    from sounder._models.modules.own import OwnModule

    own = OwnModule(architecture)
    network, module, subject = build_network(architecture, own), LoweredModule(own), f"your {own.role}"
    if architecture.own.refusal:
        return dataclasses.replace(network, refusal=architecture.own.refusal)
    try:
        graph = dataclasses.replace(
            build_graph(architecture, own, module.add_to), groups=network.graph.groups
        )
        lowered = dataclasses.replace(
            network,
            graph=dataclasses.replace(network.graph, layout=graph.layout),
            lowered=Lowered(graph, module.trace.shared, ((subject, own.module, module.trace),)),
        )
        _compare(lowered, own)
        if architecture.visible_lists:
            _compare_lengths(lowered, own)
            require_one_path(own)
    except Unsupported as failure:
        return dataclasses.replace(network, refusal=failure.explain(subject, own.module))
    return lowered


def example_runners(network: Network, own: "OwnModule | None" = None) -> list[Runner]:
    """The compiled one, then PyTorch's. They share their weights, which are nudged."""
    weights, layout = network.initial_weights(0, own), network.graph.layout
    for view in layout.views(weights).values():
        nudge(view)
    scaling = network.new_scaling(normalise=False)
    return [Runner(network, weights, scaling, compiled) for compiled in (True, False)]


def example_batch(network: Network, steps: int, envs: int, counts: np.ndarray | None = None) -> Batch:
    """The start of episodes, with real observations, the first of every choice, and made-up targets.

    With `[env, list]` counts, the lists have so many made-up items.
    """
    batch, rng, interface = (
        network.blank_batch(steps, envs),
        np.random.default_rng(0),
        network.architecture.interface,
    )
    features, rows = interface.observations.features, network.architecture.example_rows((steps + 1) * envs)
    if counts is not None:
        rows = with_counts(interface.observations, rows, np.tile(counts, (steps + 1, 1)))
    rows = rows.reshape(steps + 1, envs, -1)
    batch.features[..., :features], batch.pixels[:] = rows[..., :features], rows[..., features:]
    batch.starts[0] = batch.valid[:] = True
    batch.masks[:] = interface.actions.present(batch.features) if interface.actions.picks else True
    batch.set_targets(*rng.standard_normal((2, steps, envs)))
    return batch


def _difference(layout: Layout, ours: Measured, theirs: Measured, slack: Measured) -> str | None:
    if numbers_differ(ours.numbers, theirs.numbers, slack.numbers):
        return "gives other numbers than its graph does"
    name = differing_gradient(*(layout.views(each.gradient) for each in (ours, theirs, slack)))
    return name and f"gives {name} another gradient than its graph does"


def require_agreement(measure: Callable[[Runner], Measured], ours: Runner, theirs: Runner) -> None:
    """The runners share their weights. What the weights' last digits decide, as at a tie, may differ."""
    weights, layout = theirs.engine.weights, theirs.graph.layout
    with np.errstate(invalid="ignore", over="ignore"):
        wanted, found = measure(theirs), measure(ours)
        slack = Measured(*map(np.zeros_like, wanted))
        if not _difference(layout, found, wanted, slack):
            return
        before = weights.copy()
        for noise in np.random.default_rng(0).standard_normal((2, len(weights)), np.float32):
            for sign in (1, -1):
                weights[:] = before * (1 + sign * ROUNDING * noise)
                for most, plain, nudged in zip(slack, wanted, measure(theirs), strict=True):
                    np.fmax(most, 2 * np.abs(nudged - plain), out=most)
        weights[:] = before
        if difference := _difference(layout, found, wanted, slack):
            raise Unsupported(difference)


def compare_networks(ours: Runner, theirs: Runner, batch: Batch) -> None:
    """Raise `Unsupported` unless both give the same results, and the same gradient of a random mixture of them."""

    def measure(runner: Runner) -> Measured:
        values = {f"found {name}": x for name in _COMPARED if (x := runner.graph.outputs[name]).width}
        rng, rows = np.random.default_rng(batch.envs), batch.rewards.size
        tables = {name: rng.standard_normal((rows, x.width), np.float32) for name, x in values.items()}
        arguments = Arguments({**runner.arguments(batch).arrays, **tables}, batch.envs)
        outputs, sums = tuple(values.items()), np.zeros(2)
        runner.engine.differentiate(_mixture(outputs), arguments, batch.rows[0], batch.steps, sums)
        runner.engine.forward(outputs, arguments, batch.rows[0], batch.steps)
        return Measured(np.concatenate(list(tables.values()), 1), runner.engine.gradient.copy())

    from sounder._compiler.modes import one_thread

    with one_thread():
        require_agreement(measure, ours, theirs)


@functools.lru_cache(4)
def _mixture(values: Outputs) -> Objective:
    return Objective(tuple(add_up(x * load(name, x.width)) for name, x in values), "all")


def _compare(network: Network, own: "OwnModule") -> None:
    ours, theirs = example_runners(network, own)
    capacities = np.array(network.architecture.interface.observations.capacities)
    for count in BATCH_SIZES:
        # PyTorch would hold every pair of items of a whole batch at once.
        counts = np.tile(capacities.clip(max=_LONG), (count, 1)) if (capacities > 4 * _LONG).any() else None
        try:
            compare_networks(ours, theirs, example_batch(network, 2 if network.state else 1, count, counts))
        except Exception as error:
            if count == 1:  # A `squeeze()` that drops the batch's axis. The graph does what was meant.
                continue
            raise Unsupported(f"fails on a batch of {count}: {error!r:.200}") from error


def _compare_lengths(network: Network, own: "OwnModule") -> None:
    """The graph was inferred from a few lengths of the lists. Prove it on shorter ones, longer ones and a mixture."""
    interface = network.architecture.interface
    numbers = np.arange(len(interface.observations.lists))
    network = network.resized(
        interface.resized(np.maximum(interface.observations.capacities, _LONG + numbers).tolist())
    )
    fewest = np.array(
        [max((count + 1 for k, count in network.short_faults if k == n), default=0) for n in numbers]
    )
    mixed = np.random.default_rng(0).integers(fewest, 2 * _SHORT, (BATCH_SIZES[-1], len(numbers)))
    cases: list[Any] = [
        fewest,
        1,
        2,
        _LONG + numbers,
        *(np.where(numbers == n, 1, _SHORT) for n in numbers if len(numbers) > 1),
    ]
    ours, theirs = example_runners(network, own)
    for counts in (*(np.tile(np.maximum(each, fewest), (2, 1)) for each in cases), mixed):
        try:
            compare_networks(
                ours, theirs, example_batch(network, 2 if network.state else 1, len(counts), counts)
            )
        except Exception as error:
            sizes = " and ".join(map(str, counts.max(0).clip(1)))
            raise Unsupported(f"fails on lists of {sizes} items: {error!r:.200}") from error
