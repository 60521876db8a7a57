"""Whatever is compiled, a run does what it does with `compiled=False`."""

import itertools
import os
import subprocess
import sys
import textwrap
import types

import numpy as np
import pytest
import torch
from torch import nn
from toy_envs import Cue, Match, Walk
from toy_training import ONE_OF_EACH_SCHEME, pinned, small, train

import sounder
from sounder import ConfigError, SharedValue

TEMPERATURE = 1.0


@pytest.fixture(autouse=True)
def whole_shifts(monkeypatch):
    """Otherwise the machine's speed decides when A3C's statistics are brought up to date."""
    monkeypatch.setattr("sounder._schemes.hogwild_worker._SHIFT_SECONDS", np.inf)


def network(shape=lambda self, logits: logits):
    class Network(nn.Module):
        sharpness = 1.0

        def __init__(self, observation_space, action_space):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(observation_space.shape[0], 8), nn.Tanh())
            self.policy, self.value, self.calls = nn.Linear(8, int(action_space.n)), nn.Linear(8, 1), 0
            self.register_buffer("total", torch.zeros(()))

        def forward(self, observation):
            self.features = self.body(observation)
            return shape(self, self.policy(self.features)), self.value(self.features)

    return Network


def run_both(caplog, program, algo="ppo", steps=448, **options):
    """`program` gives fresh arguments for `train`. Returns what the default run said, and that run."""
    runs = []
    for compiled in (False, None):
        caplog.clear()
        settings = pinned(algo, optimizer="sgd", lr=0.1)
        runs.append(train(Match, settings, steps, compiled=compiled, **program() | options))
    expected, found = (run.agent.state_dict() for run in runs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
    for column in (name for name in runs[0].metrics[-1] if name.startswith("my/")):
        assert runs[1].metrics[-1][column] == pytest.approx(runs[0].metrics[-1][column], rel=1e-3)
    return [message for message in caplog.messages if "compiled" in message], runs[1]


@pytest.mark.slow
@pytest.mark.parametrize("algo", [*ONE_OF_EACH_SCHEME, "nstep-q", "trpo"])
def test_an_own_network_and_an_extra_loss_compile_under_every_scheme(algo, caplog):
    def extra_loss(context):
        size = context.action_parameters.square().mean()
        context.log("my/size", size)
        return 0.1 * size

    assert run_both(caplog, lambda: {"model": network(), "extra_loss": extra_loss}, algo)[0] == []


EXTRA_LOSSES = {
    "mean": lambda c: -0.1 * (c.entropy * c.advantages.abs()).mean() + (c.log_probs**2).mean() / 7,
    "sum": lambda c: 1e-3 * (c.values - c.returns).abs().sum(),
    "weights": lambda c: 0.01 * sum(p.square().sum() for p in c.module.parameters()),
    "functional": lambda c: nn.functional.mse_loss(c.values, c.observations[:, 0]),
    "cross entropy": lambda c: nn.functional.cross_entropy(c.action_parameters, c.observations.argmax(1)),
    "deviation": lambda c: c.values.std() + c.action_parameters.var(0).sum() + c.values.mean() ** 2,
    "normalised": lambda c: (c.log_probs * (c.returns - c.returns.mean()) / (c.returns.std() + 1)).mean(),
    "extremes": lambda c: c.values.max() - c.action_parameters.amin(0).sum(),
    "constant": lambda c: 0.5,
    "only logs": lambda c: c.log("my/value", c.values.abs().mean()),
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "memory"), list(zip(EXTRA_LOSSES, itertools.cycle(["gru", None]))))
def test_an_extra_loss_compiles_beside_a_built_in_network(name, memory, caplog):
    model = small(memory=memory)
    assert run_both(caplog, lambda: {"model": model, "extra_loss": EXTRA_LOSSES[name]})[0] == []


def test_an_extra_loss_may_call_the_module(caplog):
    def extra_loss(context):
        return (context.module.body(-context.observations) * context.module.body[0].bias).square().mean()

    assert run_both(caplog, lambda: {"model": network(), "extra_loss": extra_loss})[0] == []


def a_global():
    global TEMPERATURE
    TEMPERATURE = 1.0

    def cool(update):
        global TEMPERATURE
        TEMPERATURE = 0.2 if update.steps > 150 else 1.0

    return {"model": network(lambda self, logits: logits / TEMPERATURE), "on_update": cool}


def a_class_attribute():
    model = network(lambda self, logits: logits * self.sharpness)
    return {"model": model, "on_update": lambda update: setattr(model, "sharpness", update.steps / 64)}


def a_setting():
    settings = types.SimpleNamespace(weight=0.0)

    def extra_loss(context):
        return settings.weight * context.values.square().mean()

    return {
        "extra_loss": extra_loss,
        "on_update": lambda update: setattr(settings, "weight", update.steps / 99),
    }


def an_array():
    bias = np.zeros(3, np.float32)
    model = network(lambda self, logits: logits + torch.from_numpy(bias))
    return {"model": model, "on_update": lambda update: np.add.at(bias, 0, 0.5)}


