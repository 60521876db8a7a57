"""The workers and environments that a run gets by default, on machines other than this one."""

from types import SimpleNamespace

import pytest
from toy_envs import Walk
from toy_training import ALL

from sounder._algorithms import registry
from sounder._learning.base import Task
from sounder._training import planning
from sounder._training.config import read_config


@pytest.fixture
def plan(monkeypatch):
    """On a driver with `cores`, beside a cluster with room for 200 workers. A step takes a millisecond."""

    def resolved(algo, cores, **options):
        monkeypatch.setattr(planning, "capacity", lambda backend, *_: 200 if backend == "ray" else cores)
        monkeypatch.setattr(planning, "usable_cores", lambda: cores)
        config = read_config(Walk, algo, **options)
        task = Task(pixels=False, continuous_actions=1, memory=False, own_model=False, features=3)
        algorithm, options = planning.resolve(config, config.algorithm, task, None, 1e-3, False)
        return SimpleNamespace(algorithm=algorithm, options=options)

    return resolved


@pytest.mark.parametrize("algo", ALL)
def test_default_envs_do_not_cap_the_workers_of_a_large_machine(algo, plan):
    options = plan(algo, cores=64).options
    assert options.workers == 64
    assert options.envs % 64 == 0


@pytest.mark.parametrize("algo", ["ppo", "a3c", "impala"])
def test_rays_workers_are_sized_by_the_cluster_and_not_by_the_driver(algo, plan):
    assert plan(algo, cores=2, backend="ray").options.workers == 200


def test_more_environments_shorten_the_default_rollout_but_not_one_that_was_given(plan):
    small, larger = plan("ppo", cores=2), plan("ppo", cores=16)
    assert larger.algorithm.rollout * larger.options.envs == small.algorithm.rollout * small.options.envs
    assert plan("ppo", cores=64).algorithm.rollout == 32
    assert plan(registry.find("ppo")(rollout=128), cores=64).algorithm.rollout == 128


def test_envs_that_were_given_do_cap_the_workers(plan):
    assert plan("ppo", cores=64, envs=8).options.workers == 8
