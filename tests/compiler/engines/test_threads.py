"""How the compiled engine splits a minibatch, and that threads have no part in the result."""

import itertools
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box
from toy_batches import assert_close, built, network_for, random_batch, random_scaling, random_weights

import sounder
from sounder._agent.runner import Runner
from sounder._compiler.engines.compiled import engine, program, threads
from sounder._compiler.engines.optimizer import Optimizer, Rule, optimizer_fields
from sounder._workers.block import Block

MODELS = {
    "two towers": (Box(-9, 9, (5,)), {"hidden": (33, 17)}),
    "memory": (Box(-9, 9, (5,)), {"hidden": (9,), "memory": "gru", "memory_size": 7}),
    "one trunk": (Box(0, 255, (2, 9, 9), np.uint8), {"hidden": (20,)}),
}


@pytest.fixture
def calls(monkeypatch):
    """The threads and the tasks of each call of the kernel. Here no work is too small to be shared."""
    run, calls = threads.Threads.run, []

    def recorded(self, count, steps_taken, tasks, *rest):
        calls.append((count, len(tasks)))
        return run(self, count, steps_taken, tasks, *rest)

    monkeypatch.setattr(threads.Threads, "run", recorded)
    monkeypatch.setattr(engine, "_WORTH_WAKING", 0)
    return calls


def trained(model, cores, usable, monkeypatch, returns=0):
    """Weights, moments, statistics and predictions after three minibatches that are split for `cores`."""
    monkeypatch.setattr(threads, "usable_cores", lambda: usable)
    monkeypatch.setattr(program, "_SHARD_COST", 1)
    rng, (observed, settings) = np.random.default_rng(0), MODELS[model]
    network = network_for(observed, continuous=2, **settings)
    arrays, totals = Block(optimizer_fields(network.graph.layout.size)).arrays, np.zeros(3)
    arrays["weights"][:], scaling = random_weights(network, rng), random_scaling(network, rng)
    batch = random_batch(Runner(network, arrays["weights"], scaling), 6, 67, rng)
    batch.returns += returns
    runner = Runner(network, arrays["weights"], scaling, cores=cores)
    runner.engine.optimizer = Optimizer(network.graph, arrays, Rule("adam", 1e-3, 0.5, 0.1), totals)
    objective, names = built(runner, batch, sounder.Loss("ratio", entropy=0.1))
    rows, length = (batch.rows[0], 6) if network.state else (batch.rows[:-1].ravel(), 1)
    edges, sums = np.arange(4) * len(rows) // 3, np.zeros(2 + len(names))
    runner.engine.train(objective, runner.arguments(batch), rng.permutation(rows), edges, length, sums, 1e-3)
    return [*arrays.values(), sums, totals, *runner.predict(batch)]


@pytest.mark.parametrize("model", MODELS)
def test_the_result_is_the_same_to_the_bit_on_any_number_of_threads(model, calls, monkeypatch):
    alone = trained(model, 6, 1, monkeypatch)
    for usable in (2, 3, 6):
        calls.clear()
        for found, expected in zip(trained(model, 6, usable, monkeypatch), alone, strict=True):
            np.testing.assert_array_equal(found, expected)
        assert calls[0] == (usable, 6)


@pytest.mark.parametrize(("model", "cores"), list(itertools.product(MODELS, [3, 4, 6])))
def test_shards_add_up_to_the_whole(model, cores, calls, monkeypatch):
    sharded = trained(model, cores, 2, monkeypatch)
    assert calls[0][1] >= cores
    for found, expected in zip(sharded, trained(model, 1, 1, monkeypatch), strict=True):
        assert_close(found, expected, tolerance=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("env", "memory"), [("Pendulum-v1", None), ("CartPole-v1", "lstm")])
def test_two_threads_give_the_weights_and_losses_of_one(env, memory, calls, monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    algo = sounder.PPO(rollout=32, epochs=2, minibatch=64, recompute_advantages=False)
    model = sounder.Model(memory=memory)
    one, two = (
        sounder.train(env, algo, model=model, envs=8, steps=512, workers=workers, progress=False)
        for workers in (1, 2)
    )
    assert (calls[0], calls[-1]) == ((1, 2), (2, 2))
    np.testing.assert_array_equal(one.agent._policy.weights, two.agent._policy.weights)
    for name in ("value_loss", "policy_loss", "gradient_norm"):
        assert one.metrics[-1][name] == pytest.approx(two.metrics[-1][name])


@pytest.mark.parametrize("cores", [1, 6])
def test_no_part_is_stepped_if_the_gradient_of_another_is_not_finite(cores, calls, monkeypatch):
    weights, *state, _, totals, _, _ = trained("two towers", cores, 2, monkeypatch, returns=np.inf)
    assert totals.tolist() == [0, 0, 3]
    assert np.isfinite(weights).all()
    assert not any(array.any() for array in state)


def test_an_interrupt_while_helpers_are_woken_is_raised_only_when_the_work_is_done(monkeypatch):
    finished = []

    def put(job):
        if job:
            raise KeyboardInterrupt

    monkeypatch.setattr(threads, "usable_cores", lambda: 3)
    monkeypatch.setattr(threads, "SimpleQueue", lambda: SimpleNamespace(put=put, get=lambda: None))
    monkeypatch.setattr(
        threads, "work", SimpleNamespace(unchecked=lambda thread, *_: finished.append(thread))
    )
    with pytest.raises(KeyboardInterrupt):
        threads.Threads(3).run(3, 0, np.zeros((3, 1)))
    assert finished == [0]


def test_helpers_end_with_their_engine(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    monkeypatch.setattr(threads, "work", SimpleNamespace(unchecked=lambda *_: 0))
    before, owner = set(threading.enumerate()), threads.Threads(2)
    owner.run(2, 0, np.zeros((2, 1)))
    (helper,) = set(threading.enumerate()) - before
    del owner
    helper.join(60)
    assert not helper.is_alive()
