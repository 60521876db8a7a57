"""Every case of the speed benchmark: the settings of both sides, and the goals."""

from typing import Any

from benchmarks.speed import sides
from benchmarks.speed.envs import HIDDEN_VELOCITIES, NUMPY_VECTOR
from benchmarks.speed.sides import Side
from benchmarks.speed.table import Case, Goal

CARTPOLE, PENDULUM, CHEETAH = "CartPole-v1", "Pendulum-v1", "HalfCheetah-v5"
SOLVED = 475

# Sounder. Both networks are separate actor and critic towers.

MLP = {"hidden": [64, 64], "activation": "tanh"}
LSTM = {"hidden": [64], "activation": "tanh", "memory": "lstm", "memory_size": 64}
RAW = {"normalize_observations": False, "normalize_rewards": False}
NORMALIZED = {"normalize_observations": True, "normalize_rewards": True}
COMMON = {"rollout": 256, "minibatch": 64, "epochs": 10, "optimizer": "adam", "lr": 3e-4, "gamma": 0.99}
COMMON |= {"recompute_advantages": False, "entropy": 0.0}
RECURRENT = {"rollout": 32, "minibatch": 256, "epochs": 5, "lr": "linear:1e-3:0"}
IMPALA = {"rollout": 32}
"""With 16 environments, a batch of 512."""


def _sounder(name: str, env: str, algo: str, settings: dict[str, Any], **options: Any) -> Side:
    usual: dict[str, Any] = {"model": MLP, "envs": 16, "workers": 2}
    return sides.sounder(name, env=env, algo=algo, settings=settings, **usual | options)


PPO = {
    CARTPOLE: _sounder("PPO", CARTPOLE, "PPO", COMMON | RAW, envs=8, steps=500_000, learns=SOLVED),
    PENDULUM: _sounder(
        "PPO", PENDULUM, "PPO", COMMON | RAW | {"lr": 1e-3, "gamma": 0.9}, envs=8, steps=500_000, learns=-250
    ),
    CHEETAH: _sounder("PPO", CHEETAH, "PPO", COMMON | NORMALIZED, envs=8, steps=200_000, learns=200),
}
A3C_ONE, A3C_TWO = (
    _sounder(name, CARTPOLE, "A3C", {"rollout": 5}, workers=workers, steps=1_000_000, learns=SOLVED)
    for name, workers in (("A3C, 1 worker", 1), ("A3C, 2 workers", 2))
)
A3C_VECTORIZED = _sounder(
    "A3C",
    NUMPY_VECTOR,
    "A3C",
    {"rollout": 5, "envs_per_update": 256},
    envs=512,
    steps=3_000_000,
    learns=SOLVED,
)
IMPALA_LOCAL, IMPALA_RAY = (
    _sounder(name, CARTPOLE, "IMPALA", IMPALA, backend=backend, steps=500_000, learns=SOLVED)
    for name, backend in (("IMPALA", "local"), ("IMPALA on Ray", "ray"))
)
IMPALA_LOCAL_TO_TARGET, IMPALA_RAY_TO_TARGET = (
    _sounder(name, CARTPOLE, "IMPALA", IMPALA, backend=backend, steps=2_000_000, target=SOLVED)
    for name, backend in (("IMPALA, time to 475", "local"), ("IMPALA on Ray, time to 475", "ray"))
)


def _recurrent(env: str, learns: float) -> Side:
    return _sounder("PPO", env, "PPO", RECURRENT | NORMALIZED, model=LSTM, steps=250_000, learns=learns)


def _dppo(settings: dict[str, Any]) -> Goal:
    two, one = (
        _sounder(name, CHEETAH, "DPPO", settings, envs=8, workers=workers, steps=100_000, learns=0)
        for name, workers in (("DPPO, 2 workers", 2), ("1 worker", 1))
    )
    return Goal(two, one, 1.6)


# The sleeping cases time the scheme alone: at a few thousand steps a second, they end before learning shows.


def _quorum() -> Goal:
    settings = {"rollout": 64, "minibatch": 192, "epochs": 4, "quorum": 3}
    slow, healthy = (
        _sounder(
            name, CARTPOLE, "DPPO", settings, sleep=0.001, envs=n, workers=n, steps=10_000, slow_index=index
        )
        for name, n, index in (("DPPO, quorum 3 of 4, one 10× slower", 4, 3), ("3 healthy workers", 3, None))
    )
    return Goal(slow, healthy, 0.8)


def _many_actors() -> Case:
    """Starting 64 processes on two cores takes longer than the run, so each side has one trial."""
    common = {"env": CARTPOLE, "algo": "IMPALA", "settings": IMPALA, "model": MLP, "sleep": 0.02, "seeds": 1}
    many = common | {"envs": 64, "workers": 64, "steps": 200_000, "learns": 200}
    one = sides.sounder("1 worker", envs=1, workers=1, steps=800, **common)
    local = sides.sounder("IMPALA, 64 workers", **many)
    on_ray = sides.sounder("IMPALA, 64 workers on four Ray nodes", function="on_nodes", nodes=4, **many)
    costs = (Goal(on_ray, quantity=each) for each in ("seconds_per_rollout", "bytes_per_rollout"))
    return Case("20 ms a step", [Goal(local, one, 55), Goal(on_ray, one, 55), *costs], extra=True)


