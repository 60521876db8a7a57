"""Users' own modules on lists and graphs."""

import copy
import functools

import numpy as np
import pytest
import torch
from torch import nn
from toy_lists import Largest
from toy_training import pinned, small, train
from zoo.lists import ON_LISTS, WIDTH, DeepSet, Encoder, MessagePassing, OnJobs, mean_of

import sounder
from sounder import CheckpointError, ConfigError, Model
from sounder._agent.agent import Agent
from sounder._agent.lowering import lowered_network
from sounder._agent.policy import Policy
from sounder._compiler.sizes import size_of
from sounder._compiler.tracing.lengths.generalise import lengths_to_trace
from sounder._compiler.tracing.lengths.polynomials import Irregular, Polynomials
from sounder._models.architecture import architecture_for
from sounder._models.network import build_network
from sounder._runs import checkpoints
from sounder._specs import structure
from sounder._specs.interface import Interface


def architecture_of(kind):
    spaces = structure.describe(kind.observation_space), structure.describe(kind.action_space, "action")
    return architecture_for(Interface(*spaces), Model(encoder=kind) if issubclass(kind, Encoder) else kind)


@functools.cache
def lowered(kind):
    return lowered_network(architecture_of(kind))


def agent_of(kind):
    return Agent(Policy.fresh(lowered(kind), lowered(kind).initial_weights(0), normalise=False))


def mixing(function, **layers):
    """Return a network on jobs whose items' features are `function(self, x, present, values)`."""

    class Mixing(OnJobs):
        def __init__(self, *spaces):
            super().__init__()
            for name, layer in layers.items():
                setattr(self, name, copy.deepcopy(layer))

        def mix(self, x, present, observation):
            return function(self, x, present, observation["jobs"].values)

    return Mixing


def shop(count):
    rng = np.random.default_rng(count)
    return {"clock": rng.random(2, "f"), "jobs": rng.random((count, 3), "f")}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ON_LISTS)
def test_a_network_compiles_for_all_lengths(kind):
    """Lowering has compared outputs and gradients with PyTorch's, at other lengths than it traced."""
    assert lowered(kind).refusal is None
    assert not lowered(kind).short_faults


def test_a_saved_agent_without_its_code_does_what_its_module_does_on_an_unpadded_list(tmp_path):
    agent = agent_of(DeepSet)
    loaded, module = sounder.load(agent.save(tmp_path / "agent")), agent.module
    for count in (3, 300, 1, 40):
        observation = shop(count)
        jobs = sounder.PaddedList(torch.tensor(observation["jobs"][None]), torch.ones(1, count, dtype=bool))
        logits, value = module({"clock": torch.tensor(observation["clock"][None]), "jobs": jobs})
        for each in (loaded, agent):
            np.testing.assert_allclose(each.probabilities(observation), logits[0].softmax(0).detach(), 1e-3)
            assert each.value(observation) == pytest.approx(value.item(), abs=1e-4)


def test_a_graph_network_keeps_its_memory_as_its_lists_grow(tmp_path):
    agent = agent_of(MessagePassing)
    loaded, rng = sounder.load(agent.save(tmp_path / "agent")), np.random.default_rng(0)
    module, state = agent.module, torch.zeros(1, WIDTH)
    for count in (3, 50, 9):
        graph = (
            rng.random((count, 3), "f"),
            rng.random((3 * count, 2), "f"),
            rng.integers(count, size=(3 * count, 2)),
        )
        observation, (nodes, edges, links) = (
            {"here": [2], "roads": graph},
            (torch.tensor(x[None]) for x in graph),
        )
        lists = (sounder.PaddedList(x, torch.ones(x.shape[:2], dtype=bool)) for x in (nodes, edges))
        given = {"here": torch.tensor([[2.0]]), "roads": sounder.PaddedGraph(*lists, links)}
        logits, value, state = module(given, state)
        assert loaded.value(observation) == pytest.approx(value.item(), abs=1e-4)
        assert loaded.act(observation) == logits.argmax()


def test_a_damaged_graph_is_refused_or_runs_within_its_arrays(tmp_path):
    saved, refused = checkpoints.read(agent_of(DeepSet).save(tmp_path / "agent"), 1 << 30), 0
    sizes = [[[[0], 1]], [[[0], 1], [[], -1]], [[[0], -1]], [[[1], 1]], [[[0, 0], 2**30]], [[[0], 0.5]], 3]
    rng, choices = np.random.default_rng(0), [-1, 0, 1, 7, 2**30, *({"terms": terms} for terms in sizes)]
    for _ in range(100):
        damaged = saved._replace(state=copy.deepcopy(saved.state))
        values = [value for value in damaged.state["agent"]["graph"]["values"] if value[2]]
        settings = values[rng.integers(len(values))][2]
        settings[rng.integers(len(settings))] = choices[rng.integers(len(choices))]
        try:
            agent = Agent(Policy.from_saved(damaged, None))
            agent.value(shop(1)), agent.value(shop(30))
        except (CheckpointError, ConfigError):
            refused += 1
    assert 60 < refused < 100


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (
            mixing(lambda _, x, present, values: x + x.mean(1, keepdim=True)),
            r"first in mean \(.*test_lists.py",
        ),
        (mixing(lambda _, x, present, values: x + x.amax(1, keepdim=True)), "first in amax"),
        (
            mixing(
                lambda self, x, present, values: (
                    x + (self.bias - values[..., :1].abs()).relu().amax(1, keepdim=True)
                ),
                bias=nn.Parameter(torch.full((WIDTH,), -1.0)),
            ),
            "first in amax",
        ),
        (mixing(lambda _, x, present, values: (x @ x.mT).softmax(2) @ x), "first in softmax"),
        (
            mixing(lambda self, x, present, values: self.norm(values.mT).mT, norm=nn.BatchNorm1d(3)),
            "running_mean would count the zeros",
        ),
        (
            mixing(
                lambda _, x, present, values: (x / values.norm(dim=2, keepdim=True)).where(
                    present[..., None], 0
                )
            ),
            "makes a NaN or an infinity of the zeros",
        ),
        (
            mixing(
                lambda self, x, present, values: x + self.flat(x.flatten(1))[:, None],
                flat=nn.LazyLinear(WIDTH),
            ),
            "must take any size",
        ),
    ],
)
def test_a_network_that_padding_would_change_is_refused(kind, message):
    with pytest.raises(ConfigError, match=message):
        build_network(architecture_of(kind))


