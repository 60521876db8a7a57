import copy

import numpy as np
import pytest
import torch
from toy_envs import Match
from toy_training import pinned, small, train
from zoo import ZOO

import sounder
from sounder import CheckpointError, ConfigError
from sounder._agent.agent import Agent
from sounder._agent.policy import Policy
from sounder._runs import checkpoints


def trained(name, **options):
    case = ZOO[name]
    env = Match(case.observation_space, case.action_space)
    model = case.make if case.role == "network" else small(encoder=case.make)
    return (
        train(env, pinned("ppo", normalize_observations=False), 64, model=model, **options).agent,
        env,
        model,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["tied", "batch_and_weight_norm", "mlp_encoder", "a3c_lstm", "transformer_with_memory"]
)
def test_an_agent_works_without_its_code_until_its_module_is_wanted(name, tmp_path):
    agent, env, model = trained(name)
    loaded = sounder.load(agent.save(tmp_path / "agent"))
    again = sounder.load(loaded.save(tmp_path / "again"), model=model)
    for observation in env.observations * 2:
        assert loaded.value(observation) == again.value(observation) == agent.value(observation)
        np.testing.assert_equal(loaded.act(observation), agent.act(observation))
        again.act(observation)
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)
    with pytest.raises(ConfigError, match="Name that again"):
        _ = loaded.module
    assert type(again.module) is type(agent.module)


def test_an_agent_without_its_code_trains_on_and_exports(tmp_path):
    _, env, model = trained("residual_mlp", out=tmp_path / "run")
    with_code, without, on_pytorch = (
        train(env, pinned("ppo", normalize_observations=False), init=tmp_path / "run", **options).agent
        for options in ({"model": model}, {}, {"compiled": False})
    )
    torch.testing.assert_close(without.state_dict(), with_code.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(on_pytorch.state_dict(), with_code.state_dict(), rtol=0, atol=1e-2)
    assert without.export(tmp_path / "policy.onnx").exists()


def test_a_network_that_did_not_compile_is_asked_for(tmp_path):
    agent, _, _ = trained("tied", compiled=False)
    with pytest.raises(ConfigError, match="Name that again"):
        sounder.load(agent.save(tmp_path / "agent"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a3c_lstm", "transformer_with_memory"])
def test_a_damaged_graph_is_refused_or_runs_within_its_arrays(name, tmp_path):
    agent, env, _ = trained(name)
    saved, rng, refused = (
        checkpoints.read(agent.save(tmp_path / "agent"), 1 << 30),
        np.random.default_rng(0),
        0,
    )
    problems = set()
    for _ in range(300):
        damaged = saved._replace(state=copy.deepcopy(saved.state))
        values = damaged.state["agent"]["graph"]["values"]
        value, other = (values[n] for n in rng.integers(len(values), size=2))
        if (part := rng.integers(3)) and value[part]:
            choices = [-1, 0, 1, 7, 2**30, 2**70, 0.5, "features", "actions", None, *other[part]]
            value[part][rng.integers(len(value[part]))] = choices[rng.integers(len(choices))]
        else:
            value[0] = [other[0], "store", "total", "call_module"][rng.integers(4)]
        try:
            Agent(Policy.from_saved(damaged, None)).value(env.observations[0])
        except CheckpointError:
            refused += 1
        except sounder.SounderError as error:
            problems.add(str(error))
    assert problems <= {"The network's output is not finite."}
    assert 150 < refused < 300