def _learner_cost(name: str, backend: str) -> Goal:
    settings = {"rollout": 32, "envs": 16, "workers": 2, "steps": 200_000, "backend": backend}
    return Goal(sides.sounder(name, function="learner_cost", **settings), quantity="seconds_per_rollout")


# Peers, each in the fastest configuration found for it on two cores.

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
JAX_INLINE = {"XLA_FLAGS": "--xla_cpu_multi_thread_eigen=false", "JAX_CPU_ENABLE_ASYNC_DISPATCH": "0"}
LIMIT = {env: sides.limit(env, envs) for env, envs in ((CARTPOLE, 16), (PENDULUM, 8), (CHEETAH, 8))}


def sb3_like(
    name: str, algorithm: str, like: Side, variables: dict[str, str] = ONE_THREAD, **options: Any
) -> Side:
    """Stable-Baselines3 or a relative, on the environments and settings of one of Sounder's sides."""
    ours = dict(like.settings["settings"])
    if isinstance(ours.get("lr"), str):  # The peer is timed early in its run, at a schedule's first value.
        ours["lr"] = float(ours["lr"].split(":")[1])
    names = {"rollout": "n_steps", "minibatch": "batch_size", "epochs": "n_epochs", "lr": "learning_rate"}
    names |= {"gamma": "gamma", "gae_lambda": "gae_lambda"}
    options.setdefault("runs", sides.TRIALS if algorithm in ("PPO", "A2C") else 1)
    return sides.peer_rate(
        name,
        "sb3",
        variables=variables,
        algorithm=algorithm,
        env=like.settings["env"],
        envs=like.settings["envs"],
        settings={theirs: ours[key] for key, theirs in names.items() if key in ours},
        normalize=ours.get("normalize_observations", False),
        **options,
    )


SB3_A2C = sb3_like("Stable-Baselines3 A2C", "A2C", A3C_TWO)
SB3_BEST_ROUTE = sides.peer_to_target(
    "Stable-Baselines3's fastest PPO",
    "sb3",
    variables=ONE_THREAD,
    seeds=5,
    target=SOLVED,
    cap=60,
    algorithm="PPO",
    env=CARTPOLE,
    envs=32,
    # The RL Zoo's recipe with more environments, fewer epochs and a higher learning rate: twice as fast.
    settings={
        "n_steps": 32,
        "batch_size": 256,
        "n_epochs": 4,
        "learning_rate": 3e-3,
        "gamma": 0.98,
        "gae_lambda": 0.8,
    },
)
# With MKL, which is its fastest backend here, and an approximate tanh. Its PPO does not clip gradients.
RLTOOLS = sides.peer_rate(
    "RLtools PPO",
    "rltools",
    settings={
        "N_ENVIRONMENTS": 8,
        "ON_POLICY_RUNNER_STEPS_PER_ENV": 256,
        "BATCH_SIZE": 64,
        "N_EPOCHS": 10,
        "OPTIMIZER_ALPHA": 1e-3,
        "GAMMA": 0.9,
        "ACTION_ENTROPY_COEFFICIENT": 0.0,
        "ACTOR_ACTIVATION_FUNCTION": "FAST_TANH",
        "CRITIC_ACTIVATION_FUNCTION": "FAST_TANH",
    },
)
# On two cores RLlib and Sample Factory are about as fast in one process as in several, so both forms run.
_RLLIB: dict[str, Any] = {
    "variables": ONE_THREAD,
    "envs": 16,
    "rollout": 32,
    "training": {"lr": 3e-3, "vf_loss_coeff": 0.05, "entropy_coeff": 0.0},
}
RLLIB = sides.peer_to_target(
    "RLlib IMPALA, one process", "rllib", seeds=3, target=SOLVED, cap=60, runners=0, **_RLLIB
)
RLLIB_REMOTE = sides.peer_rate("RLlib IMPALA, a remote runner", "rllib", runners=1, **_RLLIB)
# Its own algorithm, APPO for one epoch: in 2.1.1 the V-trace option crashes the learner.
_FLAGS = {
    "num_workers": 1,
    "num_envs_per_worker": 16,
    "rollout": 32,
    "batch_size": 512,
    "recurrence": 1,
    "reward_scale": 0.1,
    "learning_rate": 1e-3,
    "value_bootstrap": True,
    "worker_num_splits": 1,
}
SAMPLE_FACTORY = sides.peer_to_target(
    "Sample Factory APPO",
    "sample-factory",
    variables=ONE_THREAD,
    seeds=3,
    target=SOLVED,
    cap=60,
    flags=_FLAGS,
)
SAMPLE_FACTORY_SERIAL = sides.peer_rate(
    "Sample Factory APPO, one process",
    "sample-factory",
    variables=ONE_THREAD,
    flags=_FLAGS | {"serial_mode": True, "async_rl": False, "batched_sampling": True},
)

