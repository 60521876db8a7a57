"""The real clients: Weights & Biases offline, and MLflow on a local store."""

import json

import gymnasium as gym
import numpy as np
import pytest

import sounder


@pytest.fixture(autouse=True)
def _local(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


def unrewarding():
    return gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda reward: 0.0)


def odd_name(update):
    update.log("cost (€)/../x", 3)
    update.log("cost ($)/../x", 4)


def twice(track, folder):
    code = {"on_update": odd_name, "progress": False}
    sounder.train(unrewarding, "a2c", steps=30_000, workers=1, out=folder, track=track, **code)
    run = sounder.resume(folder, env=unrewarding, steps=31_000, **code)
    assert "no_reward" in [finding.code for finding in run.findings]
    return run


def acts_alike(run, file):
    return np.array_equal(sounder.load(file).act(np.ones(3)), run.agent.act(np.ones(3)))


@pytest.mark.slow
def test_mlflow_has_one_run_with_settings_rows_findings_and_the_agent(tmp_path, caplog):
    mlflow = pytest.importorskip("mlflow")
    mlflow.set_tracking_uri(f"sqlite:///{tmp_path}/mlflow.db")
    experiment = mlflow.set_experiment("mine").experiment_id
    run, client = twice("mlflow", tmp_path / "run"), mlflow.MlflowClient()
    (tracked,) = client.search_runs([experiment])
    assert (tracked.info.run_name, tracked.info.status) == ("run", "FINISHED")
    assert (tracked.data.params["algo.name"], tracked.data.params["steps"]) == ("a2c", "30000")
    assert tracked.data.tags["steps"] == "31000"
    assert "reward" in tracked.data.tags["finding.no_reward"]
    costs = {
        name: client.get_metric_history(tracked.info.run_id, name)
        for name in tracked.data.metrics
        if "cost" in name
    }
    found = {
        tracked.data.tags[f"column.{name}"]: {x.value for x in history} for name, history in costs.items()
    }
    assert (found, "cost ___/_./x" in costs) == ({"cost (€)/../x": {3}, "cost ($)/../x": {4}}, True)
    history = client.get_metric_history(tracked.info.run_id, "entropy")
    assert sorted((x.step, x.value) for x in history) == [(r["steps"], r["entropy"]) for r in run.metrics]
    assert acts_alike(run, client.download_artifacts(tracked.info.run_id, "agent.safetensors"))

    with mlflow.start_run() as own:
        sounder.train("CartPole-v1", steps=1000, workers=1, track="mlflow", progress=False)
        borrowed = client.get_run(own.info.run_id)
    assert (borrowed.info.status, borrowed.data.params["env"]) == ("RUNNING", "CartPole-v1")
    assert "The tracker" not in caplog.text


def records(file):
    """Of an offline log, which is a LevelDB log behind a header: blocks of fragments, each with 7 bytes before it."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, whole = file.read_bytes(), 7, b""
    while place < len(data):
        size, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        whole, place = whole + data[place + 7 : place + 7 + size], place + 7 + size
        place += -place % 2**15 if -place % 2**15 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def items(entries):
    return {entry.key or entry.nested_key[-1]: json.loads(entry.value_json) for entry in entries}


@pytest.mark.slow
def test_wandb_has_one_run_with_settings_rows_findings_and_the_agent(tmp_path, caplog):
    pytest.importorskip("wandb")
    run = twice("wandb", tmp_path / "run")
    log = [each for file in sorted(run.path.glob("wandb/offline-*/*.wandb")) for each in records(file)]

    def of(kind):
        return [getattr(each, kind) for each in log if each.HasField(kind)]

    assert [each.run_id for each in of("run")] == 2 * [(run.path / "wandb.id").read_text()]
    settings = [items(each.update) for each in of("config")]
    assert [each["steps"] for each in settings if each.get("algo.name") == "a2c"] == [30_000, 31_000]
    rows = [items(each.item) for each in of("history")]
    assert [(r["steps"], r["entropy"]) for r in rows] == [(r["steps"], r["entropy"]) for r in run.metrics]
    assert any("no_reward" in items(each.update).get("findings", ()) for each in of("summary"))
    (stored,) = of("artifact")[-1].manifest.contents
    assert stored.path == "agent.safetensors"
    assert acts_alike(run, stored.local_path)
    assert [each.exit_code for each in of("exit")] == [0, 0]
    assert "The tracker" not in caplog.text


@pytest.mark.slow
def test_the_users_own_wandb_run_keeps_its_config():
    wandb = pytest.importorskip("wandb")
    own = {"env": "staging", "seed": 77, "algo": {"lr": 1}}
    with wandb.init(config=own) as run:
        sounder.train("CartPole-v1", "a2c", track="wandb", steps=64, workers=1, progress=False)
        config = dict(run.config)
    assert {name: config[name] for name in own} == own
    assert (config["sounder.env"], config["sounder.algo.name"], config["steps"]) == ("CartPole-v1", "a2c", 64)
