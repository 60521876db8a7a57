import re
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from planted import Blind, Centre, Glitch, OwnSeed, Sign, Slow, encoder_with
from toy_envs import Bits

import sounder
from sounder import A2C, A3C, DQN, IMPALA, PPO, SAC, TRPO, Model, NStepQ
from sounder._health import health, setup
from sounder._health.history import History
from sounder._runs.folder import RunFolder
from sounder._training import metrics_log
from sounder._training.callbacks import findings
from sounder._training.display import Display

LIGHT = {"minibatch": 16, "updates_per_step": 0.1}
SMALL = Model(hidden=(16,))


def train(env=Sign, algo="a2c", **settings):
    return sounder.train(env, algo, **{"steps": 12_000, "workers": 1, "model": SMALL} | settings)


def codes(run):
    return [finding.code for finding in run.findings]


def message(run, code):
    assert codes(run).count(code) == 1
    return run.findings[codes(run).index(code)].message


def train_until(code, capsys, env, algo, **settings):
    """For faults that take time rather than steps to show."""

    def stop_once_shown(update):
        if f"[{code}]" in capsys.readouterr().err:
            update.stop()

    return train(env, algo, steps=None, seconds=120, on_update=stop_once_shown, **settings)


PLANTED = [
    ("weights_not_changing", Sign, PPO(lr=0, epochs=1), {}),
    ("weights_not_changing", Sign, A3C(lr=0), {}),
    ("identical_environments", OwnSeed, "a2c", {}),
    ("identical_environments", OwnSeed, "nstep-q", {}),
    ("no_reward", lambda: Sign(reward=lambda *_: 0), "impala", {}),
    ("constant_reward", lambda: Sign(reward=lambda *_: -0.1), "a3c", {}),
    ("entropy_collapsed", Blind, A2C(lr=1.0, entropy=0), {"steps": 24_000}),
    (
        "critic_explains_nothing",
        "CartPole-v1",
        PPO(value_weight=0, epochs=2, gae_lambda=1),
        {"steps": 44_000},
    ),
    ("updates_too_large", Blind, PPO(lr=1.0), {}),
    ("updates_too_large", Blind, A2C(lr=3.0), {}),
    ("actions_at_bounds", Centre, A2C(lr=1e-3), {"model": Model(hidden=(16,), log_std=3), "steps": 18_000}),
    (
        "observation_scale",
        lambda: Sign(observation_scale=1e4),
        A2C(normalize_observations=False),
        {"steps": 2000},
    ),
    (
        "observation_scale",
        lambda: Sign(observation_scale=1e-5),
        A3C(normalize_observations=False),
        {"steps": 2000},
    ),
    ("observation_outlier", Glitch, "a2c", {"steps": 16_000}),
    ("reward_scale", lambda: Sign(reward=lambda right, _: 1e5 * right), A2C(normalize_rewards=False), {}),
    ("reward_scale", lambda: Sign(reward=lambda right, _: 1e-5 * right), NStepQ(normalize_rewards=False), {}),
    ("episodes_never_end", lambda: Sign(length=None), A2C(rollout=64), {"envs": 2}),
    (
        "return_collapsed",
        lambda: Sign(reward=lambda right, t: right * (t < 600)),
        A2C(lr=0.02),
        {"steps": 32_000},
    ),
    ("no_better_than_random", Blind, "impala", {"steps": 20_000}),
    ("no_reward", lambda: Sign(reward=lambda *_: 0), DQN(updates_per_step=0.01), {}),
    ("values_diverge", Sign, DQN(lr=0.3, tau=1, double=False, n_step=1, gamma=0.999, **LIGHT), {}),
    ("temperature_collapsed", Blind, SAC(lr=0.1, target_entropy=-1, **LIGHT), {}),
]


