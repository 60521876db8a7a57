import shutil
from pathlib import Path

import numpy as np
import pytest
from toy_training import ALL
from victims import Victim, assert_whole, marks, train

import sounder
from sounder._algorithms.registry import ALGORITHMS
from sounder._cli import main
from sounder._runs.folder import RunFolder
from sounder._training.saved_policies import read_saved

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


def stop_at(steps):
    return lambda update: update.steps >= steps and update.stop()


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_every_algorithm_extends_from_all_that_it_saved(name, tmp_path):
    own = {"ppo": {"objective": "kl"}, "dppo": {"objective": "kl"}, "nstep-q": {"target_interval": 2000}}
    algo = ALGORITHMS[name](rollout=25, optimizer="adam", **own.get(name, {}))
    first = train(algo=algo, steps=2400, out=tmp_path)
    before = read_saved(tmp_path).first
    run = sounder.resume(tmp_path, env=Victim, steps=2500)
    after = read_saved(tmp_path).first
    assert (first.steps, run.steps, run.stop_reason) == (2400, 2500, "steps")
    assert run.metrics[:-1] == first.metrics
    assert run.seconds > first.seconds
    assert_whole(tmp_path, run)

    old, new = before.state["run"], after.state["run"]
    assert (new["updates"], new["episodes"]) == (old["updates"] + 1, old["episodes"] + 8)
    assert new["optimizer_steps"] > old["optimizer_steps"]
    assert after.state["agent"]["observed"] == 2500
    if "kl_penalty" in old["variables"]:
        assert run.metrics[-1]["kl_penalty"] == old["variables"]["kl_penalty"] != 1
    # Adam's second moment decays by exactly 0.999 a step, and gains no less than nothing.
    decay = 0.999 ** (new["optimizer_steps"] - old["optimizer_steps"])
    for part, moment in before.group("optimizer/second").items():
        assert (after.group("optimizer/second")[part] >= 0.9999 * decay * moment - 1e-29).all()
    for part, target in before.group("target").items():
        np.testing.assert_array_equal(after.group("target")[part], target)


