"""The tools take runs that learn from a log alone."""

import json
from pathlib import Path

import pytest
from toy_limits import Shop

import sounder
from sounder._algorithms.registry import OFFLINE
from sounder._tools.report import charts, setups
from sounder._tools.tune import space

pytest.importorskip("optuna")


@pytest.fixture
def log(command):
    sounder.record("random", Shop, steps=200).save("log.npz")


@pytest.mark.parametrize("kind", OFFLINE.values())
def test_every_algorithm_has_a_space_of_its_own_settings(kind):
    assert {"lr", "minibatch"} <= space.build(kind(), [], [], only=False).keys() <= vars(kind()).keys()


def test_trials_with_nothing_to_be_judged_by_are_refused_at_once(command, log):
    code, _, errors = command("tune iql log.npz --out t")
    assert (code, "Pass eval_env" in errors, Path("t").exists()) == (2, True, False)


@pytest.mark.slow
def test_trials_and_seeds_are_scored_by_their_evaluations(command, log):
    words = "tune bc log.npz --eval-env toy_limits:Shop --steps 100 --trials 1 --seeds 1 --out t"
    said = command(words)[1]
    code, out, errors = command(said.partition("Train with: sounder ")[2], "--seeds", 1, "--json")
    assert code == 0, errors
    (seed,) = (result := json.loads(out))["runs"]
    assert f"best   {result['return_mean']:.2f}" in said
    assert result["return_mean"] == seed["eval_return"]
    found = setups.group(setups.read([Path(seed["path"])])[0])
    assert found[0].records[0].task.endswith("log.npz")
    assert [plot.y for plot in charts.headline(found)] == ["policy_loss", "eval_return"]
    table = sounder.compare({"clone": result["path"]}, Shop, episodes=3)
    assert table.means["clone"] == pytest.approx(
        sounder.evaluate(sounder.load(seed["path"]), Shop, episodes=3).mean
    )
