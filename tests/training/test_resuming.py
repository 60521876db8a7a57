import tomllib

import pytest
from toy_envs import Endless
from toy_training import pinned, train

import sounder


@pytest.mark.parametrize(("given", "lock"), [({"lock": False}, False), ({"gamma": 0.5}, True)])
def test_a_setting_that_is_named_applies_even_if_it_is_the_default(given, lock, tmp_path):
    train(Endless, pinned("a3c", lock=True), 64, out=tmp_path)
    sounder.resume(tmp_path, env=Endless, algo=sounder.A3C(**given), steps=128, progress=False)
    assert tomllib.loads((tmp_path / "config.toml").read_text())["algo"]["lock"] is lock
