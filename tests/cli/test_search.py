import json
from pathlib import Path

import pytest

from sounder._cli import main

CODE = """
SPACE = {"pick": [min, max], "size": [1, 5]}

def named(choice):
    return choice["pick"](choice["size"], 3)

def total(choice):
    return choice.sum()

def ordered(choice):
    return (choice == [2, 0, 1]).sum()

def broken(choice):
    return 1 / 0

def interrupted(choice):
    raise KeyboardInterrupt
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text(CODE)

    def run(words):
        return main(["search", *words.split(), "--seed", "0"]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("words", "best"),
    [
        ("job.py:named --workers 2", {"pick": "max", "size": 5}),
        ("job.py:named --space job.py:SPACE --minimize", {"pick": "min", "size": 1}),
        ("job.py:total --space 3x4", [3, 3, 3]),
        ("job.py:total --space 2,5 --skip-repeats", [1, 4]),
        ("job.py:ordered --space permutation:3", [2, 0, 1]),
    ],
)
def test_it_finds_the_best_in_each_form_of_space(command, words, best):
    code, out, _ = command(f"{words} --budget 0.2k --json")
    result = json.loads(out)
    assert (code, result["best"]) == (0, best)
    assert Path(result["path"]).parent == Path("runs")
    assert len(Path(result["path"], "evaluations.jsonl").read_text().splitlines()) == result["evaluations"]


def test_ctrl_c_says_how_to_go_on(command):
    code, _, err = command("job.py:interrupted --space 3x4 --budget 20 --out here")
    assert code == 130
    assert "--out here --resume" in err
    code, out, err = command("job.py:total --space 3x4 --budget 20 --out here --resume --no-progress")
    assert (code, err) == (0, "")
    assert "evaluations  20" in out


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("job.py:broken --budget 5", 1, "return 1 / 0"),
        ("job.py:totl --budget 5", 2, "Did you mean 'total'"),
        ("job.py:total --budget 5 --space big", 2, "--space must be sizes"),
        ("job.py:total --budget few", 2, "budget must be a whole number"),
        ("job.py:total --budget 5 --resume", 2, "--resume needs --out"),
        ("math:fsum --budget 5", 2, "Define SPACE in math"),
    ],
)
def test_errors_have_a_message_and_an_exit_code(command, words, code, message):
    found, out, err = command(words)
    assert (found, out) == (code, "")
    assert message in err
