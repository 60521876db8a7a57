"""The tools follow a run's limits. In the `Shop`, taking every offer earns 5 and costs 10."""

import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from toy_limits import Shop

import sounder
from sounder._config.measure import Measure
from sounder._runs.folder import RunFolder
from sounder._tools.limits import Deployed
from sounder._tools.report import charts, setups
from sounder._tools.settings import read_settings
from sounder._tools.tune import trial

SHOP = "--env toy_limits:Shop"


def row(steps, earned, cost, high=None):
    bound = {} if high is None else {"eval_info_total_high/cost": high}
    totals = {"eval_return_error": 0, "eval_info_total/cost": cost, "info_total/cost": cost + 1, **bound}
    return {"steps": steps, "seconds": 1, "return_mean": 9, "eval_return": earned, **totals}


def take(observation):
    return 1


def leave(observation):
    return 0


def test_a_player_over_its_limit_comes_last_and_is_marked():
    players = {"take": take, "leave": leave, "mixed": [leave, leave, leave, take]}
    table = sounder.compare(players, Shop, episodes=4, limits={"cost": 3})
    assert table.totals == {"take": {"cost": 10}, "leave": {"cost": 0}, "mixed": {"cost": 2.5}}
    assert table.ranking == ["mixed", "leave", "take"]
    assert re.findall(r"(?m)(?:within|OVER) 3.*$", str(table)) == [
        "within 3, but 1 of 4 seeds OVER",
        "within 3",
        "OVER 3",
    ]
    nobody = sounder.compare([take, "random"], Shop, episodes=4, limits={"cost": 1})
    assert (nobody.best, nobody.ranking[0]) == (None, "random")


def test_a_total_is_a_measure_and_a_rounding_breaks_no_limit():
    tenths = {"env_kwargs": {"unit": 0.03}, "limits": {"cost": 0.3}}
    table = sounder.compare([take, leave], Shop, episodes=2, measure="-eval_info_total/cost", **tenths)
    assert table.means["take"] > 0.3
    assert (table.means["take"], table.best) == (pytest.approx(0.3), "leave")
    assert all(table.within_limits.values())


def test_a_few_episodes_without_a_cost_do_not_rule_out_a_small_chance():
    table = sounder.compare([leave], Shop, episodes=10, limits={"cost": 0.01})
    assert "within 0.01, but not surely" in str(table)


def test_a_limit_on_what_never_occurs_is_no_silent_pass():
    with pytest.raises(sounder.ConfigError, match="Did you mean 'cost'"):
        sounder.compare([take], Shop, episodes=2, limits={"cots": 3})
    assert "No episode had any 'heat'" in str(sounder.compare([take], Shop, episodes=2, limits={"heat": 3}))


def test_the_commands_open_the_best_agent_within_the_limits(command):
    # The earliest agent is to be the best, so that it is not the latest.
    flags = "--limits cost=20 --best-by=-steps --eval-every 100 --steps 3000 --workers 1 --out run"
    out = command(f"train a2c toy_limits:Shop {flags}")[1]
    best = RunFolder("run").best()["steps"]
    assert f"The best agent within the limits is from step {best:,}: " in out
    given, latest = (sounder.load("run", checkpoint=each) for each in ("best", "latest"))
    wanted, other = (sounder.evaluate(each, Shop, episodes=20) for each in (given, latest))
    assert wanted.returns != other.returns
    result = json.loads(command(f"eval run {SHOP} --json")[1])
    assert (result["returns"], result["limits"]) == (wanted.returns, {"cost": 20})
    assert result["totals"] == {"cost": sum(wanted.totals["cost"]) / 20}
    dear = f"run {SHOP} --checkpoint latest --env-kwargs unit=100"
    assert re.search(r"total cost: [\d,]+, OVER 20\n", command(f"eval {dear}")[1])
    assert "OVER -1\n" in command(f"eval run {SHOP} --limits cost=-1")[1]
    latest.save("latest.safetensors")
    assert "within 20\n" in command(f"eval latest.safetensors {SHOP}")[1]
    players = json.loads(command(f"compare run random {SHOP} --episodes 20 --json")[1])["players"]
    assert (players["run"]["mean"], players["random"]["limits"]) == (pytest.approx(wanted.mean), {"cost": 20})
    table = json.loads(command(f"compare random {SHOP} --episodes 20 --limits cost=1 --json")[1])
    assert (table["best"], table["players"]["random"]["within_limits"]) == (None, False)


