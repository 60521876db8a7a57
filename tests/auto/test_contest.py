"""Runs of "auto" in which it is known which candidate is best."""

import json
import os
import tomllib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from toy_compiled import Slide
from toy_envs import Bits, Cue, Endless, Match
from toy_games import Nim, Roles
from toy_modules import Small
from toy_training import pinned, small, train, weights

import sounder
from sounder._cli import main
from sounder._runs.folder import RunFolder


class Tradeoff(gym.Env):
    """The second action pays more now, and the first pays far more a step later, at a cost."""

    observation_space, action_space = Discrete(3), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def step(self, action):
        if self.state == 0:
            self.state = 1 + int(action)
            return self.state, float(action), False, False, {}
        return 0, 5.0 * (self.state == 1), True, False, {"cost": 3.0 * (self.state == 1)}


FROZEN, LEARNING = pinned("ppo", lr=0), pinned("a2c")
MYOPIC, PATIENT = pinned("ppo", gamma=0), pinned("ppo", gamma=0.9)


def auto(env, candidates, steps=4000, **options):
    return train(env, sounder.Auto(candidates=candidates), steps, **options)


def spent(run):
    return {path.name: RunFolder(path).metrics()[-1]["steps"] for path in (run.path / "candidates").iterdir()}


def test_the_best_candidate_wins_and_gets_most_of_a_budget_that_counts_every_step(tmp_path):
    seen = []
    run = auto(
        Tradeoff, [MYOPIC, PATIENT], 8000, out=tmp_path, on_update=lambda update: seen.append(update.steps)
    )
    assert (run.algo, run.evaluation.returns, run.stop_reason) == (PATIENT, [5] * 10, "steps")
    assert run.verdict.startswith("ppo-2 won, with return 5.00 ± 0.00 over 10 fresh episodes.")
    assert seen == list(range(64, 8001, 64))
    assert run.steps == sum(spent(run).values()) == 8000
    assert spent(run)["ppo-2"] > 4800
    assert run.metrics == RunFolder(tmp_path).metrics()
    assert (run.metrics[-1]["score/ppo-1"], run.metrics[-1]["score/ppo-2"]) == (1, 5)
    for checkpoint in ("latest", "best"):
        assert weights(sounder.load(tmp_path, checkpoint=checkpoint)).tolist() == weights(run.agent).tolist()
    assert sounder.evaluate(train(Tradeoff, run.algo, 2000).agent, Tradeoff).mean == 5


@pytest.mark.parametrize("best_by", ["-info/cost", "-eval_info/cost"])
def test_candidates_are_judged_by_the_users_measure(best_by):
    run = auto(Tradeoff, [PATIENT, MYOPIC], best_by=best_by)
    assert run.agent.act(0) == 1
    assert "eval_info/cost 0 and return 1.00" in run.verdict


def test_a_measure_that_a_hook_logs_can_judge():
    def log(update):
        update.log("haste", update.agent.act(0))

    assert auto(Tradeoff, [PATIENT, MYOPIC], on_update=log, best_by="haste").agent.act(0) == 1


def test_all_are_judged_on_the_same_episodes_and_the_winner_on_others():
    seeds = []

    class Watched(Match):
        def __init__(self):
            super().__init__()
            self.role = sounder.env_context().role

        def reset(self, *, seed=None, options=None):
            if self.role == "eval" and seed is not None:
                seeds.append(seed)
            return super().reset(seed=seed)

    auto(Watched, [FROZEN, LEARNING], 2000, eval_episodes=7)
    assert seeds.count(seeds[0]) > 10
    assert seeds[-7:] == list(range(seeds[-7], seeds[-7] + 7))
    assert not set(seeds[-7:]) & set(seeds[:-7])


def test_a_run_in_steps_is_repeatable():
    first, second = (auto(Cue, [LEARNING, pinned("dqn")], 1500) for _ in range(2))
    assert first.verdict == second.verdict
    assert weights(first.agent).tolist() == weights(second.agent).tolist()


def test_an_agent_that_is_later_spoilt_is_kept():
    flip = []

    class Treacherous(Match):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, -reward if flip else reward, *rest

    def spoil(update):
        flip.extend([1] * (update.steps == 1600))

    run = auto(
        lambda: Treacherous(), [pinned("ppo", lr=0.03, entropy=0.3)], 6000, on_update=spoil, eval_env=Match
    )
    assert (run.metrics[-1]["score/ppo"], run.evaluation.mean) == (0, 1)


