"""Models of Stable-Baselines3, with shaken weights, are the known answers."""

import copy
import functools
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch import nn
from toy_exports import CPolicy

import sounder

VECTOR = Box(np.float32([-1, 0, -300]), np.float32([1, 0.1, 500]))
FAR_OFF = Box(np.array([1e6, -1]), np.array([1e6 + 0.01, 1]), dtype=np.float64)
IMAGE, SMALL_IMAGE = Box(0, 255, (36, 40, 3), np.uint8), Box(0, 255, (5, 6, 2), np.uint8)
LOPSIDED = Box(np.float32([[-1, 0]]), np.float32([[3, 2]]))
STEPS = 12


def mixed(**more):
    """Its keys are not sorted."""
    return Dict(
        [
            ("z", VECTOR),
            ("cell", Discrete(3)),
            ("a", MultiDiscrete([2, 3])),
            ("on", MultiBinary(2)),
            *more.items(),
        ]
    )


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed or 0)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 3 + float(np.sum(action)), False, False, {}


class Masked(Noise):
    def action_masks(self):
        return np.arange(4) != 1


class Normed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 6)
        self.layers = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Softplus())
        self.layers[1].running_mean.fill_(0.3)

    def forward(self, x):
        return self.layers(x)


class Branching(Normed):
    def forward(self, x):
        return self.layers(x if x.sum() > 0 else -x)


def shaken(kind, observations, actions, normalise=None, policy=None, **policy_kwargs):
    """Return a model, its normaliser, and a function that makes its environment."""

    def make():
        return (Masked if kind is MaskablePPO else Noise)(*map(copy.deepcopy, (observations, actions)))

    env = DummyVecEnv([make])
    if normalise is not None:
        env = VecNormalize(env, **normalise)
        env.reset()
        for _ in range(50):
            env.step(np.ones((1, *actions.shape)))
        running = env.obs_rms.values() if isinstance(env.obs_rms, dict) else [env.obs_rms]
        for statistics in (env.ret_rms, *running):
            statistics.count *= 1e6  # As after a long run, so that a few more steps move nothing.
    name = "MultiInput" if isinstance(observations, Dict) else "Cnn" if observations is IMAGE else "Mlp"
    settings = {"buffer_size": 8} if kind in (SAC, TD3, DDPG, DQN, QRDQN, TQC, CrossQ) else {}
    settings["use_sde"] = policy_kwargs.pop("use_sde", False)
    model = kind(
        policy or name + "Lstm" * (kind is RecurrentPPO) + "Policy",
        env,
        gamma=0.9,
        seed=0,
        policy_kwargs={"net_arch": [8, 6]} | policy_kwargs,
        **{name: value for name, value in settings.items() if value},
    )
    with torch.no_grad():
        for x in model.policy.parameters():
            x += torch.randn_like(x) * (0.2 if x.ndim == 1 else x[0].numel() ** -0.5)
    return model, model.get_vec_normalize_env(), make


def episode(model, normalizer, env):
    """Yield observations, masks and the model's actions."""
    (observation, _), state = env.reset(seed=7), None
    for _ in range(STEPS):
        masks = {"action_masks": env.action_masks()} if isinstance(env, Masked) else {}
        seen = normalizer.normalize_obs(observation) if normalizer else observation
        action, state = model.predict(seen, state, deterministic=True, **masks)
        yield observation, masks.get("action_masks"), action
        observation = env.step(action)[0]


def assert_same_actions(act, model, normalizer, env):
    space = env.action_space
    tolerance = 1e-4 * (space.high - space.low).ravel() if isinstance(space, Box) else 0
    for observation, mask, action in episode(model, normalizer, env):
        assert (np.abs(np.ravel(act(observation, mask=mask)) - action.ravel()) <= tolerance).all()


