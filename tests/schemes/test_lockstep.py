import os
import signal

import numpy as np
import pytest
from toy_envs import MaskedCue, Walk
from toy_training import pinned, small, train, weights

from sounder._schemes import distributed
from sounder._schemes.distributed import GradientExchange
from sounder._schemes.governor import Governor

pytestmark = pytest.mark.slow
ALGO = pinned("dppo", minibatch=5, epochs=3)


@pytest.fixture
def outcomes(monkeypatch):
    """Lockstep is always tried. The list says which of the tries the workers finished."""
    finish, finished = GradientExchange._finish_in_lockstep, []

    def recorded(*arguments):
        finished.append(finish(*arguments))
        return finished[-1]

    monkeypatch.setattr(GradientExchange, "_finish_in_lockstep", recorded)
    monkeypatch.setattr(Governor, "run", lambda self, plain, spinning, steps: spinning())
    monkeypatch.setattr(distributed, "usable_cores", lambda: 2)
    return finished


def through_the_chief(monkeypatch, env, **options):
    monkeypatch.setattr(distributed, "usable_cores", lambda: 1)
    return train(env, ALGO, 240, envs=3, workers=2, **options)


def before_the_second_try(monkeypatch, outcomes, signal_number):
    """Send a signal to a worker. One that was stopped goes on when the other has answered."""
    finish = GradientExchange._finish_in_lockstep

    def disturbed(exchange, *arguments):
        if len(outcomes) == 1:
            pid, receive = exchange._scheme.pool._processes[1].process.pid, exchange.supervisor.receive
            os.kill(pid, signal_number)

            def receive_then_continue():
                del exchange.supervisor.receive
                event = receive()
                if signal_number == signal.SIGSTOP:
                    os.kill(pid, signal.SIGCONT)
                return event

            exchange.supervisor.receive = receive_then_continue
        return finish(exchange, *arguments)

    monkeypatch.setattr(GradientExchange, "_finish_in_lockstep", disturbed)


def test_lockstep_gives_the_chiefs_weights_and_statistics(outcomes, monkeypatch):
    together = train(MaskedCue, ALGO, 240, envs=3, workers=2, model=small(memory="lstm"))
    assert any(outcomes)
    outcomes.clear()
    directed = through_the_chief(monkeypatch, MaskedCue, model=small(memory="lstm"))
    assert not outcomes
    np.testing.assert_array_equal(weights(together.agent), weights(directed.agent))
    for name in ("value_loss", "policy_loss", "gradient_norm", "first_ratio_error"):
        assert together.metrics[-1][name] == pytest.approx(directed.metrics[-1][name])


def test_epochs_that_a_stalled_worker_breaks_off_leave_no_trace(outcomes, monkeypatch):
    before_the_second_try(monkeypatch, outcomes, signal.SIGSTOP)
    stalled = train(Walk, ALGO, 240, envs=3, workers=2)
    assert outcomes[1] is False
    np.testing.assert_array_equal(weights(stalled.agent), weights(through_the_chief(monkeypatch, Walk).agent))


def test_a_worker_that_dies_in_lockstep_is_replaced_and_rejoins(outcomes, monkeypatch):
    before_the_second_try(monkeypatch, outcomes, signal.SIGKILL)
    one_try_an_epoch = pinned("dppo", minibatch=5, epochs=3, recompute_advantages=True)
    run = train(Walk, one_try_an_epoch, 240, envs=3, workers=2)
    assert outcomes[1:3] == [False, False]
    assert any(outcomes[3:])
    assert (run.stop_reason, run.metrics[-1]["worker_restarts"]) == ("steps", 1)
