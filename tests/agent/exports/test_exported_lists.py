"""One export of an agent that reads lists or graphs serves every size, driven as a user's program would."""

import functools
import re

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from torch import nn
from toy_exports import CPolicy, flat, make_agent, numpy_policy
from toy_training import train
from zoo.lists import OnJobs

import sounder
from sounder import ConfigError
from sounder._cli import main
from sounder.learning import ActionValues, Heads

pytestmark = pytest.mark.slow
SMALL = {"hidden": (8,), "item_size": 8, "item_layers": 1}
JOB = spaces.Dict(
    due=spaces.Box(1.7e9, 1.7e9 + 1e3, (2,), np.float64), kind=spaces.MultiDiscrete([2, 3], start=[4, -1])
)
SHOP = spaces.Dict(
    clock=spaces.Box(0, 1, (1,)),
    jobs=spaces.Sequence(JOB),
    secret=spaces.Sequence(spaces.Box(0, 1, (1,))),
    tools=spaces.Sequence(spaces.Tuple((spaces.Discrete(3), spaces.Box(0, 1, ()))), stack=True),
)
PARTS = spaces.Dict(
    gear=spaces.Discrete(2), job=sounder.Pick("jobs"), pace=spaces.Box(0, 2, (1,)), tool=sounder.Pick("tools")
)


def graph(rng, nodes, edges):
    links = rng.integers(max(nodes, 1), size=(edges, 2))
    return spaces.GraphInstance(rng.random((nodes, 2), np.float32), rng.integers(3, size=edges), links)


def shop(rng, jobs, tools):
    return {
        "clock": rng.random(1, np.float32),
        "jobs": tuple(
            {"due": 1.7e9 + 1e3 * rng.random(2), "kind": rng.integers([4, -1], [6, 2])} for _ in range(jobs)
        ),
        "secret": (np.ones(1, np.float32),),
        "tools": (rng.integers(3, size=tools), rng.random(tools, np.float32)),
    }


class Drawn(gym.Env):
    def __init__(self, observation_space, action_space, draw):
        self.observation_space, self.action_space, self.draw = observation_space, action_space, draw

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(None)[0], {}

    def step(self, action):
        rng = self.np_random
        return self.draw(rng, *rng.integers(1, 5, size=2)), rng.normal(), rng.random() < 0.1, False, {}


@functools.cache
def graph_agent():
    space = spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))
    return make_agent(Drawn(space, sounder.Pick(), graph), model=sounder.Model(**SMALL))


@pytest.fixture(scope="module")
def players(tmp_path_factory):
    """Return each export as a function of a graph and a mask. They may be given counts that are not the graph's."""
    folder = tmp_path_factory.mktemp("exports")
    in_c = CPolicy(graph_agent().export(folder / "policy.c", capacity={"nodes": 50, "edges": 60}))
    in_numpy = numpy_policy(graph_agent().export(folder / "policy.py"))
    session = onnxruntime.InferenceSession(graph_agent().export(folder / "policy.onnx"))

    def padded(array, length):
        return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), np.nan)]).ravel()

    def by_c(given, mask, counts=None):
        nodes, edges = counts or (len(given.nodes), len(given.edges))
        parts = nodes, padded(given.nodes, 50), edges, padded(given.edges, 60), padded(given.edge_links, 60)
        return in_c.act(np.hstack(parts), padded(mask, 50)).item()

    def by_onnx(given, mask, counts=None):
        nodes, edges = counts or (len(given.nodes), len(given.edges))
        arrays = {f"observation.{name}": array for name, array in given._asdict().items()}
        arrays |= {"count.nodes": np.int64(nodes), "count.edges": np.int64(edges), "mask": mask}
        return session.run(None, {name: array[None] for name, array in arrays.items()})[0].item()

    return {"C": by_c, "NumPy": lambda given, mask: in_numpy.act(given, mask=mask), "ONNX": by_onnx}


@pytest.mark.parametrize("language", ["C", "NumPy", "ONNX"])
def test_it_picks_the_agents_node_in_graphs_of_any_size(players, language):
    rng, picked = np.random.default_rng(0), set()
    for nodes, edges in [(0, 0), (1, 0), (1, 2), (7, 0), (7, 20), (23, 9), (50, 60)] * 2:
        given, mask = graph(rng, nodes, edges), rng.permutation(nodes) % 3 == 0
        picked.add(wanted := graph_agent().act(given, mask=mask))
        assert players[language](given, mask) == wanted
    assert len(picked) > 5


@pytest.mark.parametrize("language", ["C", "NumPy", "ONNX"])
def test_it_refuses_what_the_agent_refuses(players, language):
    good, mask = graph(np.random.default_rng(0), 3, 1), np.ones(3, bool)
    mistakes = [
        (good, ~mask),
        (good._replace(nodes=good.nodes * np.inf), mask),
        (good._replace(edges=np.array([3])), mask),
        *((good._replace(edge_links=np.array([[0, node]])), mask) for node in (-1, 3)),
        *((good, mask, counts) for counts in [(-1, 0), (51, 1), (3, 61)] if language != "NumPy"),
    ]
    for mistake in mistakes:
        with pytest.raises(Exception, match=r"refused its input|Cannot act| must be"):
            players[language](*mistake)


