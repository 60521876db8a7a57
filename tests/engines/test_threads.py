import time

import numpy as np
import pytest
from sounder._kernels.epoch import GONE
from sounder._models.pair import Pair

import sounder
from sounder._schemes import synchronous


@pytest.mark.parametrize(("env", "memory"), [("Pendulum-v1", None), ("CartPole-v1", "lstm")])
def test_two_threads_give_the_weights_and_losses_of_one(env, memory, monkeypatch):
    run_pair, calls = Pair.run, []

    def always_paired(pair, *arguments):
        pair._governor._wait = 0
        calls.append(run_pair(pair, *arguments))

    monkeypatch.setattr(Pair, "run", always_paired)
    monkeypatch.setattr(synchronous, "usable_cores", lambda: 2)
    algo = sounder.PPO(rollout=32, epochs=2, minibatch=64, recompute_advantages=False)
    model = sounder.Model(memory=memory)
    one, two = (
        sounder.train(env, algo, model=model, envs=8, steps=512, workers=workers, progress=False)
        for workers in (1, 2)
    )
    assert len(calls) == 2
    np.testing.assert_array_equal(one.agent._policy.weights, two.agent._policy.weights)
    for name in ("value_loss", "policy_loss", "gradient_norm"):
        assert one.metrics[-1][name] == pytest.approx(two.metrics[-1][name])


def test_an_interrupt_releases_the_other_thread():
    def interrupted(meeting):
        raise KeyboardInterrupt

    def wait_for_actor(meeting):
        while meeting[0, 0] != GONE:
            time.sleep(0.001)

    pair = Pair()
    pair._governor._wait = 0
    with pytest.raises(KeyboardInterrupt):
        pair.run(interrupted, interrupted, wait_for_actor, steps=1)
    assert pair._partner.submit(lambda: "free").result(timeout=60) == "free"