def test_the_wrong_shapes_beside_a_pick_are_named():
    class Pooled(Encoder):
        def forward(self, observation):
            return super().forward(observation)[0]

    class Fixed(DeepSet):
        def forward(self, observation):
            logits, value = super().forward(observation)
            return logits[:, :3], value

    with pytest.raises(
        ConfigError, match=r"\[batch, size, features\] for the items of observation\['jobs'\]"
    ):
        build_network(architecture_of(Pooled))
    with pytest.raises(ConfigError, match="A Pick has an option for each place"):
        build_network(architecture_of(Fixed))


def test_very_long_lists_are_not_tried_as_they_are():
    class Modest(DeepSet):
        def forward(self, observation):
            assert observation["jobs"].present.shape[1] < 100
            return super().forward(observation)

    architecture = architecture_of(Modest)
    architecture = architecture.resized(architecture.interface.resized([3000]))
    layout = architecture.interface.observations
    architecture.own.examples = np.zeros((1, layout.features), "f")
    layout.write(shop(2000), architecture.own.examples[0], np.zeros(0))
    assert lowered_network(architecture).refusal is None


def test_a_loop_over_the_items_runs_on_pytorch():
    network = lowered_network(architecture_of(mixing(lambda _, x, present, values: x.cumsum(1))))
    assert "depends on the length of a list" in network.refusal


@pytest.mark.parametrize(
    "mix",
    [
        lambda _, x, present, values: x.tanh() if x.shape[1] > 300 else x,
        lambda _, x, present, values: x * (0.5 if x.shape[1] > 1000 else 2.0),
    ],
)
def test_a_branch_for_long_lists_runs_on_pytorch(mix):
    assert "another branch for long lists" in lowered_network(architecture_of(mixing(mix))).refusal


class Scorer(nn.Module):
    """A network for `Largest`, with a running mean of the clock."""

    def __init__(self, *spaces):
        super().__init__()
        self.score, self.value = nn.Linear(2, 1), nn.Linear(3, 1)
        self.register_buffer("mean", torch.zeros(1))

    def pool(self, jobs, present):
        return mean_of(jobs, present)

    def forward(self, observation):
        if self.training:
            self.mean.lerp_(observation["clock"].mean(0), 0.1)
        pooled = torch.cat([self.pool(*observation["jobs"]), observation["clock"] - self.mean], 1)
        return 10 * self.score(observation["jobs"].values)[..., 0], self.value(pooled)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False])
def test_a_network_learns_to_pick_while_its_lists_grow(compiled):
    def extra_loss(context):
        return 0 * context.observations["jobs"].values.sum() * context.values.mean()

    env = functools.partial(Largest, (2, 3), later=(0, 4, 12), late=20)
    options = {} if compiled else {"extra_loss": extra_loss}
    run = train(env, pinned("ppo", lr=0.02), 2048, model=Scorer, compiled=compiled, **options)
    assert run.agent.state_dict()["mean"].any()
    assert sounder.evaluate(run.agent, Largest((30,)), episodes=20, seed=0).mean > 1.2


def test_a_network_that_fails_on_an_empty_list_is_stopped_when_one_comes():
    class Dividing(Scorer):
        def pool(self, jobs, present):
            return jobs.sum(1) / present.sum(1, keepdim=True)

    with pytest.raises(ConfigError, match=r"observation\['jobs'\] is empty at some steps.*clamp\(min=1\)"):
        train(
            functools.partial(Largest, later=(0, 3), late=20),
            pinned("ppo"),
            1024,
            model=Dividing,
            compiled=False,
        )


@pytest.mark.slow
def test_dqn_has_a_target_of_an_encoder():
    class OfLargest(Encoder):
        def __init__(self, space):
            super().__init__()
            self.embed = nn.Linear(2, WIDTH)

    for compiled in (True, False):
        env, model = functools.partial(Largest, (0, 2, 3)), small(encoder=OfLargest)
        run = train(env, pinned("dqn"), 256, model=model, compiled=compiled)
        assert all(x.isfinite().all() for x in run.agent.state_dict().values())


def test_a_size_is_fitted_only_if_a_point_confirms_it():
    n, m = size_of(0), size_of(1)
    few, many = (Polynomials(lengths_to_trace([0, 1], [14], count)) for count in (4, 8))
    assert all(length != 7 for point in many.points for length in point.values())
    assert few.fit(4 * p[0] * p[1] + 3 for p in few.points) == 4 * n * m + 3
    assert many.fit((p[0] + p[1] + 1) ** 2 for p in many.points) == (n + m + 1) * (n + m + 1)
    with pytest.raises(Irregular):
        many.fit(p[0] // 2 for p in many.points)
    with pytest.raises(Irregular):
        few.count(p[0] - 1 for p in few.points)
