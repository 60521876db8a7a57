"""What a user's `update` asks of the learner and the batch is what happens."""

from dataclasses import dataclass

import numpy as np
import pytest
from toy_envs import Walk
from toy_training import train

import sounder
from sounder import Algorithm, ConfigError, Loss


def running(function, scheme_name="synchronous", **settings):
    @dataclass(frozen=True, kw_only=True)
    class Mine(Algorithm):
        scheme = scheme_name

        def update(self, learner, batch):
            learner.estimate(batch, gae_lambda=0.9, normalize=False)
            function(learner, batch)

    return Mine(rollout=8, **settings)


def test_assigned_advantages_are_learnt_from():
    def learnt(advantages):
        def update(learner, batch):
            batch.advantages = advantages(batch)
            learner.step(batch, Loss("likelihood", value=0))

        return train(Walk, running(update, lr=0.03), 2048).agent

    for action in (0, 1):
        agent = learnt(lambda batch, action=action: (batch.actions[..., 0] == action) - 0.5)
        assert agent.probabilities([0, 1, 1])[action] > 0.8
    with pytest.raises(ConfigError, match=r"batch.advantages has shape \(8, 8\), not \(8,\)"):
        learnt(lambda batch: np.zeros(8))


@pytest.mark.parametrize("scheme", ["synchronous", "distributed"])
@pytest.mark.parametrize("compiled", [True, False])
def test_a_step_of_the_critic_leaves_the_policy_in_spite_of_momentum(scheme, compiled):
    seen = []

    def update(learner, batch):
        learner.step(batch, Loss("likelihood"))
        seen.append(learner.predict(batch))
        learner.step(batch, Loss(None))
        seen.append(learner.predict(batch))

    train(Walk, running(update, scheme, optimizer="adam"), 64, compiled=compiled)
    np.testing.assert_array_equal(seen[0].log_probs, seen[1].log_probs)
    assert not np.array_equal(seen[0].values, seen[1].values)


def test_a_rows_lr_is_the_mean_of_those_that_its_updates_used():
    algo = running(lambda learner, batch: learner.step(batch, Loss("likelihood")), lr=sounder.Linear(4e-3, 0))
    assert train(Walk, algo, 256).metrics[-1]["lr"] == pytest.approx(np.mean([4e-3, 3e-3, 2e-3, 1e-3]))


@pytest.mark.parametrize("scheme", ["synchronous", "distributed", "actor_learner", "hogwild"])
def test_the_learners_state_goes_on_after_a_resume(scheme, tmp_path):
    counts = []

    def update(learner, batch):
        learner.state["count"] = learner.state.get("count", 0.0) + 1
        counts.append(learner.state["count"])

    algo = running(update, scheme)
    train(Walk, algo, 128, out=tmp_path)
    sounder.resume(tmp_path, env=Walk, algo=algo, steps=256, progress=False)
    assert counts == [1, 2, 3, 4]
