import signal

import pytest
from victims import Command, eventually

import sounder
from sounder._cli import main
from sounder._process.save_signal import SaveSignal
from sounder._runs.folder import RunFolder


def warn():
    assert signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL, "it would kill this process"
    signal.raise_signal(signal.SIGUSR1)


def test_the_innermost_listener_hears_it():
    with SaveSignal() as outer:
        with SaveSignal() as inner:
            warn()
        assert (outer.save_requested, inner.save_requested) == (False, True)
        warn()
        assert outer.save_requested
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_a_users_own_handler_stays():
    heard = []
    previous = signal.signal(signal.SIGUSR1, lambda *arguments: heard.append(1))
    try:
        with SaveSignal() as listener:
            warn()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (heard, listener.save_requested) == ([1], False)


def test_a_search_saves_and_goes_on(tmp_path):
    saved = []

    def score(choice):
        saved.append(sounder.Controller.load(tmp_path / "controller.safetensors").evaluations)
        if len(saved) == 8:
            warn()
        return choice.sum()

    sounder.search(score, [4] * 9, budget=16, batch=4, seed=0, out=tmp_path, progress=False)
    assert saved == [0] * 8 + [8] * 8


def test_a_command_outlives_it_while_starting(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import signal\n"
        "from victims import Victim\n"
        "assert signal.getsignal(signal.SIGUSR1) != signal.SIG_DFL\n"
        "signal.raise_signal(signal.SIGUSR1)\n"
    )
    flags = ["--steps", "1", "--workers", "1", "--out", str(tmp_path / "run")]
    assert main(["train", "a2c", f"{tmp_path / 'slow.py'}:Victim", *flags]) == 0


@pytest.mark.slow
def test_each_of_several_seeds_saves_and_goes_on(tmp_path):
    folders = [RunFolder(tmp_path / f"seed-{seed}") for seed in (0, 1)]
    flags = ["--seeds", 2, "--jobs", 2, "--steps", "1G", "--checkpoint-seconds", 1000, "--out", tmp_path]
    with Command("train", "a2c", "victims:Victim", *flags) as command:
        eventually(lambda: all(folder.metrics() for folder in folders))
        for processes in ([command], [command, *command.family()]):
            before = [folder.checkpoint_steps()[-1] for folder in folders]
            for process in processes:
                process.send_signal(signal.SIGUSR1)
            for folder, steps in zip(folders, before, strict=True):
                eventually(lambda folder=folder, steps=steps: folder.checkpoint_steps()[-1] > steps)
            eventually(
                lambda: all(each.metrics()[-1]["steps"] > each.checkpoint_steps()[-1] for each in folders)
            )
        assert command.poll() is None