def test_eval_shows_a_total_beside_the_last_value(command):
    sounder.train(Shop, "a2c", steps=0, workers=1, progress=False, out="run")
    Path("dear.py").write_text(
        "import toy_limits\nshop = lambda: toy_limits.Shop(report=lambda _: {'cost': 2})"
    )
    assert "  cost: 2 at the end, 20 in total\n" in command("eval run --env dear.py:shop")[1]


def test_the_report_draws_each_limit_and_gives_the_agent_within_it(command):
    figure = pytest.importorskip("matplotlib.figure")
    kept, over = [row(1, 1, 1, 1.5), row(2, 2, 2, 2.5), row(3, 5, 10)], [row(1, 4, 8), row(3, 5, 9)]
    for seed, rows in enumerate((kept, over)):
        Path(f"runs/seed-{seed}").mkdir(parents=True)
        folder = RunFolder(f"runs/seed-{seed}")
        folder.write_config({"env": "Shop-v0", "seed": seed, "limits": {"cost": 3}, "algo": {"name": "ppo"}})
        for each in rows:
            folder.add_metrics(each)
    words = " ".join(re.sub("<[^>]*>", " ", sounder.report("runs").read_text()).split())
    assert "2.00 1 of 2 kept the limits" in words
    assert "2.00 2, within 3" in words
    assert "5.00 9, OVER 3" in words
    found, marks = setups.group(setups.read([Path("runs")])[0]), {}
    for plot in charts.headline(found):
        charts._draw(axes := figure.Figure().subplots(), found, plot, each_seed=True)
        marks[plot.y] = [line.get_ydata()[0] for line in axes.lines if line.get_linestyle() in ("--", "None")]
    assert marks == {
        "return_mean": [],
        "eval_return": [2],
        "eval_info_total/cost": [3, 2],
        "info_total/cost": [3],
    }


def test_the_agent_of_auto_is_not_its_luckiest_row():
    rows = [row(1, 9, 2, 2.5), row(2, 2, 2, 2.5) | {"verdict": "ppo won."}]
    assert Deployed.of(Measure.of({"limits": {"cost": 3}}), rows, None).score == 2


@pytest.mark.parametrize(
    ("others", "own", "is_pruned"),
    [
        (row(0, 5, 10), row(0, 1, 1, 2), False),
        (row(0, 1, 1, 2), row(0, 5, 10), True),
        (row(0, 2, 1, 2), row(0, 1, 1, 2), True),
        (row(0, 5, 4), row(0, 5, 10), False),
    ],
)
def test_pruning_goes_by_the_best_agent_within_the_limits(tmp_path, others, own, is_pruned):
    pytest.importorskip("optuna")
    study, settings = (
        trial.open_study(tmp_path / "j"),
        read_settings(Shop, "ppo", {"steps": 10, "limits": {"cost": 3}}),
    )
    for evaluation in [others] * 5 + [own]:
        referee = trial._Referee(asked := study.ask(), settings, may_prune=True)
        for steps in range(10):
            referee(SimpleNamespace(steps=steps, metrics=evaluation if steps == 1 else {}, stop=lambda: None))
        study.tell(asked, 0)
    assert referee.has_pruned == is_pruned


@pytest.mark.slow
def test_tune_prefers_a_trial_that_keeps_the_limits_to_one_that_earns_more(tmp_path):
    pytest.importorskip("optuna")
    greedy = sounder.train(
        Shop, sounder.PPO(recompute_advantages=False), steps=4000, workers=1, progress=False
    ).agent
    settings = {
        "limits": {"cost": 3},
        "init": greedy,
        "steps": 20_000,
        "seeds": 1,
        "jobs": 1,
        "out": tmp_path,
    }
    settings |= {"vary": {"lr": [0.1]}, "only": True, "progress": False}
    with pytest.raises(sounder.SounderError, match=r"The nearest was trial 0, .* total cost 10, OVER 3"):
        sounder.tune(Shop, sounder.PPO(lr=1e-9), trials=1, **settings)
    tuning = sounder.tune(Shop, sounder.PPO(lr=1e-9), trials=2, resume="auto", **settings)
    assert [each["state"] for each in tuning.trials] == ["over", "complete"]
    assert tuning.best["totals"]["cost"] < 3
    best, start = tuning.fresh.values()
    assert (best.within_limits, start.within_limits, start.scores) == ([True], [False], [None])
    assert "no score; 0 of 1 seeds kept the limits" in str(tuning)
    assert ("10, OVER 3" in str(start), "Mean return" in str(start)) == (True, False)
    assert best.to_dict()["return_mean"] == best.scores[0]