class Fixed(Victim):
    """The same data whatever the seed and the actions, so that a resumed critic can be compared exactly."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=self.index)


@pytest.mark.parametrize("algo", [sounder.A2C, sounder.IMPALA, sounder.A3C])
def test_a_stopped_and_resumed_critic_equals_one_that_ran_on(algo, tmp_path):
    settings = {"rollout": 10, "lr": sounder.Linear(0.01), "max_grad_norm": np.inf, "gae_lambda": 0}
    settings |= {"gamma": 0.99, "optimizer": "adam"}
    common = {"env": Fixed, "algo": algo(**settings), "steps": 2000}
    stops = []

    def stop_midway(update):
        if not stops and update.steps >= 1000:
            stops.append(update.stop())

    whole = train(**common)
    part = train(**common, out=tmp_path, on_update=stop_midway)
    resumed = sounder.resume(tmp_path, env=Fixed, on_update=stop_midway)
    values = [run.agent.value(np.ones(2)) for run in (part, resumed, whole)]
    assert values[1] == pytest.approx(values[2], rel=1e-4)
    assert values[0] != pytest.approx(values[2], rel=1e-2)


def test_extending_spreads_a_schedule_over_the_new_total(tmp_path):
    train(algo=sounder.A2C(lr=sounder.Linear(0.01), rollout=25), steps=1000, out=tmp_path)
    rates = []
    sounder.resume(tmp_path, env=Victim, steps=2000, on_update=lambda u: rates.append(u.metrics["lr"]))
    assert rates[0] == pytest.approx(0.01 * (1 - 1000 / 2000))


def test_shared_values_continue(tmp_path):
    def run_with(start, **arguments):
        count = sounder.SharedValue("count", 0)
        start(shared=[count], on_update=lambda update: count.set(count.get() + 1), **arguments)
        return int(count.get()), count.version

    assert run_with(train, algo=sounder.A2C(rollout=25), steps=300, out=tmp_path) == (3, 3)
    with pytest.raises(sounder.ConfigError, match=r"env \(Victim\); on_update .*; shared \(count\)"):
        sounder.resume(tmp_path, steps=500)
    assert run_with(sounder.resume, path=tmp_path, env=Victim, steps=500) == (5, 5)


@pytest.mark.parametrize("algo", ["a3c", "dppo"])
@pytest.mark.slow
def test_a_run_goes_on_with_another_worker_count_and_new_seeds(algo, tmp_path):
    def env():
        return Victim(tmp_path)

    first = train(env, algo, steps=1000, out=tmp_path / "run")
    counted = read_saved(tmp_path / "run").first.state["run"]["optimizer_steps"]
    run = sounder.resume(tmp_path / "run", env=env, workers=2, steps=first.steps + 2000)
    assert run.steps >= first.steps + 2000
    assert read_saved(tmp_path / "run").first.state["run"]["optimizer_steps"] > 2 * counted
    assert len(marks(tmp_path, "made")) == 8
    assert RunFolder(tmp_path / "run").config()["workers"] == 2
    assert_whole(tmp_path / "run", run)


def test_auto_starts_then_continues_then_has_nothing_left_to_do(tmp_path):
    settings = {"algo": sounder.A2C(rollout=25), "steps": 1000, "out": tmp_path / "run", "resume": "auto"}
    assert train(**settings, on_update=stop_at(300)).steps == 300
    finished = train(**settings)
    assert [row["steps"] for row in finished.metrics] == [300, 1000]
    again = train(**settings)
    assert (again.steps, again.stop_reason, again.metrics) == (1000, "steps", finished.metrics)
    assert again.agent.value(np.ones(2)) == finished.agent.value(np.ones(2))


def test_auto_does_not_continue_another_algorithms_run(tmp_path):
    train(steps=64, out=tmp_path)
    with pytest.raises(sounder.ConfigError, match="a2c, not ppo"):
        train(algo="ppo", steps=128, out=tmp_path, resume="auto")


def test_a_run_that_reached_its_target_is_extended_by_steps(tmp_path):
    first = train(target=10, target_window=5, out=tmp_path)
    assert sounder.resume(tmp_path, env=Victim).steps == first.steps
    assert sounder.resume(tmp_path, env=Victim, steps=first.steps + 500).stop_reason == "steps"


def test_the_latest_few_and_the_best_checkpoint_are_kept(tmp_path):
    class Fading(Victim):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, -abs(self.steps - 25), *rest

    settings = {"checkpoint_seconds": 0, "keep_checkpoints": 2, "target_window": 4}
    train(Fading, sounder.A2C(rollout=10), steps=400, out=tmp_path, **settings)
    assert RunFolder(tmp_path).checkpoint_steps() == [120, 360, 400]
    assert read_saved(tmp_path, "best").first.state["run"]["steps"] == 120


def test_a_run_and_an_agent_of_format_1_load_and_go_on(tmp_path):
    observation = np.array([0.1, -0.2, 0.05, 0.3])
    for path in (FIXTURES / "run", FIXTURES / "agent.safetensors"):
        agent = sounder.load(path)
        assert (agent.act(observation), agent.value(observation)) == (1, pytest.approx(3.39046, rel=1e-4))
    run = shutil.copytree(FIXTURES / "run", tmp_path / "run")
    assert main(["resume", str(run), "--steps", "6144"]) == 0
    assert RunFolder(run).metrics()[-1]["updates"] == 6
    assert_whole(run)
    assert sounder.train("CartPole-v1", init=FIXTURES / "agent.safetensors", steps=1, workers=1).steps > 0


@pytest.mark.parametrize(("given", "lock"), [({"lock": False}, False), ({"gamma": 0.5}, True)])
def test_a_setting_that_is_named_applies_even_if_it_is_the_default(given, lock, tmp_path):
    train(algo=sounder.A3C(lock=True, rollout=8), steps=64, out=tmp_path)
    sounder.resume(tmp_path, env=Victim, algo=sounder.A3C(**given), steps=128)
    assert RunFolder(tmp_path).config()["algo"]["lock"] is lock