CLIPPED, CNN = {"clip_obs": 0.8}, {"features_extractor_kwargs": {"features_dim": 8}}
DENSE = {
    "ppo": lambda: shaken(PPO, VECTOR, LOPSIDED, {}, net_arch={"pi": [5], "vf": [7, 4]}),
    "ppo, linear, bits": lambda: shaken(PPO, Discrete(5), MultiBinary(3), net_arch=[]),
    "ppo, far from zero": lambda: shaken(PPO, FAR_OFF, LOPSIDED, {"epsilon": 1e-12}, activation_fn=nn.GELU),
    "a2c, dict": lambda: shaken(
        A2C, mixed(), MultiDiscrete([3, 2]), {"norm_obs_keys": ["z"]}, activation_fn=nn.ELU
    ),
    "masked": lambda: shaken(MaskablePPO, VECTOR, MultiBinary(2), {"norm_reward": False}),
    "sac": lambda: shaken(SAC, VECTOR, LOPSIDED, {}, net_arch={"pi": [5], "qf": [7, 4]}),
    "td3, dict": lambda: shaken(TD3, mixed(), LOPSIDED, {"norm_obs_keys": ["z"]}, activation_fn=nn.SiLU),
    "ddpg": lambda: shaken(DDPG, Box(-1, 1, (2, 2)), LOPSIDED),
    "dqn": lambda: shaken(DQN, VECTOR, Discrete(4), {}),
    "qrdqn": lambda: shaken(QRDQN, Box(-1, 1, (3,)), Discrete(4), n_quantiles=5),
    "tqc": lambda: shaken(TQC, Box(-1, 1, (3,)), LOPSIDED, n_quantiles=5),
    "trpo": lambda: shaken(TRPO, Box(-1, 1, (3,)), LOPSIDED),
}
LOWERED = {
    "ppo, image": lambda: shaken(PPO, IMAGE, LOPSIDED, **CNN),
    "ppo, own extractors, sde": lambda: shaken(
        PPO,
        VECTOR,
        LOPSIDED,
        CLIPPED,
        features_extractor_class=Normed,
        share_features_extractor=False,
        use_sde=True,
        squash_output=True,
    ),
    "masked, other activation": lambda: shaken(
        MaskablePPO, VECTOR, Discrete(4), {}, activation_fn=nn.LeakyReLU
    ),
    "recurrent": lambda: shaken(RecurrentPPO, VECTOR, LOPSIDED, {}, lstm_hidden_size=4, n_lstm_layers=2),
    "recurrent, shared, bits": lambda: shaken(
        RecurrentPPO,
        Dict(z=VECTOR, on=MultiBinary(2)),
        MultiBinary(3),
        {"norm_obs_keys": ["z"]},
        lstm_hidden_size=4,
        shared_lstm=True,
        enable_critic_lstm=False,
    ),
    "sac, some keys": lambda: shaken(SAC, mixed(raw=Box(0, 20, (1,))), LOPSIDED, {"norm_obs_keys": ["z"]}),
    "td3, normalised image": lambda: shaken(TD3, SMALL_IMAGE, LOPSIDED, CLIPPED),
    "dqn, dict with image": lambda: shaken(
        DQN,
        mixed(view=IMAGE),
        Discrete(4),
        {"norm_obs_keys": ["z"]},
        features_extractor_kwargs={"cnn_output_dim": 4},
    ),
}


@functools.cache
def imported(case):
    model, normalizer, make = (DENSE | LOWERED)[case]()
    return sounder.from_sb3(model, normalizer), model, normalizer, make


def fresh(case):
    agent, *rest = imported(case)
    agent.reset()
    return agent, *rest


def tensors(model, normalizer, observation):
    return model.policy.obs_to_tensor(normalizer.normalize_obs(observation) if normalizer else observation)[0]


def in_rewards(value, normalizer):
    return normalizer.unnormalize_reward(value.item()) if normalizer else value.item()


pytestmark = pytest.mark.usefixtures("unfused")


@pytest.mark.parametrize("case", DENSE | LOWERED)
def test_a_saved_agent_acts_as_the_model_does(case, tmp_path):
    agent, model, normalizer, make = fresh(case)
    agent = sounder.load(agent.save(tmp_path / "agent"))
    assert (agent.observation_space, agent.action_space) == (make().observation_space, make().action_space)
    assert (agent._architecture.own is None) == (case in DENSE)
    assert_same_actions(agent.act, model, normalizer, make())