# Goals.


def _ppo(env: str, sb3: float, sbx: float, of_limit: float | None, *more: Goal) -> Case:
    ours = PPO[env]
    goals = [
        Goal(ours, sb3_like("Stable-Baselines3", "PPO", ours), sb3),
        Goal(ours, sb3_like("SBX", "SBX PPO", ours, ONE_THREAD | JAX_INLINE), sbx),
        Goal(ours, LIMIT[env], of_limit),
    ]
    return Case(f"{env}, common settings", [*goals, *more])


def _lstm(env: str, learns: float, target: float) -> Case:
    ours = _recurrent(env, learns)
    # RecurrentPPO speeds up as episodes lengthen, so it first gets time to learn.
    theirs = sb3_like("RecurrentPPO", "RecurrentPPO", ours, warm=25)
    return Case(f"{env}, LSTM of 64", [Goal(ours, theirs, target)])


A3C_COMMAND, PPO_COMMAND = (sides.command_to_target(algo, SOLVED) for algo in ("a3c", "ppo"))
WORKER_MEMORY = sides.sounder("a PPO worker", function="worker_memory", algo="ppo", workers=2, steps=50_000)

CASES = {
    "ppo-cartpole": _ppo(CARTPOLE, 20, 9, None),
    "ppo-pendulum": _ppo(PENDULUM, 20, 9, None, Goal(PPO[PENDULUM], RLTOOLS)),
    "ppo-halfcheetah": _ppo(CHEETAH, 10, 6, 0.75),
    "a3c": Case(
        f"{CARTPOLE}, 16 environments, rollout 5",
        [Goal(A3C_TWO, SB3_A2C, 8), Goal(A3C_TWO, A3C_ONE, 1.7), Goal(A3C_TWO, LIMIT[CARTPOLE], 0.5)],
    ),
    "impala": Case(f"{CARTPOLE}, batch 512", [Goal(IMPALA_LOCAL, LIMIT[CARTPOLE], 0.5)]),
    "vectorized": Case(NUMPY_VECTOR, [Goal(A3C_VECTORIZED, SB3_A2C, 50)]),
    "lstm": _lstm(CARTPOLE, SOLVED, 10),
    "lstm-hidden": _lstm(HIDDEN_VELOCITIES, 450, 4),
    "dppo-common": Case(f"{CHEETAH}, common settings", [_dppo(COMMON | NORMALIZED)]),
    "dppo-large": Case(
        f"{CHEETAH}, minibatch 512", [_dppo(COMMON | NORMALIZED | {"minibatch": 512, "lr": 1e-3})]
    ),
    "command": Case(
        "whole process",
        [
            Goal(PPO_COMMAND, target=4, quantity="process_seconds"),
            Goal(sides.help_command(), target=0.5, quantity="process_seconds"),
            Goal(sides.compilation("ppo"), target=30, quantity="process_seconds"),
        ],
    ),
    "memory": Case("peak memory", [Goal(WORKER_MEMORY, target=200, quantity="megabytes")]),
    "to-target": Case(
        "whole process",
        [
            Goal(A3C_COMMAND, SB3_BEST_ROUTE, 5, "process_seconds"),
            Goal(PPO_COMMAND, SB3_BEST_ROUTE, None, "process_seconds"),
        ],
        extra=True,
    ),
    "impala-peers": Case(
        f"{CARTPOLE}, batch 512",
        [
            Goal(IMPALA_LOCAL, RLLIB, 6),
            Goal(IMPALA_LOCAL, RLLIB_REMOTE, 6),
            Goal(IMPALA_LOCAL, SAMPLE_FACTORY, 4),
            Goal(IMPALA_LOCAL, SAMPLE_FACTORY_SERIAL, 4),
            Goal(IMPALA_LOCAL_TO_TARGET, RLLIB, 1, "seconds"),
            Goal(IMPALA_LOCAL_TO_TARGET, SAMPLE_FACTORY, 1, "seconds"),
            Goal(IMPALA_RAY, RLLIB, 3),
            Goal(IMPALA_RAY, RLLIB_REMOTE, 3),
            Goal(IMPALA_RAY_TO_TARGET, RLLIB, None, "seconds"),
        ],
        extra=True,
    ),
    "learner-cost": Case(
        "the learner's CPU time, 256 steps",
        [_learner_cost("IMPALA", "local"), _learner_cost("IMPALA on Ray", "ray")],
        extra=True,
    ),
    "quorum": Case("1 ms a step", [_quorum()], extra=True),
    "sleeping": _many_actors(),
}
