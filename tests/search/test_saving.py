"""Saved controllers, search folders and resuming."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import sounder
from sounder import CheckpointError, ConfigError, Controller, Permutation
from sounder._runs import checkpoints
from sounder._search.folder import read_search

FIXTURES = Path(__file__).parent / "fixtures"
SPACE = [4] * 20
NAMED = {"width": [8, 16, 32], "activation": ["relu", "tanh"]}


def search(function, out, space=SPACE, **settings):
    return sounder.search(
        function, space, out=out, **{"budget": 100, "seed": 0, "progress": False} | settings
    )


def interrupted_after(count):
    calls = iter(range(count))

    def score(choice):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return choice.sum()

    return score


def advance(controller, count):
    choices = controller.ask(count)
    controller.tell(choices, [None if choice[0] == 1 else choice[:3].sum() for choice in choices])
    return np.array(choices)


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        (SPACE, {}),
        (SPACE, {"baseline": "moving-average", "maximize": False, "lr": 5}),
        (SPACE, {"network": "lstm"}),
        (Permutation(6), {}),
    ],
)
def test_a_loaded_controller_goes_on_exactly_as_the_saved_one(tmp_path, torch, space, settings):
    controller = Controller(space, batch=8, seed=0, **settings)
    for _ in range(9):
        advance(controller, 5)
    controller.save(tmp_path / "new/controller")
    loaded = Controller.load(tmp_path / "new/controller")
    assert (loaded.best_score, loaded.findings) == (controller.best_score, controller.findings)
    for _ in range(9):
        assert np.array_equal(advance(loaded, 5), advance(controller, 5))


def test_a_users_module_is_asked_for_again_and_must_fit(tmp_path, torch):
    path, inputs = tmp_path / "controller", torch.ones(3)
    controller = Controller(SPACE, network=torch.nn.Linear(3, 80), inputs=inputs, seed=0)
    advance(controller, 70)
    controller.save(path)
    with pytest.raises(ConfigError, match="Pass one like it as network="):
        Controller.load(path)
    with pytest.raises(ConfigError, match=r"network\.bias differs"):
        Controller.load(path, network=torch.nn.Linear(3, 80, bias=False), inputs=inputs)
    loaded = Controller.load(path, network=torch.nn.Linear(3, 80), inputs=inputs)
    for _ in range(2):
        assert np.array_equal(advance(loaded, 40), advance(controller, 40))


def test_options_that_are_code_are_asked_for_again(tmp_path):
    path, space = tmp_path / "controller", {"pick": [min, max], "shape": [(1, 2), (3, 4)]}
    controller = Controller(space, seed=0)
    controller.save(path)
    with pytest.raises(ConfigError, match="Pass it again as space="):
        Controller.load(path)
    with pytest.raises(ConfigError, match="was made with space="):
        Controller.load(path, space=space | {"pick": [max, min]})
    assert Controller.load(path, space=space).ask() == controller.ask()


def test_a_missing_damaged_or_newer_file_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "controller"
    with pytest.raises(CheckpointError, match="Could not read"):
        Controller.load(path)
    with monkeypatch.context() as later:
        later.setattr(checkpoints, "FORMAT", checkpoints.FORMAT + 1)
        Controller(SPACE).save(path)
        search(sum, tmp_path / "out")
    with pytest.raises(CheckpointError, match="Upgrade Sounder"):
        Controller.load(path)
    with pytest.raises(CheckpointError, match="Upgrade Sounder"):
        search(sum, tmp_path / "out", resume=True)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="is damaged"):
        Controller.load(path)


def test_the_folder_reads_back_as_the_result(tmp_path):
    result = search(lambda choice: 1 / (choice["width"] - 8), tmp_path, NAMED, maximize=False)
    saved = read_search(tmp_path)
    assert (saved.curve, saved.findings, saved.stop_reason) == (result.curve, result.findings, "budget")
    assert (saved.best["options"], saved.best["score"]) == (result.best, 1 / 24)
    assert (saved.settings["budget"], saved.settings["workers"]) == (100, 1)
    assert Controller.load(tmp_path / "controller.safetensors").mode == result.mode


def test_an_interrupted_search_resumes_as_if_it_had_never_stopped(tmp_path):
    with pytest.raises(KeyboardInterrupt) as caught:
        search(interrupted_after(43), tmp_path, resume="auto")
    assert (caught.value.result.evaluations, read_search(tmp_path).stop_reason) == (43, "interrupted")
    resumed = search(interrupted_after(57), tmp_path, resume="auto", seed=None)
    assert np.array_equal(resumed.choices, search(sum, None).choices)


def test_a_finished_search_can_be_asked_again_or_extended(tmp_path):
    first = search(sum, tmp_path, lr=0.2, batch=8)
    assert search(interrupted_after(0), tmp_path, resume=True).best_score == first.best_score
    longer = search(interrupted_after(50), tmp_path, resume=True, budget=150, lr=0.2, batch=8)
    assert np.array_equal(longer.choices, search(sum, None, budget=150, lr=0.2, batch=8).choices)


def test_repeats_are_skipped_across_a_resume(tmp_path):
    search(sum, tmp_path, [3, 3], budget=5, skip_repeats=True)
    result = search(sum, tmp_path, [3, 3], skip_repeats=True, resume=True, lr=0.01)
    assert len(set(map(tuple, result.choices))) == result.evaluations == 9


def test_a_killed_search_repeats_no_evaluation_that_had_ended(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, signal, sounder\n"
        "def score(choice):\n"
        "    if open('out/evaluations.jsonl').read().count('\\n') >= 30:\n"
        "        os.kill(caller, signal.SIGKILL)\n"
        "    return choice.sum()\n"
        "caller = os.getpid()\n"
        "sounder.search(score, [4] * 20, budget=100, lr=0.01, workers=2, seed=0, out='out')\n"
    )
    killed = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True)
    assert killed.returncode == -signal.SIGKILL
    log = tmp_path / "out/evaluations.jsonl"
    ended = [json.loads(line)["choice"] for line in log.read_text().splitlines()]
    assert len(ended) >= 30
    log.write_text(log.read_text() + '{"proposal": 99, "sco')

    result = search(interrupted_after(100 - len(ended)), tmp_path / "out", lr=0.01, resume=True)
    assert np.array_equal(result.choices[: len(ended)], ended)
    assert len(set(map(tuple, result.choices))) == result.controller.evaluations == 100
    assert read_search(tmp_path / "out").curve == result.curve


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data.replace(b'logged\\": 96', b'logged\\": 16'),
    ],
    ids=["empty", "array", "header"],
)
def test_a_damaged_controller_is_rebuilt_from_the_log(tmp_path, damage):
    first, file = search(sum, tmp_path, budget=96), tmp_path / "controller.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(UserWarning, match="Rebuilding the controller"):
        rebuilt = search(interrupted_after(0), tmp_path, budget=96, resume=True)
    assert np.array_equal(rebuilt.controller.ask(), first.controller.ask())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "already holds a search"),
        ({"resume": True, "space": [4] * 21}, "was made with space="),
        ({"resume": True, "maximize": False}, "was made with maximize=true, not false"),
    ],
)
def test_a_folder_is_not_overwritten_or_resumed_as_another_search(tmp_path, settings, message):
    search(sum, tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ConfigError, match=message):
        search(sum, tmp_path, **settings)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_folder_without_a_search_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="holds other files"):
        search(sum, tmp_path)
    with pytest.raises(ConfigError, match="There is no search"):
        search(sum, tmp_path, resume=True)


def test_a_folder_of_format_1_opens_and_resumes(tmp_path):
    """Its function was `width + (activation == "tanh")`, which raised for a width of 8."""
    out = shutil.copytree(FIXTURES / "format-1/search", tmp_path / "out")
    saved = read_search(out)
    assert (saved.best["score"], saved.curve[-1]["evaluations"]) == (33, 12)
    assert [finding.code for finding in saved.findings] == ["search_failures"]
    result = search(lambda choice: 0, out, NAMED, budget=13, resume=True)
    assert (result.best, result.evaluations) == ({"width": 32, "activation": "tanh"}, 13)


@pytest.mark.parametrize("network", ["independent", "lstm"])
def test_a_controller_of_format_1_opens_and_goes_on(torch, network):
    """It was told 100 scores, each the number of matches with [2, 0, 1]."""
    controller = Controller.load(FIXTURES / f"format-1/{network}.safetensors")
    assert (controller.mode.tolist(), controller.best_score, controller.evaluations) == ([2, 0, 1], 3, 100)
    controller.tell(controller.ask(4), [0, 1, 2, 3])
    assert controller.updates == 13
