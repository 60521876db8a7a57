import io
import re
import sys

import pytest

import sounder

CELLS = [
    """
import os, signal
import gymnasium as gym, numpy as np, sounder

class InACell(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action), True, False, {}

run = sounder.train(InACell, "a2c", steps=6144, workers=2)
""",
    "int(run.agent.act([0]))",
    """
def press_stop(update):
    if update.steps > 1000:
        os.killpg(0, signal.SIGINT)  # As the kernel's manager does.

sounder.train(InACell, "a2c", steps="1G", workers=2, on_update=press_stop, out="run")
""",
    "import sys; kept = sys.last_value.run\n"
    "kept.stop_reason, kept.steps > 1000, sounder.load('run').act([0]) in (0, 1)",
]


@pytest.mark.slow
def test_a_notebook_trains_on_a_class_in_a_cell_and_keeps_an_interrupted_run(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    nbclient.NotebookClient(notebook, allow_errors=True, startup_timeout=200).execute(cwd=tmp_path)
    trained, acted, stopped, kept = (cell.outputs for cell in notebook.cells)
    (display,) = (output.data for output in trained if output.output_type == "display_data")
    assert display["text/plain"].startswith("6,144 steps (100%) | return")
    assert display["text/html"].startswith('<progress value="1.000">')
    assert "2 workers" in trained[0].text
    assert acted[0].data["text/plain"] == "1"
    assert "sys.last_value.run" in stopped[-1].evalue
    assert kept[0].data["text/plain"] == "('interrupted', True, True)"


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def test_a_terminal_gets_a_live_line_and_its_cursor_back(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    sounder.train("CartPole-v1", "a2c", steps=6144, workers=1)
    assert re.search(r"6,144 steps \(100%\) \| return [\d.]+ [▁-█]+ \|", terminal.getvalue())
    assert terminal.getvalue().endswith("\x1b[?25h")


def test_a_log_gets_plain_lines(capsys):
    sounder.train("CartPole-v1", "a2c", steps=6144, workers=1)
    out, errors = capsys.readouterr()
    assert (out, errors.isascii(), "\x1b" in errors, "\r" in errors) == ("", True, False, False)
    assert errors.splitlines()[-1].startswith("6,144 steps (100%)")