def test_memory_is_tried_when_the_others_stall():
    run = sounder.train(lambda: Cue(3), "auto", steps=50_000, workers=1, progress=False, model=small())
    assert (run.verdict.split()[0], run.evaluation.mean) == ("ppo-lstm", 1)
    again = sounder.train(lambda: Cue(3), run.algo, steps=1024, workers=1, progress=False)
    assert again.agent._policy.architecture.model.memory == "lstm"


@pytest.mark.parametrize(
    ("env", "options", "names"),
    [
        (Match, {"steps": 10**6}, ["ppo", "dqn"]),
        (Match, {"steps": 5000}, ["dqn"]),
        (lambda: Match(action_space=Box(-1, 1, (1,))), {"steps": 10**6}, ["ppo", "sac"]),
        (lambda: Match(action_space=Box(-np.inf, np.inf, (1,))), {"steps": 5000}, ["ppo"]),
        (Match, {"steps": 10**6, "extra_loss": lambda context: context.advantages.mean()}, ["ppo"]),
        (Slide, {"seconds": 1000}, ["ppo", "dqn"]),
        (Roles, {"steps": 10**6, "algo": sounder.Auto(central_critic=True)}, ["ppo"]),
    ],
)
def test_the_first_candidates_suit_the_spaces_and_the_budget(env, options, names, tmp_path):
    options = {"algo": "auto", "workers": 1, "progress": False, "out": tmp_path} | options
    run = sounder.train(env, on_update=lambda update: update.stop(), **options)
    assert run.stop_reason == "stopped"
    assert {path.parent.name for path in tmp_path.glob("candidates/*/config.toml")} == set(names)


def test_goals_get_hindsight_unless_the_environment_cannot_say_what_they_pay():
    class Silent(Bits):
        compute_reward = property()

    class Lying(Bits):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return 5 + super().compute_reward(achieved_goal, desired_goal, info)

    runs = (
        sounder.train(env, "auto", steps=2600, model=small(), progress=False) for env in (Bits, Silent, Lying)
    )
    assert [run.algo.hindsight for run in runs] == [True, False, False]


def test_a_setting_of_auto_reaches_each_candidate_that_leaves_it_unset(tmp_path):
    train(Match, sounder.Auto(candidates=["a2c", sounder.PPO(gamma=0.5)], gamma=0.7), 64, out=tmp_path)
    assert [RunFolder(tmp_path / "candidates" / x).config()["algo"]["gamma"] for x in ("a2c", "ppo")] == [
        0.7,
        0.5,
    ]


def test_in_a_game_of_opponents_the_candidates_play_each_other():
    run = auto(Nim, [FROZEN, pinned("ppo", rollout=16)], 12_000, eval_episodes=40)
    assert run.algo.lr != 0
    assert "against random play" in run.verdict
    assert run.evaluation.mean > 0.5
    assert len(run.agents) == 2


def test_the_users_network_serves_every_candidate_and_the_run_resumes_without_its_code(tmp_path):
    run = auto(Match, [FROZEN, pinned("dqn")], 1500, model=Small, out=tmp_path)
    assert Match().worst_score(sounder.load(tmp_path)) == run.evaluation.mean == 1
    assert sounder.resume(tmp_path, env=Match, steps=1700, progress=False).steps >= 1700


def test_a_candidate_that_diverges_is_dropped(caplog):
    class Diverging(sounder.A2C):
        def update(self, learner, batch):
            learner.weights = learner.weights * np.nan

    run = auto(Match, [Diverging(rollout=8), LEARNING], 2000)
    assert (run.algo, run.evaluation.mean) == (LEARNING, 1)
    assert "diverging is dropped" in caplog.text


def test_the_agent_is_no_worse_than_the_one_it_starts_from():
    good = train(Tradeoff, PATIENT, 2000).agent
    assert auto(Tradeoff, [pinned("ppo", gamma=0, lr=1.0, entropy=0.5)], 640, init=good).evaluation.mean == 5


