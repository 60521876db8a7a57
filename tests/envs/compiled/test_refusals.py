"""What cannot be compiled says where and why, and runs as Python."""

import inspect

import numpy as np
import pytest
from toy_compiled import Slide, as_python
from toy_training import train

import sounder

TABLE = {-1: 0.0, 0: 1.0, 1: 0.0}
LEVEL = sounder.SharedValue("level", 0.0)


def looks_up(self, action, rng):
    return TABLE[action], False  # Here.


def calls_a_helper(self, action, rng):
    return total(self.visits), False


def total(visits):
    return np.einsum("i->", visits)  # Here.


def draws_globally(self, action, rng):
    return np.random.rand(), False  # Here.


def reads_a_global_shared_value(self, action, rng):
    return LEVEL.get(), False  # Here.


def adds_a_field(self, action, rng):
    self.speed = 1.0  # Here.
    return 0.0, False


def loses_a_fraction(self, action, rng):
    self.episodes += 0.5  # Here.
    return 0.0, False


def indexes_unchecked(self, action, rng):
    return self.visits.flat[action], False  # Here.


def masks_a_grid(self, action, rng):
    grid = np.zeros((2, 2))
    grid[grid > 0] = 1  # Here.
    return 0.0, False


def recurses(self, action, rng):
    return countdown(action), False


def countdown(n):  # Here.
    return 0 if n < 1 else countdown(n - 1)


def follows_a_set(self, action, rng):
    return 1.0 * list({action, 8})[0], False  # Here.  # noqa: RUF015


def returns_too_much(self, action, rng):  # Here.
    return 0.0, False, False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("advance", "culprit", "reason"),
    [
        (looks_up, looks_up, "`TABLE` is a dict"),
        (calls_a_helper, total, "`numpy.einsum` is not available"),
        (draws_globally, draws_globally, "Draw from `rng`"),
        (reads_a_global_shared_value, reads_a_global_shared_value, "Make it a field"),
        (adds_a_field, adds_a_field, "such as `speed: float`"),
        (loses_a_fraction, loses_a_fraction, "`self.episodes` holds int64, but is given float64"),
        (indexes_unchecked, indexes_unchecked, "does not check the indices"),
        (masks_a_grid, masks_a_grid, "boolean index of one axis only"),
        (recurses, countdown, "it calls itself"),
        (follows_a_set, follows_a_set, "a set has another order"),
        (returns_too_much, returns_too_much, "must return a reward and a flag"),
    ],
)
def test_the_message_has_the_users_line_and_the_reason(advance, culprit, reason):
    lines, first = inspect.getsourcelines(culprit)
    line = first + next(n for n, text in enumerate(lines) if "# Here." in text)
    with pytest.raises(sounder.ConfigError, match=r"compiled=True, but Odd cannot be compiled") as raised:
        train(type("Odd", (Slide,), {"advance": advance}), compiled=True, shared=[LEVEL])
    message = str(raised.value)
    assert f"test_refusals.py, line {line}, in {culprit.__name__} " in message
    assert reason in message
    assert "\n" not in message


@pytest.mark.filterwarnings("error")
def test_the_run_goes_on_in_python_after_one_line(caplog):
    odd = type("Odd", (Slide,), {"advance": looks_up})
    assert train(odd).steps == 256
    assert caplog.text.count("Odd is not compiled: test_refusals.py") == 1
    with pytest.warns(UserWarning, match="Odd is not compiled"):
        assert sounder.evaluate(lambda observation: 0, odd, episodes=1).returns == [6]


def test_compiled_false_runs_it_as_python(monkeypatch):
    monkeypatch.setattr("sounder._envs.compiled.envs.CompiledEnvs", None)
    assert train(Slide, compiled=False, eval_every=128).steps == 256


class OwnStep(Slide):
    def step(self, action):
        return super().step(-action)


class Unlike(Slide):
    def __init__(self):
        self.push = "easy" if sounder.env_context().index else "hard"

    def advance(self, action, rng):
        return float(self.push == "easy"), False


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (as_python(Slide), "inside the wrapper Wrapper"),
        (type("Timed", (Slide,), {"max_steps": property(lambda self: 5)}), "`max_steps` is a property"),
        (type("Static", (Slide,), {"observe": staticmethod(lambda out: None)}), "not a plain method"),
        (
            type("Clamped", (Slide,), {"__setattr__": lambda *given: object.__setattr__(*given)}),
            "own `__setattr__`",
        ),
        (OwnStep, "its own `step`"),
        (Unlike, "differ in `self.push`"),
    ],
)
def test_python_that_would_be_skipped_is_a_reason_too(env, reason):
    with pytest.raises(sounder.ConfigError, match=reason):
        train(env, compiled=True)


@pytest.mark.slow
def test_check_reports_a_refusal():
    report = sounder.check(type("Odd", (Slide,), {"advance": looks_up}), seconds=0.2, show=False)
    assert report.compiled is False
    assert "not_compiled" in [finding.code for finding in report.warnings]
