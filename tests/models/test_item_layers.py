"""The built-in layers over lists and graphs give the same results under any padding and any order of the items."""

import numpy as np
import pytest
from gymnasium import spaces
from toy_batches import assert_close

import sounder
from sounder._agent.lowering import compare_networks
from sounder._agent.runner import Runner
from sounder._models.architecture import architecture_for
from sounder._models.heads import ActionCritics, ActionValues, Heads, Squashed
from sounder._models.network import build_network
from sounder._specs import structure
from sounder._specs.interface import Interface

ITEM = spaces.Box(-2, 2, (3,))
OBSERVED = spaces.Dict(
    clock=spaces.Box(0, 1, (2,)),
    jobs=spaces.Sequence(ITEM, stack=True),
    machines=spaces.Sequence(ITEM, stack=True),
    roads=spaces.Graph(ITEM, spaces.Box(0, 1, (1,))),
)
ACTED = spaces.Tuple([spaces.Discrete(2), sounder.Pick("jobs"), sounder.Pick("roads"), spaces.Discrete(3)])
SETUPS = {
    "attention": (sounder.Model(), Heads()),
    "pooling, with memory": (sounder.Model(attention_heads=0, memory="gru", item_size=8), Heads()),
    "a list for the critic": (sounder.Model(critic_only="machines", item_layers=1), Heads()),
    "action values": (sounder.Model(item_layers=1), Heads(ActionValues(dueling=True))),
}


def network_for(model, heads, capacities, acted=ACTED):
    described = structure.describe(OBSERVED), structure.describe(acted, "action")
    return build_network(architecture_for(Interface(*described, capacities=capacities), model, heads=heads))


def runner_for(network, compiled=True):
    """The weights are shaken, since a new policy's last layer is nearly zero."""
    weights = network.initial_weights(0)
    weights += np.random.default_rng(0).normal(0, 0.05, len(weights)).astype(np.float32)
    return Runner(network, weights, network.new_scaling(normalise=False), compiled)


def observation(rng, most):
    jobs, machines, nodes = (rng.normal(size=(rng.integers(most + 1), 3)) for _ in range(3))
    links = rng.integers(max(len(nodes), 1), size=(rng.integers(2 * len(nodes) + 1), 2))
    roads = spaces.GraphInstance(nodes, rng.random((len(links), 1)), links)
    return {"clock": rng.random(2), "jobs": jobs, "machines": machines, "roads": roads}


def shuffled(seen, rng):
    """Return it in another order, and the old place of each of its jobs and nodes."""
    nodes, edges, links = seen["roads"]
    jobs, machines, by_node, by_edge = (
        rng.permutation(len(x)) for x in (seen["jobs"], seen["machines"], nodes, edges)
    )
    roads = spaces.GraphInstance(nodes[by_node], edges[by_edge], np.argsort(by_node)[links[by_edge]])
    return (
        seen | {"jobs": seen["jobs"][jobs], "machines": seen["machines"][machines], "roads": roads},
        jobs,
        by_node,
    )


def filled(network, observations):
    batch, interface = network.blank_batch(1, len(observations)), network.architecture.interface
    for n, seen in enumerate(observations):
        interface.observations.write(seen, batch.features[0, n], batch.pixels[0, n])
    batch.masks[:], batch.valid[:], batch.starts[0] = interface.actions.present(batch.features), True, True
    return batch


def results(runner, observations, picked=0):
    """Return, for each observation, the logits of each part of its action and then its value."""
    batch, actions = filled(runner.network, observations), runner.network.architecture.interface.actions
    batch.actions[0, :, 1:3] = picked
    runner.think(batch, batch.rows[0])
    values, options = runner.value(batch, 0), np.maximum(actions.options(batch.features[0]), 1)
    return [
        [*(x[:count] for x, count in zip(np.split(row, actions.sizes.cumsum()), counts, strict=False)), value]
        for row, counts, value in zip(batch.outputs[0], options, values, strict=True)
    ]


@pytest.mark.parametrize("setup", SETUPS)
def test_padding_and_order_change_nothing(setup):
    rng = np.random.default_rng(0)
    observations = [observation(rng, most) for most in (0, 1, 1, 2, 4, 4, 6, 6)]
    tight, roomy = (
        network_for(*SETUPS[setup], capacities) for capacities in ([6, 6, 6, 12], [20, 21, 22, 50])
    )
    runner = runner_for(tight)
    alone = [results(runner, [seen])[0] for seen in observations]
    reordered = [shuffled(seen, rng) for seen in observations]
    firsts = [[order.argmin() if len(order) else 0 for order in each[1:]] for each in reordered]
    for compiled in (True, False):  # PyTorch pads all to the longest.
        together = results(
            runner_for(roomy, compiled),
            [*(each[0] for each in reordered), observation(rng, 20)],
            [*firsts, [0, 0]],
        )
        for (first, jobs, nodes, *rest), found, (_, by_job, by_node) in zip(
            alone, together, reordered, strict=False
        ):
            wanted = (
                first,
                jobs[by_job] if len(by_job) else jobs,
                nodes[by_node] if len(by_node) else nodes,
                *rest,
            )
            assert np.isfinite(np.hstack(found)).all()
            assert_close(np.hstack(found), np.hstack(wanted), setup)
    assert np.ptp(alone[-1][1]) > 0.01 and np.ptp([each[-1] for each in alone]) > 0.01  # noqa: PT018


@pytest.mark.parametrize("setup", SETUPS)
def test_the_engines_agree_on_gradients(setup):
    rng, network = np.random.default_rng(1), network_for(*SETUPS[setup], [9, 9, 9, 18])
    batch = filled(network, [observation(rng, most) for most in [0, 3, 9] * 30])
    ours = runner_for(network)
    compare_networks(ours, Runner(network, ours.engine.weights, ours.scaling, compiled=False), batch)
    gradients = network.graph.layout.views(ours.engine.gradient)
    assert all(x.any() for name, x in gradients.items() if "memory" not in name)


def test_a_pick_alone_may_have_quantiles():
    heads, rng = Heads(ActionValues(dueling=True, atoms=2)), np.random.default_rng(1)
    ours = runner_for(network := network_for(sounder.Model(item_layers=1), heads, [9, 9, 9, 18], ACTED[1]))
    batch = filled(network, [observation(rng, most) for most in (0, 3, 9)])
    compare_networks(ours, Runner(network, ours.engine.weights, ours.scaling, compiled=False), batch)


@pytest.mark.parametrize("key", ["clock", "machines", "roads"])
def test_the_ranking_of_jobs_sees_the_rest_of_the_observation(key):
    rng, runner = np.random.default_rng(3), runner_for(network_for(*SETUPS["attention"], [9, 9, 9, 18]))
    seen, other = (
        next(x for _ in range(99) if len((x := observation(rng, 9))["jobs"]) > 2) for _ in range(2)
    )
    before, after = (each[1] for each in results(runner, [seen, seen | {key: other[key]}]))
    assert np.ptp(after - before) > 1e-3


@pytest.mark.parametrize(
    ("model", "heads", "message"),
    [
        (sounder.Model(critic_only="jobs"), Heads(), "hides the list"),
        (sounder.Model(feedback=True), Heads(), "last item that was picked"),
        (sounder.Model(), Heads(ActionValues(atoms=2)), "atoms=1"),
        (sounder.Model(), Heads(Squashed(), ActionCritics()), "cannot value a Pick"),
    ],
)
def test_what_cannot_go_with_a_pick_is_refused(model, heads, message):
    with pytest.raises(sounder.ConfigError, match=message):
        network_for(model, heads, [4] * 4)
