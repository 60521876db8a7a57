import itertools
import json
import math
import subprocess
import sys

import numpy as np
import pytest

from sounder import ConfigError, Controller, Permutation

TARGET = np.random.default_rng(7).integers(4, size=51)


def matches(choice):
    return int((choice == TARGET[: len(choice)]).sum())


def teach(controller, score, evaluations):
    while controller.evaluations < evaluations:
        choices = controller.ask()
        controller.tell(choices, [score(choice) for choice in choices])
    return controller


def codes(controller):
    return [finding.code for finding in controller.findings]


@pytest.mark.parametrize("baseline", ["leave-one-out", "moving-average"])
def test_finds_51_choices_of_4_without_a_finding(baseline):
    controller = teach(Controller([4] * 51, baseline=baseline, seed=0), matches, 2000)
    assert controller.best_score == matches(controller.best) == matches(controller.mode) == 51
    assert controller.findings == []


def test_the_mode_sees_through_noise():
    noise = np.random.default_rng(0)
    controller = teach(
        Controller([4] * 51, seed=0), lambda choice: matches(choice) + noise.normal(0, 5), 2000
    )
    assert matches(controller.mode) >= 48
    assert controller.findings == []


def test_a_batch_of_one_learns_from_the_moving_average():
    controller = Controller([4] * 5, batch=1, baseline="moving-average", lr=0.05, seed=0)
    assert matches(teach(controller, matches, 500).mode) == 5


@pytest.mark.parametrize("baseline", ["leave-one-out", "moving-average"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (3, 1e6), (-1, 0), (-0.01, -7)])
def test_the_scale_offset_and_direction_of_scores_change_nothing(baseline, scale, offset):
    plain = teach(Controller([4] * 20, baseline=baseline, seed=0), matches, 640)
    other = Controller([4] * 20, baseline=baseline, maximize=scale > 0, seed=0)
    teach(other, lambda choice: scale * matches(choice) + offset, 640)
    assert np.array_equal(plain.ask(100), other.ask(100))
    assert other.best_score == scale * plain.best_score + offset


def test_the_largest_float_as_a_penalty_is_learnt_from():
    controller = Controller([4] * 6, maximize=False, seed=0)
    teach(controller, lambda choice: sys.float_info.max if choice[0] else -matches(choice[1:]), 2000)
    assert controller.mode.tolist() == [0, *TARGET[:5]]


def test_one_update_for_each_full_batch_however_scores_arrive():
    at_once, one_by_one = Controller([4] * 9, batch=8, seed=0), Controller([4] * 9, batch=8, seed=0)
    choices = at_once.ask(21)
    assert np.array_equal(choices, [one_by_one.ask(1)[0] for _ in range(21)])
    at_once.tell(choices, map(matches, choices))
    for index in [*range(7, -1, -1), *range(15, 7, -1), *range(16, 21)]:
        one_by_one.tell([choices[index]], [matches(choices[index])])
        assert one_by_one.updates == one_by_one.evaluations // 8
    assert at_once.updates == 2
    assert np.array_equal(at_once.ask(50), one_by_one.ask(50))


def test_learns_from_late_shuffled_and_missing_scores():
    controller, generator, waiting = Controller([4] * 20, seed=0), np.random.default_rng(0), []
    for _ in range(60):
        waiting += controller.ask(40)
        generator.shuffle(waiting)
        done, waiting = waiting[:-100], waiting[-100:]
        controller.tell(done[::2], map(matches, done[::2]))
    assert matches(controller.mode) == 20


@pytest.mark.parametrize("failure", [None, math.nan, math.inf])
def test_learns_to_avoid_what_fails(failure):
    controller = teach(Controller([4, 4], seed=0), lambda choice: 1.0 if choice[0] == 2 else failure, 600)
    assert np.mean([choice[0] == 2 for choice in controller.ask(200)]) > 0.95
    assert controller.best_score == 1


def test_changing_a_choice_after_telling_it_changes_nothing():
    controller = Controller([4] * 3, seed=0)
    choice = np.array([1, 2, 3])
    controller.tell([choice], [1.0])
    choice[:] = controller.best[:] = 0
    assert controller.best.tolist() == [1, 2, 3]


def test_a_tour_of_points_on_a_circle_goes_round_it():
    points = np.exp(2j * np.pi * np.random.default_rng(0).permutation(10) / 10)
    controller = Controller(Permutation(10), maximize=False, budget=3000, seed=0)
    teach(controller, lambda order: abs(points[order] - np.roll(points[order], 1)).sum(), 3000)
    assert controller.best_score == pytest.approx(20 * math.sin(math.pi / 10))


def test_an_assignment_is_learnt_by_position():
    target = np.random.default_rng(0).permutation(12)
    controller = Controller(Permutation(12, by="position"), budget=2000, seed=0)
    assert teach(controller, lambda order: (order == target).sum(), 2000).mode.tolist() == target.tolist()