@pytest.mark.slow
@pytest.mark.parametrize(("code", "env", "algo", "settings"), PLANTED, ids=[case[0] for case in PLANTED])
def test_a_planted_fault_is_named(code, env, algo, settings):
    assert code in codes(train(env, algo, **settings))


@pytest.mark.parametrize("algo", [A2C(lr=0.02), A3C(lr=0.02), IMPALA(lr=0.02), PPO(lr=0.01)], ids=repr)
def test_a_solved_task_raises_nothing_although_its_entropy_is_gone(algo):
    run = train(lambda: Sign(observation_scale=1e4), algo, steps=24_000)
    assert run.metrics[-1]["return_mean"] > 9.5
    assert codes(run) == []


def test_a_run_that_ends_in_its_warmup_says_so_until_it_has_learnt(tmp_path):
    assert codes(train(Sign, DQN(warmup=500, **LIGHT), steps=400, out=tmp_path)) == ["ended_in_warmup"]
    assert codes(sounder.resume(tmp_path, env=Sign, steps=1000, progress=False)) == []


@pytest.mark.parametrize("usual", [0, 1])
def test_rewards_are_not_judged_while_first_episodes_are_young(usual):
    def env():
        return Sign(length=100, reward=lambda right, steps: usual + right * (steps == 100))

    assert codes(train(env, A2C(rollout=1), envs=512, steps=12_000)) == []


@pytest.mark.parametrize("usual", [0, -1])
def test_a_reward_that_takes_over_a_third_of_the_run_to_find_is_no_fault(usual):
    def env():
        return Sign(reward=lambda right, steps: usual + right * (steps > 3_000))

    assert codes(train(env, envs=8, steps=64_000)) == []


@pytest.mark.parametrize("algo", [DQN(**LIGHT), SAC(lr=0.01, **LIGHT)], ids=repr)
def test_nor_does_one_that_replay_has_solved(algo):
    run = train(Sign, algo, steps=24_000)
    assert run.metrics[-1]["return_mean"] > 9
    assert codes(run) == []


def test_a_goal_that_is_never_reached_calls_for_hindsight():
    run = train(lambda: Bits(30), DQN(updates_per_step=0.01))
    assert "hindsight=True" in message(run, "constant_reward")


def test_a_baseline_that_lags_behind_a_learning_policy_is_no_fault():
    run = sounder.train("CartPole-v1", "reinforce", steps=100_000, seed=0, workers=1, progress=False)
    assert run.metrics[-1]["return_mean"] > 200
    assert run.findings == []


@pytest.mark.slow
@pytest.mark.parametrize(("gain", "found"), [(3e-6, False), (0, True)])
def test_a_steady_gain_counts_although_the_first_episodes_are_too_noisy_to_show_it(gain, found):
    rng = np.random.default_rng(0)
    run = train(lambda: Sign(reward=lambda _, steps: gain * steps + rng.normal(0, 0.3)), steps=150_000)
    assert ("no_better_than_random" in codes(run)) == found


@pytest.mark.parametrize(
    ("pay", "found"),
    [
        (lambda done: 0.3 < done < 0.7, ["no_better_than_random"]),
        (lambda done: done**8, ["cut_short"]),
        (lambda done: done, []),
        (lambda done: done > 0.3, []),
    ],
    ids=["won and lost", "taking off", "a steady gain", "a plateau"],
)
def test_a_run_of_few_episodes_is_judged_by_how_it_ends(pay, found):
    rng = np.random.default_rng(0)

    def env():
        return Sign(length=250, reward=lambda _, steps: pay(steps / 6000) + rng.normal(0, 0.01))

    assert codes(train(env, A2C(gamma=0.9), envs=4, steps=24_000)) == found


@pytest.mark.parametrize("episodes", [40, 100, 110, 120, 300])
def test_the_score_leaves_out_the_episodes_that_it_is_compared_with(episodes):
    returns = np.random.default_rng(episodes).normal(np.arange(episodes), 3)
    window, later = returns[-100:], returns[max(20, episodes - 100) :]
    row = {"steps": 1, "episodes": episodes, "return_mean": window.mean(), "return_std": window.std()}
    history = History(SimpleNamespace(options={"target_window": 100}), [row], list(returns[:20]), False)
    assert history.score == pytest.approx((later.mean(), later.std(), len(later)))


