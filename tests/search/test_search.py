"""`search`: budgets, workers and failures."""

import itertools
import math
import os
import sys
import time

import numpy as np
import pytest

import sounder
from sounder import ConfigError, Controller, WorkerError


def search(function, space=(4,) * 8, **settings):
    return sounder.search(function, space, **{"seed": 0, "progress": False} | settings)


def test_it_is_ask_and_tell_in_a_loop():
    result, controller = search(sum, budget=96, batch=32), Controller([4] * 8, budget=96, batch=32, seed=0)
    for start in (0, 32, 64):
        choices = controller.ask()
        assert np.array_equal(choices, result.choices[start : start + 32])
        controller.tell(choices, map(sum, choices))
    assert (result.best_score, result.evaluations, result.stop_reason) == (
        controller.best_score,
        96,
        "budget",
    )
    assert np.array_equal(result.mode, controller.mode)


def test_the_curve_has_the_best_so_far_and_each_batchs_mean():
    scores = iter([math.nan, math.nan, 5, 3, 4, math.nan, 1])
    assert search(lambda choice: next(scores), budget=7, batch=2, maximize=False).curve == [
        {"evaluations": 2, "best": None, "mean": None},
        {"evaluations": 4, "best": 3, "mean": 4},
        {"evaluations": 6, "best": 3, "mean": 4},
        {"evaluations": 7, "best": 1, "mean": 1},
    ]


@pytest.mark.parametrize(
    ("workers", "batched", "budget"), [(1, False, 1), (1, True, 37), (3, False, 37), (3, True, 37)]
)
def test_the_budget_is_spent_exactly(tmp_path, workers, batched, budget):
    def score(choices):
        with (tmp_path / "calls").open("a") as calls:
            calls.write("." * len(np.atleast_2d(choices)))
        return choices.sum(axis=-1)

    result = search(score, budget=budget, workers=workers, batched=batched)
    assert len((tmp_path / "calls").read_text()) == result.evaluations == budget
    assert result.scores.tolist() == list(map(sum, result.choices))


def test_a_batched_function_gets_whole_batches_and_the_same_choices():
    sizes = []

    def score(choices):
        sizes.append(len(choices))
        return [choice["a"] * choice["b"] for choice in choices]

    space = {"a": range(9), "b": range(9)}
    result = search(score, space, budget=50, batch=16, batched=True)
    assert sizes == [16, 16, 16, 2]
    assert (
        result.choices == search(lambda choice: choice["a"] * choice["b"], space, budget=50, batch=16).choices
    )


def test_a_slow_evaluation_holds_up_no_other(tmp_path):
    def score(choice):
        try:
            (tmp_path / "slow").mkdir()
        except FileExistsError:
            return 0.0
        while (tmp_path / "out/evaluations.jsonl").read_text().count("\n") < 99:
            time.sleep(0.01)
        return 1.0

    result = search(score, budget=100, batch=8, workers=2, out=tmp_path / "out")
    assert result.scores.tolist() == [0] * 99 + [1]


def test_a_synchronous_search_does_not_depend_on_the_workers():
    alone, together = search(sum, budget=200), search(sum, budget=200, workers=3, synchronous=True)
    assert sorted(map(tuple, together.choices)) == sorted(map(tuple, alone.choices))
    assert together.curve == alone.curve


def test_a_function_may_change_its_argument():
    def score(choice):
        total, choice[:] = choice.sum(), 0
        return total

    assert np.array_equal(search(score, budget=50).choices, search(sum, budget=50).choices)


@pytest.mark.parametrize("convert", [int, np.float32, lambda score: np.array([score]), np.array])
def test_any_kind_of_number_is_a_score(convert):
    result = search(lambda choice: convert(choice.sum()), budget=5)
    assert result.scores.tolist() == list(map(sum, result.choices))


@pytest.mark.parametrize(("maximize", "target"), [(True, 20), (False, 4)])
def test_it_stops_at_the_target(maximize, target):
    result = search(sum, budget=2000, target=target, maximize=maximize)
    reached = result.scores >= target if maximize else result.scores <= target
    assert (result.stop_reason, np.flatnonzero(reached).tolist()) == ("target", [result.evaluations - 1])


def test_it_stops_in_time():
    result = search(lambda choice: time.sleep(0.02) or 0, budget=1000, seconds=0.05)
    assert result.stop_reason == "seconds"
    assert result.evaluations <= 3


def test_skipped_repeats_cost_no_budget_and_are_still_learnt_from():
    skipping = search(sum, budget=300, batch=16, lr=0.1, skip_repeats=True)
    assert skipping.repeats > 0
    plain = search(sum, budget=300 + skipping.repeats, batch=16, lr=0.1)
    assert list(map(tuple, skipping.choices)) == list(dict.fromkeys(map(tuple, plain.choices)))


