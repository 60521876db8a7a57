"""Where Numba and Python differ, a `CompiledEnv` does what Python does."""

import signal
import threading

import numpy as np
import pytest
import toy_quirks
from toy_compiled import as_python
from toy_quirks import SEEN, Market, Quirks, Unguarded
from toy_training import batches_of, joined, small, train, weights

import sounder

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.slow]


def paid(env, **settings):
    return sounder.evaluate(lambda observation: 0, lambda: env(**settings), episodes=1).mean


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("case", "right"), list(enumerate([7, 3, 0, 3, 9, 1, 0, 500, 5, 0.25])))
def test_views_overlaps_and_float32_stay_compiled(case, right):
    assert paid(Quirks, case=case, first=1, max_steps=20) == 20 * right


@pytest.mark.filterwarnings("ignore:.* is no longer compiled", "error:.* is not compiled")
@pytest.mark.parametrize(
    ("case", "right"),
    list(enumerate([1, 32, 8, 4, 2, 88, 88, 288, 88, 600, 2, 0, 10, 2 * (0.28 + 1.11), 2, 1], 20)),
)
def test_python_takes_a_step_that_compiled_code_would_get_wrong(case, right):
    assert paid(Quirks, case=case) == pytest.approx(right)


@pytest.mark.parametrize(
    ("case", "error"), [(40, "UnboundLocalError"), (41, "ValueError"), (42, "OverflowError")]
)
def test_what_raises_in_python_raises(case, error):
    with pytest.raises(sounder.EnvError, match=rf"(?s)step {SEEN}.*in wrongly.*{error}"):
        paid(Quirks, case=case)


@pytest.mark.filterwarnings("error::UserWarning")
def test_ties_in_a_sort_fall_as_in_python():
    class Ranking(Market):
        def advance(self, action, rng):
            self.time += 1
            scores = np.zeros(40) if self.time == SEEN else np.arange(40.0)
            return 1.0 * np.argsort(scores)[5] * (self.time == SEEN), False

    assert paid(Ranking, max_steps=SEEN) == np.argsort(np.zeros(40))[5]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_number_is_clipped_on_one_side():
    class Capped(Market):
        def advance(self, action, rng):
            self.time += 1
            return np.clip(self.time - 3, 0, None) + np.clip(0.5 * self.time, None, 1), False

    assert paid(Capped, max_steps=5) == (1 + 2) + (0.5 + 4)


@pytest.mark.filterwarnings("ignore:.* is not compiled")
@pytest.mark.parametrize("options", [{}, {"on_env_error": "restart"}])
def test_a_run_in_which_python_takes_some_steps_and_starts_is_the_same(options):
    options = options | {
        "steps": 300,
        "envs": 2,
        "env_kwargs": {"rare": SEEN + 3},
        "model": small(feedback=True),
    }
    compiled, python = train(Market, compiled=True, **options), train(as_python(Market), **options)
    np.testing.assert_array_equal(weights(compiled.agent), weights(python.agent))
    assert compiled.metrics[-1]["info/time"] == pytest.approx(python.metrics[-1]["info/time"])


def test_code_that_python_must_often_take_over_runs_as_python(caplog):
    assert train(Quirks, env_kwargs={"case": 20, "first": 1}).metrics[-1]["return_mean"] == 1
    assert "an integer is raised to a negative power" in caplog.text


def rewards_with(change, env=Market):
    def hook(update):
        seen.append(np.unique(update.batch.rewards).tolist())
        change()

    seen = []
    train(env, steps=128, on_update=hook)
    return seen


@pytest.mark.parametrize("name", ["LEVEL", "PRICES"])
def test_a_global_that_a_hook_changes_takes_effect(name, monkeypatch):
    monkeypatch.setattr(toy_quirks, "PRICES", np.zeros(2))
    changes = {
        "LEVEL": lambda: monkeypatch.setattr(toy_quirks, name, 3),
        "PRICES": lambda: toy_quirks.PRICES.fill(3),
    }
    with pytest.warns(UserWarning, match=f"`{name}` has changed"):
        assert rewards_with(changes[name]) == [[0], [3]]


def test_a_global_that_workers_cannot_see_change_is_an_error(monkeypatch):
    with pytest.raises(sounder.ConfigError, match="`LEVEL` has changed, but the workers"):
        train(Market, workers=2, on_update=lambda update: monkeypatch.setattr(toy_quirks, "LEVEL", 3))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_hook_reads_and_writes_the_fields_of_a_class_and_of_its_instances(monkeypatch):
    def make():
        made.append(Market())
        return made[-1]

    def pay_for_time():
        for env in made:
            env.bonus = env.time

    made = []
    assert rewards_with(pay_for_time, make) == [[0], [8]]
    assert rewards_with(lambda: monkeypatch.setattr(Market, "bonus", 4)) == [[0], [4]]


def test_a_twin_finds_a_difference_before_a_run(caplog, monkeypatch):
    monkeypatch.setattr("sounder._envs.compiled.instances._FIRST_SECONDS", np.inf)
    assert np.unique(
        joined(batches_of(Unguarded, env_kwargs={"first": 100}, envs=1), "rewards")
    ).tolist() == [1]
    assert "after step 100, the reward is 1.0 in Python, but 1.5 compiled" in caplog.text


def test_a_twin_finds_a_difference_during_a_run(monkeypatch):
    monkeypatch.setattr("sounder._envs.compiled.instances._AUDIT_SHARE", np.inf)
    with pytest.warns(UserWarning, match="no longer compiled.* is 1.0 in Python, but 1.5 compiled"):
        batches = batches_of(Unguarded, steps=300, env_kwargs={"first": SEEN}, envs=1)
    assert np.unique(batches[-1].rewards).tolist() == [1]


def test_check_compares_more_steps_than_a_run_does():
    report = sounder.check(Unguarded, env_kwargs={"first": SEEN}, seconds=0.2, show=False)
    assert [finding.code for finding in report.errors] == ["compiled_differs"]


@pytest.mark.posix
@pytest.mark.parametrize(
    ("number", "stop"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.usefixtures("ctrl_c")
def test_a_signal_ends_an_endless_loop(number, stop):
    def before_the_loop(update):
        if update.steps == 128:
            threading.Timer(0.2, signal.pthread_kill, (threading.get_ident(), number)).start()

    with pytest.raises(stop) as raised:
        train(Market, envs=1, env_kwargs={"stuck": SEEN}, on_update=before_the_loop, compiled=True)
    assert raised.value.run.steps == 128


def test_a_step_is_taken_again_beside_a_large_array_unless_it_writes_there():
    class Large(Quirks):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.singles = np.zeros(2**21, np.float32)

    class Marking(Market):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.wealth = np.zeros(2**20)

    assert paid(Large, case=20) == 1
    with pytest.raises(sounder.EnvError, match=r"negative power.*compiled=False"):
        sounder.evaluate(lambda observation: 1, lambda: Marking(rare=SEEN, max_steps=SEEN), episodes=1)
