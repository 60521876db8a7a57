import numpy as np
import pytest
from toy_envs import Walk
from toy_training import batches_of, joined, pinned, small, train

import sounder

FROZEN = {"lr": 0, "normalize_observations": False, "normalize_rewards": False, "normalize_advantages": False}


class Recorded(Walk):
    def __init__(self, logs):
        super().__init__()
        self.log = logs.setdefault(sounder.env_context()[::2], [])

    def step(self, action):
        before, (after, *outcome, info) = self.observe(), super().step(action)
        self.log.append((before, action, *outcome, after))
        return after, *outcome, info


@pytest.mark.parametrize("algo", ["a2c", "impala"])
def test_batches_hold_every_step_once_and_bootstrap_from_the_observation_it_led_to(algo):
    logs, batches, settings = {}, [], pinned(algo, gae_lambda=0, rollout=7, **FROZEN)
    run = train(lambda: Recorded(logs), settings, 84, envs=3, on_update=lambda u: batches.append(u.batch))
    totals = []
    for n in range(3):
        *recorded, following = map(np.array, zip(*logs[n, "train"][:28], strict=True))
        names = ("observations", "actions", "rewards", "terminated")
        for name, expected in zip(names, recorded, strict=False):
            np.testing.assert_allclose(joined(batches, name)[:, n], expected, rtol=1e-6, err_msg=name)
        before, _, rewards, terminated, truncated = recorded
        np.testing.assert_array_equal(joined(batches, "truncated")[:, n], truncated & ~terminated)
        values, futures = (np.array([run.agent.value(row) for row in rows]) for rows in (before, following))
        errors = rewards + 0.9 * futures * ~terminated - values
        np.testing.assert_allclose(joined(batches, "advantages")[:, n], errors, atol=1e-5)
        totals += [part.sum() for part in np.split(rewards, np.flatnonzero(terminated | truncated) + 1)[:-1]]
    assert joined(batches, "terminated").any()
    assert joined(batches, "truncated").any()
    assert run.metrics[-1]["episodes"] == len(totals)
    assert run.metrics[-1]["return_mean"] == pytest.approx(np.mean(totals), abs=1e-5)


@pytest.mark.parametrize("compiled", [True, False])
def test_the_length_of_a_rollout_does_not_change_what_is_collected(compiled):
    model = small(memory="lstm", feedback=True)
    short, long = (
        batches_of(Walk, pinned("a2c", rollout=rollout, **FROZEN), 48, envs=2, model=model, compiled=compiled)
        for rollout in (1, 24)
    )
    for field in ("observations", "actions", "values", "log_probs"):
        np.testing.assert_array_equal(joined(short, field), joined(long, field))


def test_an_environments_seed_and_noise_belong_to_its_index():
    few, many = (batches_of(Walk, pinned("a2c", **FROZEN), 16 * envs, envs=envs) for envs in (2, 5))
    for field in ("observations", "actions"):
        np.testing.assert_array_equal(joined(few, field), joined(many, field)[:, :2])
