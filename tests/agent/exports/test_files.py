"""What is written, under which names, and what is refused."""

import errno
import pathlib
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from toy_envs import Cue
from toy_exports import CASES, VECTOR, CPolicy, Fourier, Noise, make_agent, numpy_policy
from toy_training import train

import sounder
from sounder._agent.exports import step
from sounder._cli import main, saved_agent


@pytest.fixture(scope="module")
def agent():
    return make_agent(Noise(VECTOR, spaces.Box(-9, 9, (2,))))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_and_a_program_in_c_or_c_plus_plus(agent, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    agent.save("saved")
    assert main(["export", "saved", "--out", "2 legs-v1.c"]) == 0
    assert (
        "Wrote 2 legs-v1.c and 2 legs-v1.h, and checked it against the agent with" in capsys.readouterr().out
    )
    (tmp_path / "main.cpp").write_text("""
#include <stdio.h>
#include "2 legs-v1.h"
int main(void) {
    float state[POLICY_2_LEGS_V1_STATE_SIZE] = {0}, observation[] = {999, 1000, 1002}, action[2];
    policy_2_legs_v1_act(observation, state, action);
    printf("%f %f", action[0], action[1]);
}""")
    subprocess.run(["cc", "main.cpp", "2 legs-v1.c", "-lm", "-Werror", "-pedantic"], check=True)
    action = np.float32(subprocess.check_output(["./a.out"]).split())
    np.testing.assert_allclose(action, agent.act([999, 1000, 1002]), atol=1e-4)


def test_keys_stay_text(tmp_path):
    keys = ["*/ \"a'\\", '"""\nraise SystemExit #{0}', "??/\nü\u2028"]
    observed = spaces.Dict([(key, spaces.Box(-1, 1, (1,))) for key in (*keys, 7, ("a", 1))])
    acted = spaces.Dict([(key, spaces.Tuple([spaces.Box(-9, 9, ())])) for key in keys])
    agent = make_agent(Noise(observed, acted))
    wanted = agent.act(observation := observed.sample())
    found = numpy_policy(agent.export(tmp_path / "policy.py")).act(observation)
    assert list(found) == keys
    np.testing.assert_allclose(list(found.values()), list(wanted.values()), atol=1e-4)
    in_c = CPolicy(agent.export(tmp_path / "policy.c"), observed).act(observation)
    np.testing.assert_allclose(in_c, np.ravel(list(wanted.values())), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "words"), [('a"b.c', "cannot include"), ("policy.h", "Export to .*policy.c")]
)
def test_a_name_that_cannot_work(agent, name, words, tmp_path):
    with pytest.raises(sounder.ConfigError, match=words):
        agent.export(tmp_path / name)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("mine", "name"), [("train.py", "train.py"), ("robot.h", "robot.c"), ("a.onnx", "a.onnx")]
)
def test_only_an_export_is_replaced(agent, mine, name, tmp_path):
    agent.export(tmp_path / name)
    agent.export(tmp_path / name)
    (tmp_path / mine).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(sounder.ConfigError, match=f"{mine} exists and is not an export"):
        agent.export(tmp_path / name)
    assert contents(tmp_path) == before


def test_neither_a_saved_agent_nor_another_exports_header_is_replaced(agent, tmp_path):
    saved = agent.save(tmp_path / "agent.safetensors")
    agent.export(tmp_path / "policy.c")
    before = contents(tmp_path)
    with pytest.raises(sounder.ConfigError, match="exists and is not an export"):
        agent.export(saved)
    if not (tmp_path / "policy.C").exists():  # It does where the disk ignores case.
        with pytest.raises(sounder.ConfigError, match=r"is the header of .*policy\.c"):
            agent.export(tmp_path / "policy.C")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["policy.c", "policy.onnx"])
def test_another_agents_export_is_kept(agent, name, tmp_path, caplog):
    agent.export(tmp_path / name)
    before = contents(tmp_path)
    make_agent(Noise(VECTOR, spaces.Box(-1, 1, (2,)))).export(tmp_path / name)
    assert contents(tmp_path / f"{name}.earlier/1") == before
    assert (tmp_path / name).read_bytes() != before[name]
    assert "held another policy" in caplog.text


def test_a_run_replaces_its_own_export(tmp_path):
    file = tmp_path / "policy.py"
    run = train(Cue, "a2c", 128, on_update=lambda update: update.agent.export(file) and None)
    run.agent.export(file)
    sounder.load(run.agent.save(tmp_path / "saved")).export(file)
    assert contents(tmp_path).keys() == {"policy.py", "saved"}


def test_the_command_gives_every_agent_a_file_of_its_own(agent, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("agent.v1", "agent.v2"):
        assert main(["export", str(agent.save(name))]) == 0
    assert len(list(tmp_path.glob("*.onnx"))) == 2
    monkeypatch.setattr(
        saved_agent, "agent", lambda _: dict.fromkeys(["1", "a b", "Red", "red", "blue"], agent)
    )
    assert main(["export", "game", "--out", "p.py"]) == 0
    assert {path.stem for path in tmp_path.glob("*.py")} == {"p_1", "p_1_1", "p_2", "p_3", "p_blue"}


@pytest.mark.parametrize("earlier", [False, True])
def test_a_full_disk_leaves_source_and_header_as_they_were(agent, earlier, tmp_path, monkeypatch):
    if earlier:
        make_agent(*CASES["masked n-step Q"]).export(tmp_path / "policy.c")
    before, replace = contents(tmp_path), pathlib.Path.replace

    def fail_on_the_source(path, target):
        if target.suffix == ".c":
            raise OSError(errno.ENOSPC, "No space left")
        return replace(path, target)

    monkeypatch.setattr(pathlib.Path, "replace", fail_on_the_source)
    with pytest.raises(sounder.CheckpointError, match="No space left"):
        agent.export(tmp_path / "policy.c")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["policy.c", "policy.py", "policy.onnx"])
def test_an_export_that_acts_otherwise_is_not_written(agent, name, tmp_path, monkeypatch):
    best = step._best
    monkeypatch.setattr(step, "_best", lambda *arguments: 0.9 * best(*arguments))
    with pytest.raises(sounder.SounderError, match=r"The export's action is .* nothing was written"):
        agent.export(tmp_path / name)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(("name", "missing"), [("policy.c", "C compiler"), ("policy.onnx", "onnxruntime")])
def test_with_nothing_to_check_it_with(agent, name, missing, tmp_path, monkeypatch):
    checked = agent.export(tmp_path / "checked" / name)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match=f"not checked .* {missing}"):
        assert agent.export(tmp_path / name).read_bytes() == checked.read_bytes()


def test_a_network_that_did_not_compile_is_told_why(tmp_path):
    agent = make_agent(*CASES["own network"][:2], Fourier)
    with pytest.raises(sounder.ConfigError, match=r"exported to \.c, and your network .*toy_exports\.py:\d+"):
        agent.export(tmp_path / "policy.c")
    assert contents(tmp_path) == {}