@pytest.mark.parametrize("case", [*DENSE, "ppo, image", "ppo, own extractors, sde", "dqn, dict with image"])
def test_the_critic_comes_along_in_the_units_of_the_environment(case):
    agent, model, normalizer, make = fresh(case)
    observation, policy = make().reset(seed=3)[0], model.policy
    policy.set_training_mode(False)
    seen = tensors(model, normalizer, observation)
    if isinstance(model, DQN):
        value = policy.q_net(seen).max()
    elif isinstance(model, QRDQN):
        value = policy.quantile_net(seen).mean(1).max()
    elif isinstance(model, TQC):
        value = policy.critic(seen, policy._predict(seen, deterministic=True)).mean(2).min()
    elif isinstance(model, SAC | TD3):
        value = min(policy.critic(seen, policy._predict(seen, deterministic=True)))
    else:
        value = policy.predict_values(seen)
    assert agent.value(observation) == pytest.approx(in_rewards(value, normalizer), rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("case", ["recurrent", "recurrent, shared, bits"])
def test_a_critic_remembers_as_the_models_does(case):
    agent, model, normalizer, make = fresh(case)
    state = model._last_lstm_states
    for observation, _, _ in episode(model, normalizer, make()):
        _, value, _, state = model.policy(tensors(model, normalizer, observation), state, torch.zeros(1))
        assert agent.value(observation) == pytest.approx(in_rewards(value, normalizer), rel=1e-3, abs=1e-4)
        agent.act(observation)


@pytest.mark.parametrize("case", ["ppo", "ppo, image", "ppo, linear, bits", "sac", "sac, some keys"])
def test_the_agent_draws_as_the_model_does(case):
    agent, model, normalizer, make = fresh(case)
    observation, _, action = next(episode(model, normalizer, make()))
    seen = tensors(model, normalizer, observation)
    action = LOPSIDED.low + 0.7 if action.ndim == 2 else action
    if isinstance(model, SAC):
        draws = model.actor.action_dist.proba_distribution(*model.actor.get_action_dist_params(seen)[:2])
        log_prob = draws.log_prob(torch.tensor(model.policy.scale_action(action)))
        log_prob = log_prob - np.log((LOPSIDED.high - LOPSIDED.low) / 2).sum()
    else:
        log_prob = model.policy.get_distribution(seen).log_prob(torch.tensor(action).reshape(1, -1))
    assert agent.log_prob(observation, action) == pytest.approx(log_prob.item(), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        ("ppo", sounder.PPO),
        ("masked, other activation", sounder.A2C),
        ("recurrent", sounder.PPO),
        ("sac", sounder.SAC),
        ("sac, some keys", sounder.SAC),
        ("ddpg", sounder.TD3),
        ("dqn", sounder.DQN),
    ],
)
def test_training_goes_on_from_the_models_actions_and_values(case, algorithm, tmp_path):
    agent, model, normalizer, make = fresh(case)
    replays = {"warmup": 0, "minibatch": 4, "replay_size": 100} if hasattr(model, "buffer_size") else {}

    def train(init, out, steps):
        settings = algorithm(lr=1e-9, rollout=4, **replays)
        run = sounder.train(make, settings, init=init, steps=steps, envs=1, out=out, progress=False)
        return run, tomllib.loads((out / "config.toml").read_text())["algo"]

    run, settings = train(agent, tmp_path / "first", 4)
    keeps_critic, observation = case != "sac, some keys", make().reset(seed=3)[0]
    assert (settings["gamma"] == 0.9) == keeps_critic
    is_held = isinstance(model, SAC | TD3)
    assert bool(settings.get("critic_warmup")) == bool(settings.get("trust_region")) == is_held
    if keeps_critic:
        assert run.agent.value(observation) == pytest.approx(agent.value(observation), rel=1e-3)
    assert_same_actions(run.agent.act, model, normalizer, make())
    assert sounder.resume(run.path, env=make, steps=8, progress=False).steps == 8
    later = train(run.path, tmp_path / "later", 0)[1]
    assert (later["gamma"], later["normalize_rewards"]) == (settings["gamma"], settings["normalize_rewards"])
    assert not later.get("critic_warmup")
    assert not later.get("trust_region")


def test_a_dense_policy_moves_to_another_algorithm_and_a_graph_says_why_not():
    agent, model, normalizer, make = fresh("ppo")
    run = sounder.train(make, "a2c", init=sounder.Partial(agent), steps=0, workers=1, progress=False)
    assert_same_actions(run.agent.act, model, normalizer, make())
    agent, _, _, make = fresh("recurrent")
    with pytest.raises(sounder.ConfigError, match=r"came from Stable-Baselines3.*imitate"):
        sounder.train(make, "sac", init=sounder.Partial(agent), steps=0, progress=False)