def test_a_critic_with_nothing_to_predict_is_no_fault_in_a_run_that_learns():
    rng = np.random.default_rng(0)

    def env():
        return Sign(length=40, reward=lambda right, _: right + rng.normal())

    run = train(env, A2C(lr=0.02, gamma=0), steps=44_000)
    assert np.median([row["explained_variance"] for row in run.metrics]) < 0.1
    assert (run.metrics[-1]["return_mean"] > 30, run.findings) == (True, [])


def test_nor_in_one_that_is_slow_to_start():
    run = train(lambda: Blind(reward=lambda right, steps: right + (steps > 3000)), A2C(gamma=0), steps=64_000)
    assert np.median([row["explained_variance"] for row in run.metrics[:24]]) < 0.1
    assert codes(run) == []


def test_episodes_that_end_together_do_not_make_the_reward_constant():
    def env():
        return Sign(length=5 if sounder.env_context().index < 100 else 10, reward=lambda *_: 1.0)

    assert codes(train(env, A2C(rollout=10), envs=1024, steps=10_000)) == []


class Curriculum(Sign):
    """Each step costs more than the last. `tell` names what the info has."""

    def __init__(self, tell=None):
        super().__init__(reward=lambda right, steps: right - steps / 500)
        self.tell = tell

    def step(self, action):
        right = action == (self.state[0] > 0)
        known = {"level": self.steps // 100, "right": float(right), "noise": self.np_random.normal()}
        return *super().step(action)[:4], {self.tell: known[self.tell]} if self.tell else {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tell", "settings", "found"),
    [
        (None, {}, True),
        ("noise", {"best_by": "info/noise"}, True),
        ("level", {}, False),
        ("right", {"best_by": "info/right"}, False),
        ("right", {"best_by": "-info/right"}, True),
    ],
)
def test_a_falling_return_is_no_fault_if_the_task_changes_or_the_measure_improves(tell, settings, found):
    run = train(lambda: Curriculum(tell), A2C(lr=0.02), steps=32_000, **settings)
    assert ("no_better_than_random" in codes(run), bool(codes(run))) == (found, found)


@pytest.mark.parametrize("steered", [False, True])
def test_a_shared_value_that_is_set_during_the_run_may_be_a_curriculum(steered):
    level = sounder.SharedValue("level", 0.0)
    level.set(1.0)

    def hook(update):
        if steered:
            level.set(update.steps)

    run = train(Curriculum, A2C(lr=0.02), steps=32_000, shared=[level], on_update=hook)
    assert bool(codes(run)) != steered


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "words", "off", "on"),
    [
        ("updates_too_large", "target_kl", {"algo": PPO(lr=3.0)}, {"algo": PPO(lr=3.0, target_kl=50)}),
        ("updates_too_large", "epochs", {"algo": PPO(lr=3.0)}, {"algo": PPO(lr=3.0, epochs=1)}),
        (
            "entropy_collapsed",
            "entropy=0.01",
            {"algo": A2C(lr=1.0, entropy=0)},
            {"algo": A2C(lr=1.0, entropy=0.01)},
        ),
        ("no_better_than_random", "memory", {}, {"model": Model(hidden=(16,), memory="gru", memory_size=8)}),
        (
            "critic_explains_nothing",
            "normalize_rewards",
            {"algo": A2C(gamma=0, normalize_rewards=False), "steps": 44_000},
            {"algo": A2C(gamma=0, normalize_rewards=True), "steps": 44_000},
        ),
    ],
)
def test_no_advice_names_a_setting_that_is_already_so(code, words, off, on):
    assert words in message(train(Blind, **{"steps": 24_000} | off), code)
    assert words not in message(train(Blind, **{"steps": 24_000} | on), code)