def test_named_options_can_be_any_objects():
    mask = np.ones(3)
    space = {"flag": [0, False, 0.0], "act": [min, max], "mask": [np.zeros(3), mask], "only": [None]}

    def score(choice):
        return (choice["flag"] is False) + (choice["act"] is max) + choice["mask"][0]

    mode = teach(Controller(space, seed=0), score, 320).mode
    assert list(map(id, mode.values())) == list(map(id, [False, max, mask, None]))


def test_choices_that_went_through_json_are_recognised():
    controller = Controller({"shape": [(1, 2), (3, 4)], "lr": np.array([0.1, 0.01])}, seed=0)
    choices = controller.ask(8)
    controller.tell(json.loads(json.dumps(choices)), range(8))
    assert controller.best == choices[-1]


@pytest.mark.parametrize("space", [[1], [1, 1], Permutation(1), {"only": ["one"]}, [5000, 2]])
def test_extreme_spaces_stay_finite(space):
    counter = itertools.count()
    with np.errstate(over="raise", invalid="raise", divide="raise"):
        controller = teach(Controller(space, seed=0), lambda choice: next(counter), 96)
    assert controller.best_score == 95


def test_the_entropy_bonus_keeps_it_exploring():
    def distinct(entropy):
        controller = teach(Controller([4] * 10, entropy=entropy, seed=0), matches, 1000)
        return len(np.unique(controller.ask(100), axis=0))

    assert distinct(0) < 10
    assert distinct(1) > 90


def test_an_early_collapse_is_reported():
    controller = teach(Controller([4] * 51, lr=5, seed=0), matches, 500)
    assert codes(controller) == ["search_collapsed"]
    assert matches(controller.mode) < 51


def test_a_stall_is_reported_and_withdrawn_when_scores_improve():
    controller = teach(Controller([4] * 51, seed=0), matches, 4800)
    assert codes(controller) == ["search_stalled"]
    assert codes(teach(controller, lambda choice: 60, 4832)) == []


def test_scores_that_never_differ_are_reported():
    assert codes(teach(Controller([4] * 9, seed=0), lambda choice: 0.1, 2000)) == ["search_flat"]


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        ([], {}, "A space is a list of sizes"),
        (4, {}, "A space is a list of sizes"),
        ([4, 0], {}, "Each size in a space must be a whole number"),
        ([["a", "b"]], {}, "Each size in a space must be a whole number"),
        ([10**15], {}, "GB of memory"),
        ({"a": []}, {}, "'a' has no options"),
        ({"a": "relu"}, {}, "must be a list"),
        ({"a": {"x", "y"}}, {}, "must be a list"),
        ({"a": [1, 2, 1]}, {}, "lists an option twice"),
        ([4], {"network": "ltsm"}, "Did you mean 'lstm'"),
        ([4], {"baseline": "moving_average"}, "Did you mean 'moving-average'"),
        ([4], {"batch": 1}, "no other score to compare"),
        ([4], {"lr": -1}, "lr must be a number"),
        ([4], {"outputs": "probs"}, "describe your own module"),
    ],
)
def test_bad_settings_are_explained(space, settings, message):
    with pytest.raises(ConfigError, match=message):
        Controller(space, **settings)


@pytest.mark.parametrize(
    ("space", "choices", "scores", "message"),
    [
        ([2, 2], [[0, 0], [0, 2]], [1, 2], r"\[0, 2\] is not in the space"),
        ([2, 2], [[0, -1]], [1], "not in the space"),
        ([2, 2], [[0, 0.5]], [1], "not in the space"),
        ([2, 2], [[0, 0], [0]], [1, 2], "each of 2 integers"),
        ([2, 2], [0, 0], 1, "a list of choices"),
        ([2, 2], [[0, 0]], [1, 2], "Expected 1 scores"),
        ([2, 2], [[0, 0], [0, 1]], [1, "2"], "must be one number"),
        (Permutation(3), [[0, 1, 1]], [1], "not in the space"),
        ({"a": [1, 2]}, [{"a": 3}], [1], "3 is not an option of 'a'"),
        ({"a": [1, 2]}, [{"b": 1}], [1], "must be a dict of a"),
        ({"a": [1, 2]}, {"a": 1}, 1, r"tell\(\[choice\], \[score\]\)"),
    ],
)
def test_a_bad_tell_is_explained_and_tells_nothing(space, choices, scores, message):
    controller = Controller(space, seed=0)
    with pytest.raises(ConfigError, match=message):
        controller.tell(choices, scores)
    assert (controller.evaluations, controller.best, controller.best_score) == (0, None, None)


def test_the_default_search_does_not_import_pytorch(tmp_path):
    code = "import sounder, sys; sounder.search(sum, [3, 3], budget=40, out='out')"
    code += "; print('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert done.stdout == "False\n"
