import numpy as np
import pytest
from toy_batches import assert_close, differentiate, random_batch
from zoo import ZOO
from zoo.papers import PAPERS

from sounder import Loss, Model
from sounder._agent.lowering import lowered_network
from sounder._agent.runner import Runner
from sounder._compiler.graph import describe
from sounder._models.architecture import architecture_for
from sounder._models.network import build_network
from sounder._specs import structure
from sounder._specs.interface import Interface

COMPLEX = "linear_recurrent_unit"
CASES = ZOO | {name: case for name, case in PAPERS.items() if name != COMPLEX}


def architecture_of(case, model=None):
    interface = Interface(*map(structure.describe, (case.observation_space, case.action_space)))
    return architecture_for(
        interface, model or (case.make if case.role == "network" else Model(encoder=case.make))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_network_compiles_and_both_engines_agree_on_it(name):
    network, rng = lowered_network(architecture_of(CASES[name])), np.random.default_rng(0)
    assert network.refusal is None
    weights, scaling = network.initial_weights(0), network.new_scaling(normalise=False)
    for view in network.graph.layout.views(weights).values():
        view += 0.05 * rng.normal(size=view.shape)
    ours, theirs = (Runner(network, weights, scaling, compiled) for compiled in (True, False))
    assert ours.is_compiled
    assert not theirs.graph.compiles

    batch = random_batch(theirs, 4, 5, rng, rows=network.architecture.example_rows(25))
    for found, expected in zip(ours.predict(batch), theirs.predict(batch), strict=True):
        assert_close(found, expected)
    steps = (batch.rows[0], 4) if network.state else (batch.rows[:-1].ravel(), 1)
    sums = [differentiate(runner, batch, Loss("ratio", entropy=0.1), *steps) for runner in (ours, theirs)]
    assert sums[0] == pytest.approx(sums[1], rel=1e-3, abs=1e-3)
    assert theirs.engine.gradient.any()
    assert_close(ours.engine.gradient, theirs.engine.gradient)


def test_the_network_of_complex_numbers_is_refused():
    assert "uses complex numbers" in lowered_network(architecture_of(PAPERS[COMPLEX])).refusal


def test_the_built_in_network_written_by_hand_becomes_the_built_in_graph():
    def operations(graph):
        wanted = {name: graph.outputs[name] for name in ("outputs", "values")}
        return [(name, inputs) for name, inputs, _ in describe(wanted)["values"]]

    case = ZOO["cleanrl_mlp"]
    by_hand = lowered_network(architecture_of(case)).lowered.graph
    assert operations(by_hand) == operations(build_network(architecture_of(case, Model())).graph)