@pytest.mark.slow
def test_a_slow_start_is_mentioned_once_and_is_no_finding(monkeypatch, capsys):
    def env():
        time.sleep(2.5 * (sounder.env_context()[::2] == (1, "train")))
        return Sign()

    monkeypatch.setattr(findings, "_SILENT_SECONDS", 0.5)
    run = train(env, workers=2, envs=2, steps=1, on_update=lambda _: monkeypatch.undo())
    assert (capsys.readouterr().err.count("is still starting"), run.findings) == (1, [])


def test_a_trained_agent_is_not_taken_for_a_random_one():
    agent = train(algo=A2C(lr=0.02)).agent
    assert codes(train(init=agent, model=None, steps=20_000)) == []


@pytest.mark.parametrize(
    ("pay", "length", "found"),
    [
        (lambda done: 1 - 0.3 * done, 10, True),
        (lambda done: 1 - 0.5 * (done > 0.2), 100, True),
        (lambda done: done < 0.2 or (done > 0.8 and not 0.9 < done <= 0.94), 100, True),
        (lambda done: 1 - 0.05 * done, 10, False),
        (lambda done: 1 - 0.5 * (0.3 < done < 0.7), 100, False),
    ],
    ids=["a slow loss", "a quick one in few episodes", "a poor recovery", "a small one", "a dip"],
)
def test_a_run_that_ends_worse_than_the_agent_it_began_with_says_so(pay, length, found):
    rng = np.random.default_rng(0)

    def env():
        return Sign(length, reward=lambda _, steps: pay(steps / 2500) + rng.normal(0, 0.1))

    first = train(steps=64).agent
    assert codes(train(env, init=first, model=None, envs=4, steps=10_000)) == ["worse_than_init"] * found


def test_a_loss_shows_in_evaluations_too_and_is_withdrawn_once_it_is_made_good(tmp_path):
    pay = [1.0]

    def judge():
        return Sign(reward=lambda *_: pay[0])

    def spoil(update):
        pay[0] = 0.5 if 600 < update.steps < 1200 else 1.0

    settings = {"eval_env": judge, "on_update": spoil}
    first = train(steps=64).agent
    run = train(init=first, model=None, envs=4, steps=1024, eval_every=256, out=tmp_path, **settings)
    assert "10 over 10 episodes, and ended with 5 over 10" in message(run, "worse_than_init")
    assert sounder.resume(tmp_path, env=Sign, steps=1536, **settings).findings == []


def test_short_episodes_that_end_first_are_not_taken_for_a_better_beginning():
    class Waiting(Sign):
        def reset(self, *, seed=None, options=None):
            result = super().reset(seed=seed)
            self.length = self.np_random.geometric(1 / 30)
            return result

    first = train(steps=64).agent
    run = train(lambda: Waiting(reward=lambda *_: -1), A2C(rollout=8), init=first, model=None, envs=64)
    assert codes(run) == []


def test_a_line_search_that_always_fails_is_named(monkeypatch):
    monkeypatch.setattr(TRPO, "_step_policy", lambda *arguments: False)
    assert "line search" in message(train(algo=TRPO(epochs=1), steps=22_000), "weights_not_changing")


@pytest.mark.parametrize("algo", ["a2c", "dppo"])
def test_batch_statistics_are_named_as_the_reason_for_the_first_ratio(algo):
    model = encoder_with(lambda nn: nn.BatchNorm1d(8, track_running_stats=False))
    settings = {"lr": 0.02, "rollout": 32} | ({"epochs": 1} if algo == "dppo" else {})
    run = train(algo=getattr(sounder, algo.upper())(**settings), model=model, steps=6200, envs=16)
    assert "1 (BatchNorm1d)" in message(run, "first_ratio_not_one")
    assert "inactive_layers" not in codes(run)