def test_only_the_winners_findings_are_the_runs(tmp_path):
    def cue():
        return Cue(20, visible=True)

    run = auto(cue, [FROZEN, LEARNING], 40_000, out=tmp_path, envs=32)
    assert RunFolder(tmp_path / "candidates" / "ppo").findings()
    assert run.findings == RunFolder(tmp_path).findings() == []
    stuck = auto(cue, [FROZEN, FROZEN], 42_000, envs=32)
    assert {"weights_not_changing", "no_better_than_random"} <= {finding.code for finding in stuck.findings}


def test_scores_from_before_a_change_of_the_environment_do_not_count():
    sign = sounder.SharedValue("sign", 1.0)

    class Turning(Match):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 9 * reward if sign.get() > 0 else 1 - reward, *rest

    def turn(update):
        if update.steps == 640:
            sign.set(-1.0)

    run = auto(Turning, [pinned("ppo", lr=0.03, entropy=0.3)] * 2, 5000, shared=[sign], on_update=turn)
    assert all(row["eval_return"] <= 1 for row in run.metrics if row["steps"] >= 640)
    assert run.evaluation.mean == 1


def test_an_interrupted_run_keeps_its_best_agent_and_resumes_to_its_end(tmp_path):
    def interrupt(update):
        if update.steps == 2560:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        auto(Tradeoff, [MYOPIC, pinned("dqn")], out=tmp_path, on_update=interrupt)
    before = stop.value.run
    assert (before.steps, before.verdict, before.stop_reason) == (2560, None, "interrupted")
    assert weights(sounder.load(tmp_path)).tolist() == weights(before.agent).tolist()

    again = {"env": Tradeoff, "on_update": lambda update: None, "progress": False}
    run = sounder.resume(tmp_path, **again)
    assert (run.steps, run.verdict[:3], run.evaluation.mean) == (4032, "dqn", 5)
    assert run.metrics[: len(before.metrics)] == before.metrics
    finished = sounder.resume(tmp_path, **again)
    assert (finished.verdict, finished.metrics) == (run.verdict, run.metrics)
    assert sounder.resume(tmp_path, steps=4500, **again).steps == sum(spent(run).values()) == 4544


def test_a_run_whose_own_checkpoint_is_behind_its_candidates_resumes(tmp_path):
    auto(Tradeoff, [MYOPIC, PATIENT], 2000, out=tmp_path)
    folder = RunFolder(tmp_path)
    folder._delete(folder.checkpoint_steps()[-1])
    folder.forget_best()
    assert sounder.resume(tmp_path, env=Tradeoff, steps=4000, progress=False).evaluation.mean == 5


def test_candidates_that_are_code_are_asked_for_again(tmp_path):
    own = sounder.Auto(candidates=[pinned("ppo", lr=lambda left: 0.01), LEARNING])
    train(Match, own, 256, out=tmp_path)
    with pytest.raises(sounder.ConfigError, match=r"algo \(auto among ppo, a2c\)"):
        sounder.resume(tmp_path, env=Match)
    assert sounder.resume(tmp_path, env=Match, algo=own, steps=512, progress=False).steps == 512


def test_long_episodes_are_scored_whole_so_that_a_late_payoff_counts():
    class Late(Cue):
        def __init__(self, length=2100):
            super().__init__(length, visible=True)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 100 * reward + 0.001 * (action != self.cue), *rest

    good = train(lambda: Late(2), "ppo", 2000).agent
    run = auto(Late, [pinned("a2c", gamma=0, lr=0.05, rollout=256)], 6000, init=good, envs=1, eval_episodes=2)
    assert run.evaluation.returns == [100, 100]


def test_a_small_budget_all_goes_to_one_candidate_until_the_run_is_extended(tmp_path, caplog):
    options = {
        "env": Match,
        "progress": False,
        "on_update": lambda update: update.steps > 1500 and update.stop(),
    }
    sounder.train(algo="auto", steps=1000, model=small(), workers=1, out=tmp_path, **options)
    assert os.listdir(tmp_path / "candidates") == ["dqn"]
    assert "too few for any candidate" in caplog.text
    sounder.resume(tmp_path, steps=10**6, **options)
    assert RunFolder(tmp_path / "candidates" / "ppo").config()["model"]["hidden"] == [16]


