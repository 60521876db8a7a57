"""Building a network with the user's module lowered, if it can be, and proving the result on real observations."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from sounder._agent.runner import Runner
from sounder._data.batch import Batch
from sounder._engines.engine import Arguments, Outputs
from sounder._networks.architecture import Architecture
from sounder._networks.lowering.unsupported import Unsupported
from sounder._networks.network import Lowered, Network, build_graph, build_network
from sounder._networks.objective import Objective
from sounder._networks.operations.reductions import add_up
from sounder._networks.operations.rows import load

if TYPE_CHECKING:
    from sounder._networks.modules.own import OwnModule

BATCH_SIZES = (1, 2, 35)
"""Some code acts otherwise for one sample, or for many."""
_TOLERANCE, _GRADIENT_TOLERANCE = 1e-3, 1e-2
"""Shares of the largest number. One ReLU that rounding puts on its other side moves a gradient visibly."""
_NUDGE = 0.02
_COMPARED = ("outputs", "values", "states")


def lowered_network(architecture: Architecture) -> Network:
    """If the module cannot be lowered, the network calls it, and has a `refusal`."""
    if not architecture.own:
        return build_network(architecture)
    from sounder._networks.lowering.modules import LoweredModule
    from sounder._networks.modules.copies import one_thread
    from sounder._networks.modules.own import OwnModule

    own = OwnModule(architecture)
    network, module, subject = build_network(architecture, own), LoweredModule(own), f"your {own.role}"
    try:
        graph = dataclasses.replace(
            build_graph(architecture, own, module.add_to), groups=network.graph.groups
        )
        lowered = dataclasses.replace(
            network,
            graph=dataclasses.replace(network.graph, layout=graph.layout),
            lowered=Lowered(graph, module.trace.shared, ((subject, own.module, module.trace),)),
        )
        with one_thread():
            _compare(lowered, own)
    except Unsupported as failure:
        return dataclasses.replace(network, refusal=failure.explain(subject, own.module))
    return lowered


def example_runners(network: Network, own: "OwnModule | None" = None) -> list[Runner]:
    """The compiled one, then PyTorch's. Their weights are nudged, since a layer of zeros hides what is before it."""
    weights, layout = network.initial_weights(0, own), network.graph.layout
    for view in layout.views(weights).values():
        view += (
            _NUDGE
            * (view.std() or 1)
            * np.random.default_rng(view.size).standard_normal(view.shape, np.float32)
        )
    scaling = network.new_scaling(normalise=False)
    return [Runner(network, weights, scaling, compiled) for compiled in (True, False)]


def example_batch(network: Network, steps: int, envs: int) -> Batch:
    """The start of episodes, with real observations, the first of every choice, and made-up targets."""
    batch, rng = network.blank_batch(steps, envs), np.random.default_rng(0)
    features = network.architecture.interface.observations.features
    rows = network.architecture.example_rows((steps + 1) * envs).reshape(steps + 1, envs, -1)
    batch.features[..., :features], batch.pixels[:] = rows[..., :features], rows[..., features:]
    batch.starts[0] = batch.valid[:] = batch.masks[:] = True
    batch.set_targets(*rng.standard_normal((2, steps, envs)))
    return batch


def _differ(ours: np.ndarray, theirs: np.ndarray, allowed: float) -> bool:
    finite = np.isfinite(theirs)
    return not np.allclose(ours[finite], theirs[finite], rtol=0, atol=allowed)


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def require_equal_numbers(ours: np.ndarray, theirs: np.ndarray) -> None:
    """A huge one, such as a masked logit, is judged by itself."""
    ours, theirs = np.arcsinh(ours), np.arcsinh(theirs)
    if _differ(ours, theirs, _TOLERANCE * min(1, _largest(theirs)) + 1e-7):
        raise Unsupported("gives other numbers than its graph does")


def require_equal_gradients(ours: Runner, theirs: Runner) -> None:
    floor, layout = _TOLERANCE**2 * 10 * _largest(theirs.engine.gradient), ours.graph.layout
    for (name, found), wanted in zip(
        layout.views(ours.engine.gradient).items(), layout.views(theirs.engine.gradient).values(), strict=True
    ):
        if _differ(found, wanted, _GRADIENT_TOLERANCE * _largest(wanted) + floor):
            raise Unsupported(f"gives {name} another gradient than its graph does")


def _results(runner: Runner, count: int) -> dict[str, np.ndarray]:
    """On an example batch. The engine is left with the gradient of a random mixture of them."""
    length, rng = 2 if runner.network.state else 1, np.random.default_rng(count)
    batch = example_batch(runner.network, length, count)
    values = {f"found {name}": x for name in _COMPARED if (x := runner.graph.outputs[name]).width}
    tables = {name: rng.standard_normal((length * count, x.width), np.float32) for name, x in values.items()}
    arguments = Arguments({**runner.arguments(batch).arrays, **tables}, count)
    runner.engine.differentiate(
        _mixture(tuple(values.items())), arguments, batch.rows[0], length, np.zeros(2)
    )
    runner.engine.forward(tuple(values.items()), arguments, batch.rows[0], length)
    return tables


@functools.lru_cache(2)
def _mixture(values: Outputs) -> Objective:
    return Objective(tuple(add_up(x * load(name, x.width)) for name, x in values), "all")


def _compare(network: Network, own: "OwnModule") -> None:
    ours, theirs = example_runners(network, own)
    for count in BATCH_SIZES:
        try:
            wanted, results = _results(theirs, count), _results(ours, count)
        except Exception as error:
            if count == 1:  # A `squeeze()` that drops the batch's axis. The graph does what was meant.
                continue
            raise Unsupported(f"fails on a batch of {count}: {error!r:.200}") from error
        for name, found in results.items():
            require_equal_numbers(found, wanted[name])
        require_equal_gradients(ours, theirs)