@pytest.mark.parametrize("case", ["a2c, dict", "recurrent"])
def test_an_export_to_c_acts_as_the_model_does(case, tmp_path):
    agent, model, normalizer, make = fresh(case)
    exported = CPolicy(agent.export(tmp_path / "policy.c"), agent.observation_space)
    assert_same_actions(exported.act, model, normalizer, make())


@pytest.mark.slow
def test_a_saved_agent_needs_neither_library(tmp_path):
    agent = fresh("recurrent")[0]
    code = (
        "import sys; sys.modules.update(torch=None, stable_baselines3=None, sb3_contrib=None); import sounder; "
        "print(*sounder.load(sys.argv[1]).act([0.5, 0, 9]).ravel())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, agent.save(tmp_path / "agent")], text=True)
    assert np.float32(printed.split()) == pytest.approx(agent.act([0.5, 0, 9]).ravel(), abs=1e-5)


class Pictures(sounder.CompiledEnv):
    observation_space, action_space, max_steps = IMAGE, LOPSIDED, 2

    def start(self, rng):
        pass

    def advance(self, action, rng):
        return action[0, 0] + action[0, 1], False

    def observe(self, out):
        out[:] = 0
        out[:20, :9, 1] = 200


def test_a_model_that_was_loaded_without_its_environment_takes_images_either_way(tmp_path):
    known, model, _, make = fresh("ppo, image")
    model.save(tmp_path / "model")
    agent = sounder.from_sb3(PPO.load(tmp_path / "model"))
    assert agent.observation_space.shape == (3, 36, 40)
    assert_same_actions(agent.act, model, None, make())
    picture = Pictures().reset()[0]
    assert known.act(np.moveaxis(picture, 2, 0)) == pytest.approx(known.act(picture))
    earned = 2 * known.act(picture).sum()
    assert sounder.evaluate(agent, Pictures, episodes=1).mean == pytest.approx(earned, abs=1e-3)
    run = sounder.train(make, init=agent, steps=0, envs=1, workers=1, progress=False)
    assert_same_actions(run.agent.act, model, None, make())


def test_a_model_without_masks_ignores_those_of_its_environment():
    class Offering(Noise):
        def step(self, action):
            return *super().step(action)[:4], {"action_mask": np.arange(4) != action}

        def reset(self, **arguments):
            return super().reset(**arguments)[0], {"action_mask": np.arange(4) == 0}

    agent, _, _, make = fresh("dqn")
    plain, offering = (
        sounder.evaluate(agent, gym.wrappers.TimeLimit(env, STEPS), episodes=1).mean
        for env in (make(), Offering(make().observation_space, Discrete(4)))
    )
    assert plain == offering


def test_a_frozen_normaliser_around_the_environment_is_pointed_out():
    agent, _, normalizer, make = fresh("ppo")
    frozen = VecNormalize(DummyVecEnv([make]), training=False)
    frozen.obs_rms = normalizer.obs_rms
    with pytest.warns(UserWarning, match="normalises by itself"):
        sounder.train(sounder.Vectorized(lambda n: frozen), init=agent, steps=0, envs=1, progress=False)


def test_the_normaliser_is_found_or_asked_for_and_the_model_is_left_alone(tmp_path):
    model, normalizer, make = shaken(A2C, VECTOR, LOPSIDED, {})
    model.learn(0).save(tmp_path / "model")
    model.policy.set_training_mode(True)
    agent = sounder.from_sb3(model)
    assert model.policy.training
    assert_same_actions(agent.act, model, normalizer, make())
    with pytest.warns(UserWarning, match="trained behind a VecNormalize"):
        sounder.from_sb3(A2C.load(tmp_path / "model"))


@pytest.mark.parametrize(
    "space", [Box(20, 30, (2,)), Box(-np.inf, np.inf, (2,), np.float64), Dict(z=Box(20, 30, (2,)))]
)
@pytest.mark.parametrize("normalise", [{}, None])
def test_an_off_policy_model_shows_that_its_normaliser_is_missing(space, normalise, tmp_path, recwarn):
    shaken(DQN, space, Discrete(2), normalise)[0].learn(4).save(tmp_path / "model")
    sounder.from_sb3(DQN.load(tmp_path / "model"))
    assert any("trained behind" in str(each.message) for each in recwarn) == (normalise is not None)


def test_a_new_normaliser_for_a_trained_model_is_pointed_out(recwarn):
    model, normalizer, make = shaken(A2C, VECTOR, LOPSIDED, {})
    model.num_timesteps = 10_000
    new, by_hand = (VecNormalize(DummyVecEnv([make])) for _ in range(2))
    by_hand.obs_rms.mean = normalizer.obs_rms.mean
    for each in (normalizer, by_hand):
        sounder.from_sb3(model, each)
    assert not any("has seen" in str(each.message) for each in recwarn)
    new.reset()
    with pytest.warns(UserWarning, match="10,000 steps, and this VecNormalize has seen 1"):
        sounder.from_sb3(model, new)


def test_a_model_in_place_of_an_agent_is_told_how_to_become_one():
    _, model, _, make = fresh("dqn")
    for use in (
        lambda: sounder.evaluate(model, make),
        lambda: sounder.evaluate(model.policy, make),
        lambda: sounder.compare({"model": model, "random": "random"}, make),
        lambda: sounder.train(make, "dqn", init=model, steps=0),
    ):
        with pytest.raises(sounder.ConfigError, match=r"Give sounder.from_sb3\(model\)"):
            use()


class Contrary(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return 1 - super()._predict(observation, deterministic)


def stacked():
    return (A2C("MlpPolicy", VecFrameStack(shaken(A2C, VECTOR, Discrete(2), {})[1], 2)),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            lambda: shaken(CrossQ, VECTOR, LOPSIDED)[:2],
            "CrossQ, whose policy is a CrossQPolicy, has no counterpart",
        ),
        (lambda: shaken(A2C, VECTOR, Discrete(2), policy=Contrary)[:2], "What Contrary does beyond"),
        (lambda: shaken(A2C, VECTOR, LOPSIDED, policy=Contrary)[:2], "What Contrary does beyond"),
        (
            lambda: shaken(A2C, VECTOR, Discrete(2), features_extractor_class=Branching)[:2],
            "test_from_sb3.py:",
        ),
        (lambda: shaken(A2C, VECTOR, Discrete(2, start=1))[:2], "ignores its start"),
        (lambda: shaken(A2C, VECTOR, Box(0, 5, (1,), int))[:2], "rounds its actions"),
        (stacked, "VecFrameStack"),
        (lambda: (fresh("ppo")[1], "statistics.pkl"), "VecNormalize.load"),
        (lambda: (fresh("ppo")[1].policy,), "takes a model of Stable-Baselines3.*its policy alone"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(arguments, message):
    with pytest.raises(sounder.ConfigError, match=message):
        sounder.from_sb3(*arguments())


@pytest.mark.parametrize("case", ["ddpg", "masked", "ppo, linear, bits", "qrdqn", "tqc", "trpo"])
def test_a_zip_gets_two_lines_that_import_it(case, tmp_path):
    _, model, _, make = fresh(case)
    model.save(path := tmp_path / "it's a model")
    with pytest.raises(sounder.CheckpointError) as refusal:
        sounder.load(path)
    lines = [line.strip() for line in str(refusal.value).splitlines() if line.startswith(" ")]
    assert len(lines) == 2
    exec("\n".join(lines), {})
    assert_same_actions(sounder.load(path.with_suffix(".safetensors")).act, model, None, make())


def test_every_command_says_how_to_import_a_zip(command):
    fresh("dqn")[1].save("model.zip")
    Path("log.csv").write_text("observation,action,reward\n0,0,0\n")
    for words in (
        "eval model.zip",
        "export model.zip --out policy.c",
        "watch model.zip",
        "resume model.zip",
        "compare model.zip random --env CartPole-v1",
        "estimate model.zip log.csv",
        "imitate model.zip CartPole-v1",
        "train dqn CartPole-v1 --init model.zip",
    ):
        code, _, error = command(words)
        assert (code, "sounder.from_sb3(stable_baselines3.DQN.load('model.zip'))" in error) == (1, True), (
            words
        )
    with pytest.raises(sounder.CheckpointError, match=r"DQN\.load"):
        sounder.from_sb3("model.zip")
