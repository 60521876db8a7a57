import contextlib
import json
import os
import shutil
import sys
import warnings

import pytest
from victims import Victim, assert_whole, train

import sounder
from sounder._cli import main
from sounder._runs import seal
from sounder._runs.checkpoints import FORMAT, Saved
from sounder._runs.folder import RunFolder
from sounder._training.saved_policies import read_saved

A2C = sounder.A2C(rollout=25)


@pytest.fixture
def run(tmp_path):
    """A folder with checkpoints at steps 100, 200 and 300."""
    return train("CartPole-v1", A2C, steps=300, checkpoint_seconds=0, out=tmp_path / "run").path


def checkpoint(run, steps=300):
    return run / "checkpoints" / f"{steps:012d}"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def replace(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def remove_seal(file):
    """As the first release wrote it, or as someone would who means an edit to go unnoticed."""
    file.write_text(json.dumps(seal.unsealed(json.loads(file.read_text()), file)))


@contextlib.contextmanager
def room_for(size):
    """No file, shared memory included, can grow past `size` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_save_leaves_a_run_that_goes_on(tmp_path, monkeypatch):
    live, copies = tmp_path / "run", []

    def after_a_copy(function):
        def wrapper(*arguments, **named):
            copies.append(shutil.copytree(live, tmp_path / str(len(copies))))
            return function(*arguments, **named)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        train(algo=A2C, steps=100, keep_checkpoints=1, out=live)
    assert len(copies) > 15
    for copy in copies:
        for steps in RunFolder(copy).checkpoint_steps():
            sounder.load(copy, checkpoint=steps)
        if (copy / "config.toml").exists():
            resumed = sounder.resume(copy, env=Victim, steps=200)
        else:
            resumed = train(algo=A2C, steps=200, out=copy, resume="auto")
        assert_whole(copy, resumed)
        assert resumed.agent.module.state_dict()["policy.weight"].shape == (2, 8)
        assert not list(copy.rglob("*.partial"))


def test_a_full_disk_is_an_error_and_the_last_checkpoint_stands(run):
    with pytest.raises(sounder.CheckpointError, match="Could not write"), contextlib.ExitStack() as stack:
        sounder.resume(run, steps=1000, on_update=lambda update: stack.enter_context(room_for(2000)))
    assert RunFolder(run).checkpoint_steps() == [100, 200, 300]
    assert_whole(run, sounder.resume(run, steps=500, on_update=lambda update: None))


def inflate(path, size):
    if sys.platform == "win32":
        pytest.skip("Windows would write every byte, and fill the disk")
    os.truncate(path, size)


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


DAMAGE = {
    "cut short": lambda folder: os.truncate(folder / "arrays.safetensors", 500),
    "one bit": lambda folder: flip_last_byte(folder / "arrays.safetensors"),
    "no arrays": lambda folder: (folder / "arrays.safetensors").unlink(),
    "empty state": lambda folder: (folder / "state.json").write_text(""),
    "other json": lambda folder: (folder / "state.json").write_text("[1]"),
    "one digit": lambda folder: replace(folder / "state.json", '"steps": 300', '"steps": 100'),
    "huge state": lambda folder: inflate(folder / "state.json", 10**9),
    "huge arrays": lambda folder: inflate(folder / "arrays.safetensors", 10**13),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, damage):
    damage(checkpoint(run))
    with pytest.raises(sounder.CheckpointError):
        sounder.load(run, checkpoint=300)
    with pytest.warns(UserWarning, match="Using the checkpoint at step 200"):
        resumed = sounder.resume(run, steps=400)
    assert [row["steps"] for row in resumed.metrics] == [100, 200, 300, 400]
    assert_whole(run, resumed)
    assert read_saved(run, 300).first.state["run"]["steps"] == 300


def test_a_run_with_no_whole_checkpoint_is_left_as_it_is(run):
    for steps in (100, 200, 300):
        DAMAGE["one bit"](checkpoint(run, steps))
    before = contents(run)
    with (
        pytest.warns(UserWarning, match="checksum"),
        pytest.raises(sounder.CheckpointError, match="checksum"),
    ):
        train("CartPole-v1", A2C, out=run, resume="auto")
    assert contents(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("part", ["agent", "run"])
@pytest.mark.parametrize("value", [None, "text", [], {}])
def test_any_field_of_a_checkpoint_may_be_wrong_without_a_traceback(run, part, value, capsys):
    remove_seal(file := checkpoint(run) / "state.json")
    state, codes = json.loads(file.read_text()), set()
    for key in state[part]:
        copy = shutil.copytree(run, run.with_name(key))
        (checkpoint(copy) / file.name).write_text(json.dumps(state | {part: state[part] | {key: value}}))
        codes.add(main(["resume", str(copy), "--steps", "400"]))
    assert 1 in codes
    assert "damaged" in capsys.readouterr().err


def test_a_changed_digit_in_a_saved_agent_is_noticed(run):
    sounder.load(run).save(file := run / "agent.safetensors")
    assert b"[8]" in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(b"[8]", b"[9]", 1))
    with pytest.raises(sounder.CheckpointError, match="checksum"):
        sounder.load(file)


def add_checkpoints(folder, scores):
    for steps, score in scores.items():
        folder.add_metrics({"steps": steps, "return_mean": score})
        folder.add_checkpoint(steps, Saved({"at": steps}, {}), score, keep=2)


BEST_DAMAGE = {
    "cut short": lambda file: os.truncate(file, 9),
    "score": lambda file: replace(file, "7.5", "0.5"),
    "steps": lambda file: replace(file, '"steps": 1', '"steps": 3'),
    "no such checkpoint": lambda file: file.write_text('{"steps": 8, "score": 7.5}'),
    "no score": lambda file: file.write_text('{"steps": 1}'),
}


@pytest.mark.parametrize("damage", BEST_DAMAGE.values(), ids=BEST_DAMAGE)
def test_damage_to_best_json_is_noticed_and_does_not_lose_the_best(tmp_path, damage):
    add_checkpoints(folder := RunFolder(tmp_path), {1: 7.5, 2: 3.0, 3: 4.0})
    damage(tmp_path / "checkpoints" / "best.json")
    with pytest.warns(UserWarning, match="best.json is damaged"):
        assert folder.read_checkpoint("best", 1e9).state["at"] == 1
    with pytest.warns(UserWarning, match="best.json is damaged"):
        folder.rewind(3)
    with warnings.catch_warnings(action="error"):
        add_checkpoints(folder, {4: 5.0, 5: 6.0})
        assert (folder.best(), folder.checkpoint_steps()) == ({"steps": 1, "score": 7.5}, [1, 4, 5])


def test_the_next_best_takes_over_from_a_checkpoint_that_is_set_aside(tmp_path):
    add_checkpoints(folder := RunFolder(tmp_path), {1: 3.0, 2: 7.5})
    folder.rewind(1)
    assert folder.best() == {"steps": 1, "score": 3.0}


def test_a_row_that_was_cut_short_is_dropped(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 4')
    assert_whole(run, sounder.resume(run, steps=400))


def test_a_newer_format_is_refused_and_not_passed_over(run):
    replace(checkpoint(run) / "state.json", f'"format": {FORMAT}', '"format": 99')
    for opener in (sounder.load, sounder.resume):
        with pytest.raises(sounder.CheckpointError, match=r"format 99.*Upgrade"):
            opener(run)
    replace(run / "config.toml", f"format = {FORMAT}", "format = 98")
    with pytest.raises(sounder.CheckpointError, match=r"format 98.*Upgrade"):
        sounder.resume(run)


def test_an_oversized_config_is_refused_with_its_size(run):
    inflate(run / "config.toml", 2 * 10**9)
    with pytest.raises(sounder.ConfigError, match="2,000 MB"):
        sounder.resume(run)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("comment", ["", "# naïve ×\N{NO-BREAK SPACE}学习 ▁▂▃ §§¶¶ \n"])
def test_a_config_from_windows_means_the_same(run, encoding, comment):
    folder = RunFolder(run)
    clean, text = folder.config(), folder.config_file.read_text()
    folder.config_file.write_text(comment + text, encoding, newline="\r\n")
    assert folder.config() == clean


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("seed\N{NO-BREAK SPACE}= 1".encode(), "line 1.*without the no-break space"),
        ("\nseed = \N{ZERO WIDTH SPACE}1\n".encode(), "line 2.*without the zero width space"),
        ("seed = 1 # naïve".encode("latin-1"), "is not UTF-8 text"),
        (b"", "is empty"),
    ],
)
def test_a_config_that_only_looks_right_is_refused_with_the_cause(tmp_path, data, words):
    (tmp_path / "config.toml").write_bytes(data)
    with pytest.raises(sounder.ConfigError, match=words):
        RunFolder(tmp_path).config()


@pytest.mark.parametrize(("text", "words"), [("\n", "is empty"), ("seed = 1\nsteps = 1M\n", "'steps = 1M'")])
def test_a_damaged_config_is_refused_with_its_line(run, text, words):
    (run / "config.toml").write_text(text)
    with pytest.raises(sounder.ConfigError, match=words):
        sounder.resume(run)


def test_oversized_metrics_are_refused_without_being_read(run):
    inflate(run / "metrics.jsonl", 10**11)
    with pytest.raises(sounder.CheckpointError, match="damaged at line 4"):
        sounder.resume(run, steps=400)


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": sounder.PPO(rollout=10**12)},
        {"envs": 10**12},
        {"workers": 10**6, "envs": 10**6},
        {"model": sounder.Model(hidden=(10**7, 10**7))},
    ],
    ids=["rollout", "envs", "workers", "model"],
)
def test_what_cannot_fit_in_memory_is_refused_with_the_figure(settings, tmp_path):
    with pytest.raises(sounder.ConfigError, match=r"would take [\d,.]+ GB of memory, and there is"):
        train(**settings, out=tmp_path)
    assert not RunFolder(tmp_path).holds_run()


def test_too_little_shared_memory_is_refused_with_the_figure():
    with pytest.raises(sounder.ConfigError, match=r"[\d.]+ MB of shared memory"), room_for(5_000_000):
        train(algo=sounder.A2C(rollout=100_000), workers=2)


def test_a_folder_that_holds_a_run_is_not_overwritten(run):
    before = contents(run)
    with pytest.raises(sounder.ConfigError, match="already holds a run"):
        train(out=run)
    assert contents(run) == before


def test_a_folder_cannot_be_resumed_while_it_is_being_written(run):
    with pytest.raises(sounder.ConfigError, match="Another run is writing"):
        sounder.resume(run, steps=400, on_update=lambda update: sounder.resume(run, on_update=print))


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("config.toml", 'env = "CartPole-v1"', 'env = "TRAP"'),
        ("config.toml", 'env = "CartPole-v1"', 'env = "CartPole-v1"\neval_env = "TRAP"'),
        ("config.toml", 'env = "CartPole-v1"', 'env = "CartPole-v1"\nencoder = "TRAP"'),
        ("config.toml", 'env = "CartPole-v1"', 'code = {env = "TRAP"}'),
        ("config.toml", "[model]", '[model]\nencoder = "TRAP"'),
        ("config.toml", 'name = "a2c"', 'name = "TRAP"'),
        ("checkpoints/000000000300/state.json", '"encoder": null', '"encoder": "TRAP"'),
        ("checkpoints/000000000300/state.json", '"code": {}', '"code": {"model": "TRAP"}'),
    ],
)
def test_opening_someone_elses_run_runs_no_code_that_it_names(run, file, old, new):
    (run / "trap.py").write_text(f"open({str(run / 'sprung')!r}, 'w')\nmake = None")
    remove_seal(checkpoint(run) / "state.json")
    replace(run / file, old, new.replace("TRAP", f"{run.as_posix()}/trap.py:make"))
    config = ["--config", str(run / "config.toml"), "--out", str(run / "new"), "--steps", "1"]
    assert main(["resume", str(run), "--steps", "400"]) != 0
    main(["eval", str(run), "--episodes", "1"])
    main(["train", "a2c", "CartPole-v1", *config])
    assert not (run / "sprung").exists()


def test_saving_waits_for_files_that_another_program_has_open(tmp_path, monkeypatch):
    """As on Windows, each rename is refused at first."""
    refused = []

    def refusing(function):
        def wrapper(source, target):
            if (source, target) in refused[-1:]:
                return function(source, target)
            refused.append((source, target))
            error = PermissionError(13, "It is being used by another process")
            error.winerror = 32
            raise error

        return wrapper

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    assert_whole(tmp_path, train(algo=A2C, steps=100, checkpoint_seconds=0, keep_checkpoints=1, out=tmp_path))


def test_a_reader_in_a_checkpoint_does_not_stop_a_run(tmp_path):
    train(algo=A2C, steps=100, keep_checkpoints=1, out=tmp_path)
    with contextlib.ExitStack() as readers:
        for file in tmp_path.glob("checkpoints/*/arrays.safetensors"):
            readers.enter_context(file.open("rb"))
        assert_whole(tmp_path, sounder.resume(tmp_path, env=Victim, steps=200))
    sounder.resume(tmp_path, env=Victim, steps=300)
    assert len(RunFolder(tmp_path).checkpoint_steps()) <= 2
    assert not list(tmp_path.glob("checkpoints/.*"))
