"""The command and the tools, on games."""

import json
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toy_games import Ledger, Nim, Roles, Shifts, Signal
from toy_training import pinned, train, weights

import sounder
from sounder._cli import main

SHORT = "--steps 512 --rollout 16 --envs 4 --workers 1 --hidden 8"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        found, printed = main(line.split()), capsys.readouterr()
        assert found == code, printed.err
        return printed.err if code else printed.out

    return run


def test_pettingzoos_own_by_id_module_function_and_instance():
    from mpe2 import simple_speaker_listener_v4 as module

    names = "mpe/simple_speaker_listener-v4", module, module.parallel_env, module.parallel_env(), module.env
    runs = [train(env, steps=100, envs=2) for env in names]
    assert all(list(run.agents) == ["speaker_0", "listener_0"] for run in runs)
    assert all(np.array_equal(weights(run.agent), weights(runs[0].agent)) for run in runs[:4])
    assert runs[4].metrics[-1]["length_mean"] == 2 * runs[0].metrics[-1]["length_mean"] == 50
    with pytest.raises(sounder.ConfigError, match="Did you mean 'classic/tictactoe-v3'"):
        train("classic/tictacto-v3")


@pytest.mark.slow
def test_train_resume_eval_watch_report_and_export(command):
    command(f"train ppo classic/tictactoe-v3 {SHORT} --self-play-every 200 --out run")
    assert "rating" in command("resume run --steps 1024")
    config = tomllib.loads(Path("run/config.toml").read_text())
    assert (config["self_play"]["every"], config["policies"]) == (
        200,
        {"player_1": "player", "player_2": "player"},
    )
    result = json.loads(command("eval run --player player_2=random --episodes 6 --json"))
    assert np.add(*(each["returns"] for each in result["by_agent"].values())).tolist() == [0] * 6
    command(f"train a2c classic/tictactoe-v3 {SHORT} --policy player_1=./run --out other")
    assert "No player is given for 'player_1'" in command("eval other", code=2)
    assert "player_2: return" in command("eval other --player player_1=./run")
    assert "policies (player_1: an agent)" in command("resume other --steps 600", code=2)
    command("report run")
    assert "Elo, against earlier versions" in Path("run/report.html").read_text()
    command("export run --agent player_2")
    assert [path.name for path in Path("run").glob("*.onnx")] == ["agent-player_2.onnx"]
    command("export run --out code/policy.py")
    assert sorted(path.name for path in Path("code").iterdir()) == [
        "policy_player_1.py",
        "policy_player_2.py",
    ]


@pytest.mark.parametrize("env", ["Nim", "Roles"])
def test_watch(env, command):
    command(f"train ppo toy_games:{env} {SHORT} --out run")
    assert "Wrote" in command(f"watch run --env toy_games:{env} --video film.gif --episodes 2")
    assert Path("film.gif").stat().st_size


@pytest.mark.slow
def test_a_config_keeps_the_policies_and_a_report_draws_each(command):
    command(f"train ppo toy_games:Roles {SHORT} --policy worker-0=random --policy worker-1=boss --out a")
    command("train ppo toy_games:Roles --config a/config.toml --out b")
    np.testing.assert_equal(*({name: weights(x) for name, x in sounder.load(run).items()} for run in "ab"))
    assert list(sounder.load("b")) == ["worker-1", "worker-2"]
    assert "worker-0: return" in command("eval b --env toy_games:Roles --step-timeout 60")
    command("report b")
    assert all(f"Mean return of {name}" in Path("b/report.html").read_text() for name in ("boss", "worker"))


@pytest.mark.slow
def test_tune_follows_the_rating(command):
    line = f"tune ppo toy_games:Nim {SHORT} --self-play --only --vary lr=1e-3,1e-2 --trials 2 --seeds 1 --jobs 1 --json"
    assert json.loads(command(line))["measure"] == "rating"