def test_several_lists_and_picks_beside_other_parts_and_memory(tmp_path):
    model = sounder.Model(**SMALL, memory="gru", memory_size=8, critic_only=["secret"])
    agent, rng = make_agent(Drawn(SHOP, PARTS, shop), model=model), np.random.default_rng(0)
    with pytest.warns(UserWarning, match="observation.jobs.due is float64"):
        agent.export(tmp_path / "policy.c", capacity=20)
    assert re.findall(r"POLICY_(\w+)_CAPACITY (\d+)", (tmp_path / "policy.h").read_text()) == [
        ("JOBS", "20"),
        ("TOOLS", "20"),
    ]
    agent.export(tmp_path / "policy.onnx")
    policy = numpy_policy(agent.export(tmp_path / "policy.py"))
    for jobs, tools in [(3, 0), (0, 0), (60, 2), (0, 9)]:
        observation, mask = shop(rng, jobs, tools), np.arange(2 + jobs + tools) % 3 != 1
        found, wanted = (each.act(observation, mask=mask) for each in (policy, agent))
        assert flat(PARTS, found) == pytest.approx(flat(PARTS, wanted), abs=1e-4)


def test_the_command_sets_the_capacity_and_a_wrong_one_is_named(tmp_path, capsys):
    saved = graph_agent().save(tmp_path / "agent.safetensors")
    assert main(["export", str(saved), "--out", str(tmp_path / "policy.c"), "--capacity", "nodes=100"]) == 0
    assert re.search(
        r"count.nodes, from 0 to 100\n(.*\n)*.*count.edges, from 0 to 800", capsys.readouterr().out
    )
    for name, capacity, message in [
        ("policy.py", 9, "only for C"),
        ("policy.c", 0, "capacity must be"),
        ("policy.c", 10**6, "at most 4,096"),
        ("policy.c", {"node": 9}, "The agent's are 'nodes', 'edges'"),
    ]:
        with pytest.raises(ConfigError, match=message):
            graph_agent().export(tmp_path / name, capacity=capacity)


class WithAtoms(sounder.DQN):
    def heads(self, spaces):
        return Heads(ActionValues(dueling=True, atoms=3))


@pytest.mark.parametrize(
    ("algo", "actions"),
    [(WithAtoms(), PARTS["job"]), ("dqn", spaces.Tuple((spaces.Discrete(3), PARTS["tool"])))],
)
def test_action_values_of_items_pass_the_exports_own_check(algo, actions, tmp_path):
    agent = train(Drawn(SHOP, actions, shop), algo, 20, model=sounder.Model(**SMALL)).agent
    assert agent.export(tmp_path / "policy.py").exists()


class Mean(nn.Module):
    """The mean of an empty list is no number."""

    def __init__(self, *spaces):
        super().__init__()
        self.embed = nn.Linear(3, 9)

    def forward(self, observation):
        jobs, present = observation["jobs"]
        mean = (self.embed(jobs).tanh() * present[..., None]).sum(1) / present.sum(1, keepdim=True)
        return mean[:, 1:], mean[:, 0]


def test_the_users_module_serves_every_length_that_it_can_take(tmp_path):
    def jobs(rng, count, _):
        return {"clock": rng.random(2, np.float32), "jobs": rng.random((count, 3), np.float32)}

    agent = make_agent(Drawn(OnJobs.observation_space, spaces.Box(-9, 9, (8,)), jobs), model=Mean)
    agent = sounder.load(agent.save(tmp_path / "agent.safetensors"))
    policy, rng = numpy_policy(agent.export(tmp_path / "policy.py")), np.random.default_rng(0)
    for observation in (jobs(rng, count, None) for count in (1, 8, 70)):
        assert policy.act(observation) == pytest.approx(agent.act(observation), abs=1e-4)
    with pytest.raises(ValueError, match="too few items"):
        policy.act(jobs(rng, 0, None))
    in_c = CPolicy(agent.export(tmp_path / "policy.c", capacity=3))
    with pytest.raises(ValueError, match="refused its input"):
        in_c.act(np.zeros(in_c.sizes["OBSERVATION"]))


def test_numpy_refuses_forms_that_it_would_misread(tmp_path):
    space = spaces.Dict(g=spaces.Graph(spaces.Box(0, 1, (1,)), None), tools=SHOP["tools"])
    links, nodes = np.array([[0, 1]]), np.ones((2, 1))
    good = {"g": spaces.GraphInstance(nodes, None, links), "tools": (np.array([0, 1]), np.array([1, 0]))}
    agent = make_agent(Drawn(space, spaces.Discrete(2), lambda *_: good), model=sounder.Model(**SMALL))
    policy = numpy_policy(agent.export(tmp_path / "policy.py"))
    assert policy.act(good) == agent.act(good)
    with pytest.raises(ValueError, match="edge_space is None"):
        policy.act(good | {"g": spaces.GraphInstance(nodes, links, None)})
    with pytest.raises(ValueError, match="stack=True"):
        policy.act(good | {"tools": [(0, 1), (1, 0)]})
