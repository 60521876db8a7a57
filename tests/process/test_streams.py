import errno
import io
import os
import subprocess
import sys

import pytest
from toy_workers import importing_tests

from sounder._process import streams
from sounder._runs.folder import RunFolder

SCRIPT = """
import sys, sounder, victims

class Chatty(victims.Victim):
    def step(self, action):
        if self.steps % 50 == 49:
            print("a step", flush=True)
            print("a step", file=sys.stderr)
        return super().step(action)

def score(choice):
    print(choice, flush=True)
    return choice.sum()

run = victims.train(Chatty, steps=768, workers=2, max_restarts=0, on_update=print, out="run")
assert run.metrics[-1]["return_mean"] == 10
assert not sounder.search(score, [3, 3], budget=20, seed=0).failures
"""


def run_with(fault, folder, *arguments):
    """The exit code of Python with these arguments, when both of its output streams have the fault."""
    reader, writer = os.pipe()
    os.close(reader)
    if fault == "hung up":
        os.close(writer)
        reader, writer = os.openpty()
        os.close(reader)
    redirection = {"closed": "<&- >&- 2>&-", "full": ">/dev/full 2>&1"}.get(fault, "")
    variables = {name: value for name, value in importing_tests().items() if name != "PYTHONUNBUFFERED"}
    with open(writer, "wb") as output:
        command = ["sh", "-c", f'exec "$@" {redirection}', "sh", sys.executable, *arguments]
        return subprocess.call(command, cwd=folder, env=variables, stdout=output, stderr=output)


@pytest.mark.parametrize("fault", ["closed", "hung up"])  # The commands below meet the other faults.
@pytest.mark.slow
def test_a_script_goes_on_without_its_output(fault, tmp_path):
    assert run_with(fault, tmp_path, "-c", SCRIPT) == 0
    assert RunFolder(tmp_path / "run").checkpoint_steps()[-1] == 768


@pytest.mark.parametrize(
    ("fault", "words", "code"),
    [
        ("no reader", "train a2c victims:Victim --steps 64 --workers 1", 0),
        ("full", "train a2c victims:Victim --steps 64 --seeds 1", 0),
        ("full", "search builtins:sum --space 3x3 --budget 20", 0),
        ("no reader", "train a2c victims:Victim --steps many", 2),
    ],
)
@pytest.mark.slow
def test_a_command_keeps_its_exit_code(fault, words, code, tmp_path):
    assert run_with(fault, tmp_path, "-m", "sounder", *words.split()) == code


def test_output_comes_back_when_there_is_room_again(monkeypatch):
    class Disk(io.StringIO):
        def write(self, text):
            if "lost" in text:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(text)

    monkeypatch.setattr(sys, "stdout", disk := Disk())
    with streams.forgiving(), streams.forgiving():
        sys.stdout.writelines(["before "])
        print("lost ", end="")
        print("after")
        assert disk.getvalue() == "before after\n"
        disk.close()
        print("closed", flush=True)
    assert sys.stdout is disk
