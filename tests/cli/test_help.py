"""The commands that train have a short help, and all their flags one flag away."""

import re

import pytest

from sounder._algorithms.registry import NAMED
from sounder._cli import main
from sounder._config import schema


@pytest.fixture
def flags_in(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def run(line):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
        run.text = capsys.readouterr().out
        return set(re.findall(r"^  (--[\w-]+)", run.text, re.MULTILINE))

    return run


@pytest.mark.parametrize("command", ["train", "tune", "imitate", "resume"])
def test_help_has_a_dozen_flags_and_names_the_way_to_the_rest(command, flags_in):
    every, usual = flags_in(f"{command} --help-all"), flags_in(f"{command} --help")
    assert "--steps" in usual
    assert len(usual) <= 12
    assert len(flags_in.text.splitlines()) <= 32
    assert "--help-all" in flags_in.text
    assert usual | {"--max-restarts", "--gamma"} <= every


@pytest.mark.parametrize("name", NAMED)
def test_help_has_the_flags_of_the_chosen_algorithm_and_of_no_other(name, flags_in):
    own, every = (
        {f"--{setting}".replace("_", "-") for kind in kinds for setting in schema.names(kind)}
        for kinds in ([NAMED[name]], NAMED.values())
    )
    assert flags_in(f"train {name} --help") & every == own


def test_help_finds_the_algorithm_wherever_it_stands_and_suits_a_log(flags_in):
    assert flags_in("train -h --steps 5 NStep_Q CartPole-v1") == flags_in("train nstep-q --help")
    assert "--clip" in flags_in("tune ppo --help")
    assert {"--observations", "--workers"} & flags_in("train iql --help") == {"--observations"}