def a_late_counter():
    calls = 0

    def extra_loss(context):
        nonlocal calls
        calls += 1
        context.log("my/calls", calls)
        return context.values.square().mean() * (calls > 5)

    return {"extra_loss": extra_loss}


def a_counter_in_the_module():
    def shape(self, logits):
        self.calls += 1
        return logits * (1 + (self.calls > 9))

    return {"model": network(shape)}


def a_counter_in_a_buffer():
    return {"model": network(lambda self, logits: logits + 0 * self.total.add_(1))}


def a_list():
    seen = []
    return {"extra_loss": lambda context: seen.append(1) or context.values.mean() / len(seen)}


def kept_features():
    return {"model": network(), "extra_loss": lambda context: context.module.features.square().mean()}


def a_written_value():
    value = SharedValue("size", 1.0)

    def extra_loss(context):
        value.set(value.get() * 0.9)
        return float(value.get()) * context.values.square().mean()

    return {"extra_loss": extra_loss, "shared": [value]}


def with_shared(use, first=(0.1, 0.2, 0.3)):
    def program():
        value = SharedValue("bias", first)
        model = network(lambda self, logits: use(logits, value))
        return {"model": model, "shared": [value], "on_update": lambda update: value.set(value.get() + 1)}

    return program


FALLBACKS = {
    "global": (a_global, "No longer compiled: your network reads TEMPERATURE"),
    "class attribute": (a_class_attribute, "reads sharpness"),
    "setting": (a_setting, "extra_loss reads weight"),
    "array": (an_array, "reads bias"),
    "late counter": (a_late_counter, "Not compiled: extra_loss changes calls"),
    "counter in the module": (a_counter_in_the_module, "changes calls"),
    "counter in a buffer": (a_counter_in_a_buffer, "changes total"),
    "list": (a_list, "changes seen"),
    "kept features": (kept_features, "reads features"),
    "written value": (a_written_value, "sets the shared value 'size'"),
    "item": (lambda: {"extra_loss": lambda c: c.log("my/value", c.values.abs().mean().item())}, ".item()"),
    "sorted samples": (lambda: {"extra_loss": lambda c: c.values.sort().values[0]}, "mixes the samples"),
    "the batch": (
        lambda: {"extra_loss": lambda c: c.values.mean() * c.batch.rewards[c.index].mean()},
        "context.batch",
    ),
    "shared value in NumPy": (
        with_shared(lambda x, v: x * torch.tensor(np.cos(v.get())).float()),
        "outside PyTorch",
    ),
    "branch on a shared value": (
        with_shared(lambda x, v: x * float(v.get()[0]) if v.get()[1] > 3 else x),
        "outside PyTorch",
    ),
    "whole shared value": (with_shared(lambda x, v: x * (v.get() == 2).item(), 0), "holds int64"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FALLBACKS)
def test_code_that_a_graph_cannot_follow_runs_on_pytorch_after_one_line(name, caplog):
    program, cause = FALLBACKS[name]
    (line,), _ = run_both(caplog, program)
    assert cause in line
    assert f"{__file__}:" in line


@pytest.mark.parametrize("name", ["global", "late counter"])
def test_that_line_is_an_error_if_compiling_was_asked_for(name):
    program, cause = FALLBACKS[name]
    with pytest.raises(ConfigError, match="compiled=True") as refusal:
        train(Match, steps=448, compiled=True, **program())
    assert cause.rpartition("compiled: ")[2] in str(refusal.value)


@pytest.mark.parametrize("algo", ["a3c", "dppo", "impala"])
def test_every_scheme_goes_over_to_pytorch_in_mid_run(algo, caplog):
    assert len(run_both(caplog, a_global, algo, 1200)[0]) == 1


def harmless_changes():
    notes, counter = {"scale": 2.0, "updates": 0}, itertools.count()
    model = network(lambda self, logits: logits * notes["scale"])
    return {"model": model, "on_update": lambda update: notes.update(updates=next(counter))}


def test_a_change_that_makes_no_difference_keeps_the_graph(caplog):
    assert run_both(caplog, harmless_changes)[0] == []


def test_a_harmless_change_that_costs_more_than_the_graph_saves_is_given_up_on(caplog, monkeypatch):
    monkeypatch.setattr("sounder._compiler.tracing.trace._PATIENCE", 0)
    monkeypatch.setattr("sounder._compiler.tracing.trace._TOO_MUCH", 0)
    (line,), _ = run_both(caplog, harmless_changes)
    assert "reads updates, which keeps changing" in line


def test_a_change_that_cannot_be_watched_is_found_by_comparing(caplog, monkeypatch):
    def sharpen(update):
        monkeypatch.setenv("SHARPNESS", "9")

    monkeypatch.setenv("SHARPNESS", "1")
    model = network(lambda self, logits: logits * float(os.environ["SHARPNESS"]))
    train(Match, model=model, on_update=sharpen)
    assert "No longer compiled: your network gives other numbers" in caplog.text


def test_a_trained_agent_follows_a_global_too(monkeypatch):
    monkeypatch.setitem(globals(), "TEMPERATURE", 1.0)
    agent, seen = (
        train(Match, model=network(lambda self, logits: logits / TEMPERATURE)).agent,
        [0.1, 0.2, 0.3],
    )
    before = agent.probabilities(seen)
    monkeypatch.setitem(globals(), "TEMPERATURE", 0.5)
    np.testing.assert_allclose(agent.probabilities(seen), before**2 / (before**2).sum(), rtol=1e-4)


LIVE = {
    "tensor": lambda x, v: x + torch.tensor(v.get(), dtype=torch.float32).sin(),
    "copy": lambda x, v: x * torch.from_numpy(v.get().copy()).float(),
    "number": lambda x, v: x * float(v.get()[1]),
}


@pytest.mark.parametrize("name", LIVE)
def test_a_shared_value_stays_live_in_a_compiled_network(name, caplog, tmp_path):
    said, run = run_both(caplog, with_shared(LIVE[name]))
    assert said == []
    file, seen, value = run.agent.save(tmp_path / "agent"), [0.1, 0.2, 0.3], SharedValue("bias", np.zeros(3))
    np.testing.assert_array_equal(sounder.load(file).probabilities(seen), run.agent.probabilities(seen))
    loaded = sounder.load(file, shared=[value])
    value.set([0.0, 0.0, 0.0])
    assert not np.allclose(loaded.probabilities(seen), run.agent.probabilities(seen))


@pytest.mark.slow
def test_workers_see_a_shared_value_in_the_graph():
    alone, together = (
        train(Match, pinned("ppo"), workers=workers, compiled=True, **with_shared(LIVE["tensor"])())
        for workers in (1, 2)
    )
    torch.testing.assert_close(together.agent.state_dict(), alone.agent.state_dict(), atol=1e-4, rtol=1e-3)


def test_the_module_is_the_users_class_and_the_agent_follows_what_is_done_to_it(tmp_path):
    model, seen = network(), [0.1, 0.2, 0.3]
    agent = train(Match, model=model).agent
    value = agent.value(seen)
    assert isinstance(agent.module, model)
    assert nn.utils.parameters_to_vector(agent.module.parameters()).numel() == 68
    assert agent.value(seen) == pytest.approx(value, rel=1e-4)
    with torch.no_grad():
        agent.module.value.weight.zero_(), agent.module.value.bias.zero_()
    assert agent.value(seen) == sounder.load(agent.save(tmp_path / "agent")).value(seen) == 0


def test_frozen_weights_stay_through_a_resume_and_an_init(tmp_path):
    def frozen(*spaces):
        made = network()(*spaces)
        made.body.requires_grad_(False)
        return made

    first = train(Walk, model=network(), out=tmp_path).agent.state_dict()
    for run in (
        train(Walk, init=tmp_path, model=frozen),
        sounder.resume(tmp_path, env=Walk, model=frozen, steps=512),
    ):
        after = run.agent.state_dict()
        assert torch.equal(after["body.0.weight"], first["body.0.weight"])
        assert not torch.equal(after["value.weight"], first["value.weight"])


@pytest.mark.slow
def test_only_the_callers_process_imports_pytorch(tmp_path):
    script = """
        import os, sys, gymnasium, sounder, torch

        class Watched(gymnasium.Wrapper):
            def step(self, action):
                assert os.getpid() == caller or "torch" not in sys.modules
                return super().step(action)

        def encoder(space):
            return torch.nn.Linear(4, 8)

        caller, model = os.getpid(), sounder.Model(encoder=encoder)
        for algo in ("ppo", "a3c"):
            sounder.train(
                lambda: Watched(gymnasium.make("CartPole-v1")), algo, model=model, steps=2000, workers=1, out=algo,
                extra_loss=lambda context: torch.square(context.values).mean(), eval_every=1000, step_timeout=60,
            )
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, check=True)
    acting = "[sounder.load(run).act([0] * 4) for run in ('ppo', 'a3c')]"
    loading = f"import sys, sounder; {acting}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", loading], cwd=tmp_path, check=True)


def test_a_compiled_network_with_memory_learns():
    class Remembering(nn.Module):
        def __init__(self, *spaces):
            super().__init__()
            self.cell, self.heads, self.first = (
                nn.GRUCell(2, 16),
                nn.Linear(16, 3),
                nn.Parameter(torch.zeros(16)),
            )

        def initial_state(self, n):
            return self.first.expand(n, -1)

        def forward(self, observation, state):
            state = self.cell(observation, state)
            return *self.heads(state).split(2, dim=1), state

    agent = train(
        lambda: Cue(3), pinned("a2c", rollout=4), 10_000, model=Remembering, envs=32, compiled=True
    ).agent
    assert sounder.evaluate(agent, lambda: Cue(3), episodes=20).mean == 1
    assert agent.state_dict()["first"].any()