def test_a_run_resumes_with_the_same_policies_and_starts_others_with_any(tmp_path):
    run = train(Signal, steps=3000, out=tmp_path / "run")
    assert (
        sounder.resume(tmp_path / "run", env=Signal, steps=3200, progress=False).metrics[-1]["return_mean"]
        > 0.8
    )
    with pytest.raises(sounder.ConfigError, match="This run's policies play"):
        sounder.resume(tmp_path / "run", env=Signal, policies={"speaker": "random"})
    for init in (run, run.agents, tmp_path / "run"):
        assert sounder.evaluate(train(Signal, "a2c", 64, init=init).agents, Signal).mean == 1
    team = train(Roles, steps=1500).agents
    assert [agent.act(0) for agent in train(Roles, steps=64, init=team).agents.values()] == [0, 1, 2]
    with pytest.raises(sounder.ConfigError, match=r"needs central_critic=False.*Partial"):
        train(Roles, pinned("ppo", central_critic=True), init=team)
    central = train(Roles, pinned("ppo", central_critic=True), 0, init=sounder.Partial(team)).agents
    assert [agent.act(0) for agent in central.values()] == [0, 1, 2]


def test_evaluate_counts_each_agents_own_steps_and_caps_an_episode():
    result = sounder.evaluate("random", Shifts, episodes=2)
    assert {name: (own.returns, own.lengths, own.infos[0]) for name, own in result.by_agent.items()} == {
        "early": ([2, 2], [2, 2], {"t": 2}),
        "late": ([6, 6], [3, 3], {"t": 4}),
    }
    assert (result.returns, result.lengths, result.infos[0]) == ([4, 4], [4, 4], {"t": 3})
    with pytest.warns(UserWarning, match="2 of 2 episodes were stopped"):
        assert sounder.evaluate("random", Shifts, episodes=2, max_steps=3).returns == [3, 3]
    with pytest.raises(sounder.ConfigError, match="players for several agents"):
        sounder.evaluate({"a": "random"}, gym.make("CartPole-v1"))


class NeverClears(Ledger):
    def step(self, action):
        owed = self._cumulative_rewards[mover := self.agent_selection]
        super().step(action)
        if action is not None:
            self._cumulative_rewards[mover] += owed


def test_dismissing_an_agent_does_not_pay_the_others_again():
    class PaysAgain(Ledger):
        def _was_dead_step(self, action):
            rewards = dict(self.rewards)
            super()._was_dead_step(action)
            self.rewards = {name: rewards[name] for name in self.agents}
            self._accumulate_rewards()

    returns = sounder.evaluate("random", PaysAgain, episodes=1).by_agent
    assert (returns["first"].mean, returns["second"].mean) == (0, 12)


class Unseeded(Nim):
    def start(self):
        self.pile = int(np.random.default_rng().integers(5, 12))


class Global(Nim):
    def start(self):
        self.pile = np.random.randint(5, 12)


class Overflows(Shifts):
    def observation_space(self, agent):
        return gym.spaces.Box(0, 2, ())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "codes"),
    [
        *((env, []) for env in (Nim, Ledger, Shifts, Signal, "classic/tictactoe-v3", "mpe/simple_spread-v4")),
        (NeverClears, ["rewards_miscounted"]),
        (Unseeded, ["seed_ignored"]),
        (Global, ["global_randomness"]),
        (Overflows, ["observation_outside_space"]),
    ],
)
def test_check_knows_pettingzoos_rules(env, codes, monkeypatch):
    monkeypatch.setattr("sounder._tools.check.copies.send_to_worker", lambda *arguments: None)
    monkeypatch.setattr("sounder._tools.check.play._MOST_STEPS", 200)
    monkeypatch.setattr("sounder._tools.check.driver._COMPARED_STEPS", 30)
    report = sounder.check(env, seconds=100)
    assert [finding.code for finding in report.findings] == codes
    assert report.agents
    assert report.steps_per_second