def test_ppo_stands_in_where_replay_cannot_take_the_settings():
    run = sounder.train(Match, "auto", steps=64, model=small(critic_hidden=(8,)), progress=False)
    assert run.algo == sounder.PPO()


def test_a_finished_run_is_judged_anew_by_another_measure_or_in_another_environment(tmp_path):
    class Dearer(Tradeoff):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward - 1, *rest

    auto(Tradeoff, [MYOPIC, PATIENT], out=tmp_path)
    assert sounder.resume(tmp_path, env=Dearer, progress=False).evaluation.mean == 3
    assert sounder.resume(tmp_path, env=Dearer, best_by="-info/cost", progress=False).algo == MYOPIC
    with pytest.raises(sounder.ConfigError, match="in the same order"):
        sounder.resume(tmp_path, env=Dearer, algo=sounder.Auto(candidates=[PATIENT, MYOPIC]))


def test_a_run_that_is_interrupted_before_any_score_gives_its_latest_agent(tmp_path):
    def interrupt(update):
        update.log("mine", 7)
        if update.steps > 2000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as stop:
        auto(Tradeoff, [MYOPIC, PATIENT], 10**8, out=tmp_path, on_update=interrupt)
    latest = weights(sounder.load(tmp_path / "candidates" / "ppo-1")).tolist()
    assert weights(stop.value.run.agent).tolist() == weights(sounder.load(tmp_path)).tolist() == latest
    assert stop.value.run.metrics[-1]["mine"] == 7


def test_an_environment_that_fails_is_restarted_for_scoring_too():
    class Fragile(Tradeoff):
        taken = 0

        def step(self, action):
            self.taken += 1
            assert self.taken < 15
            return super().step(action)

    assert auto(Fragile, [PATIENT], 2000, on_env_error="restart").evaluation.returns == [5] * 10


def test_an_episode_that_never_ends_is_capped():
    run = auto(Endless, [LEARNING], 128, eval_episodes=1)
    assert (run.evaluation.capped, run.evaluation.lengths) == (1, [2000])


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ([], {}, "candidates must be a list"),
        (["ppo", "sack"], {}, "Did you mean 'sac'"),
        (["auto"], {}, "A candidate must learn"),
        (["td3"], {}, "TD3 needs continuous actions"),
        (["ppo"], {"eval_every": 100}, "takes no eval_every"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_folder(candidates, options, message, tmp_path):
    with pytest.raises(sounder.ConfigError, match=message):
        auto(Match, candidates, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_mistake_in_a_later_candidate_leaves_nothing_in_the_way_of_the_next_attempt(tmp_path):
    with pytest.raises(sounder.ConfigError, match="TD3 needs continuous actions"):
        auto(Match, ["a2c", "td3"], out=tmp_path)
    assert auto(Match, ["a2c", "ppo"], 64, out=tmp_path).verdict


def test_the_command_its_config_and_its_report(tmp_path, capsys):
    flags = ["FrozenLake-v1", "--workers", "1", "--no-progress", "--json", "--out"]
    own = ["--candidates", "a2c,dqn", "--gamma", "0.9", "--hidden", "8", "--steps", "2500"]
    assert main(["train", "auto", *flags, str(tmp_path / "a"), *own]) == 0
    verdict, config = json.loads(capsys.readouterr().out)["verdict"], tmp_path / "a" / "config.toml"
    assert [each["name"] for each in tomllib.loads(config.read_text())["algo"]["candidates"]] == [
        "a2c",
        "dqn",
    ]
    assert main(["train", "auto", *flags, str(tmp_path / "b"), "--config", str(config)]) == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == verdict
    assert main(["report", str(tmp_path / "a")]) == 0
    page = (tmp_path / "a" / "report.html").read_text()
    assert all(words in page for words in (verdict, "auto: a2c", "auto: dqn"))


def test_the_leaders_steps_fill_the_buffer_of_one_that_is_behind(tmp_path):
    auto(Match, [LEARNING, pinned("dqn", lr=0, replay_size=10**5)], 3000, out=tmp_path)
    last = RunFolder(tmp_path / "candidates" / "dqn").metrics()[-1]
    lent = last["replay_held"] / 2 - last["steps"]  # An episode of one step takes two rows.
    assert lent >= 2 * 128  # These are the leader's turns before the borrower's last, which logged that row.