def test_dropout_is_said_to_be_inactive():
    run = train(model=encoder_with(lambda nn: nn.Dropout(0.5)), steps=128)
    assert "1 (Dropout)" in message(run, "inactive_layers")
    assert run.metrics[0]["first_ratio_error"] < 1e-4


def test_skipped_gradients_are_counted():
    run = train(
        extra_loss=lambda context: context.values.sum() * float("nan"),
        steps=384,
        envs=16,
        algo=A2C(rollout=8),
    )
    assert "3 so far" in message(run, "non_finite_gradients")


@pytest.mark.slow
def test_a_long_queue_of_rollouts_is_named(capsys):
    class SlowLearner(IMPALA):
        def update(self, learner, batch):
            for _ in range(30):
                super().update(learner, batch)

    run = train_until("stale_weights", capsys, Sign, SlowLearner(buffers=40, rollout=32), workers=2)
    assert "buffers" in message(run, "stale_weights")


@pytest.mark.parametrize("algo", [A2C(rollout=16), IMPALA(rollout=16)], ids=repr)
@pytest.mark.slow
def test_a_straggler_and_too_few_cores_are_named(algo, capsys, monkeypatch):
    monkeypatch.setattr(findings, "usable_cores", lambda: 1)
    monkeypatch.setattr(setup, "_STRAGGLER_SECONDS", 0.2)
    monkeypatch.setattr(findings, "_LONGEST_SECONDS", 0.1)
    monkeypatch.setattr(metrics_log, "_FEWEST_STEPS", 200)
    run = train_until("straggler", capsys, lambda: Slow(0.001), algo, workers=2, envs=32)
    assert "Worker 0" in message(run, "straggler")
    assert "workers=1" in message(run, "more_workers_than_cores")


@pytest.mark.parametrize("algo", ["a2c", "a3c"], ids=["all wait for it", "the others go on"])
@pytest.mark.slow
def test_a_stuck_worker_is_named(algo, monkeypatch):
    def interrupt(display, text):
        if "[worker_silent]" in text:
            raise KeyboardInterrupt

    monkeypatch.setattr(findings, "_SILENT_SECONDS", 0.3)
    monkeypatch.setattr(Display, "warn", interrupt)
    settings = {"workers": 2, "steps": None, "seconds": 120, "progress": False}
    with pytest.raises(KeyboardInterrupt) as caught:
        train(lambda: Slow(1000, after=50), algo, **settings)
    assert re.match("Worker 0 .* step_timeout", message(caught.value.run, "worker_silent"))


def test_a_window_of_one_episode_is_no_cause_for_alarm():
    assert codes(train("CartPole-v1", target_window=1, steps=19_000)) == []


def test_findings_are_shown_stored_and_not_repeated_on_resume(tmp_path, capsys):
    run = train(Blind, A2C(lr=0), out=tmp_path)
    assert codes(run) == ["weights_not_changing"]
    assert run.findings[0].message in capsys.readouterr().err
    resumed = sounder.resume(tmp_path, env=Blind, steps=20_000)
    assert codes(resumed) == ["weights_not_changing", "no_better_than_random"]  # The baseline was saved too.
    assert RunFolder(tmp_path).findings() == resumed.findings


def test_the_manual_has_a_cure_for_every_code_and_for_no_other():
    root = Path(__file__).parents[2]
    training, checking = (root / "docs/not-learning.md").read_text().split("## Check an environment")
    assert sorted(re.findall(r"^### `(\w+)`", training, re.M)) == sorted(health.CODES)
    source = "".join(path.read_text() for path in (root / "src/sounder/_tools/check").glob("*.py"))
    in_source = {
        code for pair in re.findall(r'Finding\(\s*"(\w+)"(?: if \w+ else "(\w+)")?', source) for code in pair
    }
    assert set(re.findall(r"^\| `(\w+)`", checking, re.M)) == in_source - {""}