@pytest.mark.parametrize("settings", [{}, {"workers": 3}, {"batched": True, "synchronous": True}])
def test_skipping_repeats_ends_when_the_space_is_used_up(settings):
    result = search(lambda c: c.sum(axis=-1), [2, 3], budget=100, lr=0.01, skip_repeats=True, **settings)
    assert sorted(map(tuple, result.choices)) == list(itertools.product(range(2), range(3)))
    assert result.stop_reason == "exhausted"


@pytest.mark.slow
@pytest.mark.parametrize(("space", "most"), [([4] * 8, 3 * 28), (sounder.Permutation(8), 140)])
def test_a_settled_controller_spends_the_rest_of_the_budget_near_the_best(space, most):
    result = search(
        lambda c: c @ np.arange(8), space, budget=600, batch=4, lr=50, entropy=0, skip_repeats=True
    )
    assert len(set(map(tuple, result.choices))) == 600
    assert (result.stop_reason, result.best_score) == ("budget", most)


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit: 3"),
        (lambda: math.nan, "returned nan"),
        (lambda: math.inf, "returned inf"),
        (lambda: None, "returned None"),
        (lambda: (0.9, 0.1), "must be one number"),
    ],
)
def test_a_failed_evaluation_is_recorded_and_the_search_goes_on(fail, error):
    result = search(lambda choice: fail() if choice[0] == 3 else choice.sum(), [4] * 4, budget=400)
    assert (result.evaluations, result.mode.tolist(), result.best_score) == (400, [2, 3, 3, 3], 11)
    failed = [index for index, choice in enumerate(result.choices) if choice[0] == 3]
    assert (
        [each.evaluation for each in result.failures]
        == np.flatnonzero(np.isnan(result.scores)).tolist()
        == failed
    )
    assert all(error in each.error and each.choice[0] == 3 for each in result.failures)
    assert error in next(each.message for each in result.findings if each.code == "search_failures")


@pytest.mark.slow
def test_a_hang_and_a_crash_each_fail_one_evaluation(tmp_path):
    def score(choice):
        with (tmp_path / "calls").open("a") as calls:
            calls.write(".")
            number = calls.tell()
        if number == 2:
            time.sleep(600)
        return os._exit(9) if number == 4 else 1.0

    result = search(score, budget=6, timeout=2)
    hang, crash = result.failures
    assert (hang.evaluation, crash.evaluation, result.evaluations) == (1, 3, 6)
    assert "hung for more than 2 s" in hang.error
    assert "in score" in hang.error
    assert "exited with 9" in crash.error


@pytest.mark.parametrize(("budget", "made"), [(5, 5), (5000, 100)])
def test_when_all_fail_it_stops_with_the_first_traceback(budget, made):
    calls = itertools.count()

    def broken(choice):
        raise KeyError(f"call {next(calls)}")

    with pytest.raises(
        WorkerError, match=rf"(?s)All {made} evaluations failed.*in broken.*KeyError: 'call 0'"
    ):
        search(broken, budget=budget)
    assert next(calls) == made


def test_a_function_that_breaks_midway_does_not_use_up_the_budget():
    scores = iter(range(20))
    with pytest.raises(WorkerError, match=r"(?s)10 evaluations in a row failed.*StopIteration"):
        search(lambda choice: next(scores), budget=1000, max_failures=10)


def test_a_batch_with_too_few_scores_is_explained():
    with pytest.raises(WorkerError, match="Expected 8 scores, one for each choice, not 1"):
        search(lambda choices: [1.0], budget=8, batched=True)


def test_progress_and_findings_go_to_stderr_as_text(capsys):
    def score(choice):
        if choice[0] == 0:
            raise ValueError("[/bold] :smile:")
        return 7

    result = search(score, budget=40, progress=True)
    out, err = capsys.readouterr()
    assert out == ""
    assert f"40 of 40 evaluations, best 7, mean 7, {len(result.failures)} failed" in err
    assert "ValueError: [/bold] :smile:" in err


def test_a_terminal_gets_a_live_line(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    search(lambda choice: time.sleep(0.25) or 7, budget=2, progress=True)
    assert "\x1b[2K1 of 2 evaluations" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"budget": 0}, "budget must be a whole number"),
        ({"budget": None}, "budget must be a whole number"),
        ({"budget": 9, "worker": 2}, "Did you mean 'workers'"),
        ({"budget": 9, "timeout": 0}, "timeout must be a number above 0"),
        ({"budget": 9, "resume": True}, "resume needs out"),
    ],
)
def test_bad_settings_are_explained(settings, message):
    with pytest.raises(ConfigError, match=message):
        search(sum, **settings)
