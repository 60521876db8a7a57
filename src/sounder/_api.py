"""`train`, `imitate`, `resume`, `load` and `evaluate`: wiring only."""

import contextlib
import dataclasses
import inspect
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from sounder import _shared_values
from sounder._algorithms import imitation, registry
from sounder._algorithms.auto import Auto
from sounder._algorithms.bc import BC
from sounder._algorithms.imitation import Imitation
from sounder._config import schema
from sounder._config.options import STOPS
from sounder._config.self_play import SelfPlay
from sounder._envs.source import resolve
from sounder._learning.base import Algorithm, Offline
from sounder._models.model import Model
from sounder._rollout.outcomes import MAX_STEPS, Evaluation
from sounder._runs.folder import RunFolder
from sounder._shared_values import SharedValue
from sounder._training import resuming
from sounder._training.config import Config, can_be_asked, read_config
from sounder._training.launch import build_trainer, launch
from sounder._training.results import Run
from sounder._training.saved_policies import Partial, read_saved
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._agent.agent import Agent
    from sounder._training.callbacks.hooks import Update

PathLike = str | os.PathLike[str]
Hook = Callable[["Update"], object]


def train(
    env: Any,
    algo: str | Algorithm = "ppo",
    *,
    steps: int | float | str | None = None,
    seconds: float | None = None,
    target: float | None = None,
    target_window: int = 100,
    envs: int | None = None,
    workers: int | None = None,
    seed: int = 0,
    env_kwargs: Mapping[str, Any] | None = None,
    model: Model | Callable[..., Any] | None = None,
    init: "Agent | Mapping[Any, Agent] | Run | PathLike | Partial | None" = None,
    data: Any = None,
    policies: Mapping[Any, Any] | Callable[[Any], Any] | None = None,
    self_play: bool | SelfPlay = False,
    compiled: bool | None = None,
    device: str = "cpu",
    backend: Literal["local", "ray"] = "local",
    address: str | None = None,
    cpus_per_worker: float = 1.0,
    shared: Iterable[SharedValue] | None = None,
    on_update: Hook | Sequence[Hook] | None = None,
    extra_loss: Callable[[Any], Any] | None = None,
    out: PathLike | None = None,
    resume: Literal["auto"] | None = None,
    checkpoint_seconds: float = 60.0,
    keep_checkpoints: int = 3,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    best_by: str | None = None,
    limits: Mapping[str, float] | None = None,
    duration: str | None = None,
    on_env_error: Literal["raise", "restart"] = "raise",
    step_timeout: float | None = None,
    max_restarts: int = 5,
    track: Any = None,
    progress: bool = True,
    **misspelt: Any,
) -> Run:
    """Train an agent until the first of `steps`, `seconds` and `target` is reached, and return the `Run`.

    With none of the three, it trains for 1M steps. The default under "auto" is 60 seconds, and on a log it is 20,000
    gradient steps. Ctrl-C saves the run, and raises a `KeyboardInterrupt` whose `run` is the run so far.

    Args:
        env: What to learn in. It is a Gymnasium id, "file.py:name", "package.module:name", a class, a function that
            makes an environment, an instance to copy, `Vectorized` or `Atari` (docs/environments.md#ways-to-name-one).
            For "iql", "td3+bc" and "bc" it is a log, such as a `Dataset` (docs/plants.md#learn-from-it).
        algo: A name such as "ppo", settings such as `PPO(lr=3e-4)`, or "auto" to try several (docs/auto.md).
        steps: The budget in steps, counted over all environments. The last batch is always finished, and `steps=0`
            gives the untrained agent. On a log these are gradient steps.
        seconds: The budget in training time, which leaves out start-up.
        target, target_window: The run stops when the mean return of the last `target_window` episodes reaches `target`.
            That many episodes must have ended first.
        envs: The number of environments in all, which are split over the workers. The default depends on the algorithm.
        workers: The number of processes that step environments. With 1, they stay in your process. The default depends
            on the machine and the job.
        seed: The seed of weights, environments and actions. It also seeds `random`, `np.random` and PyTorch wherever
            environments run.
        env_kwargs: The arguments that each environment is made with.
        model: A `Model`, or a function that makes your own network (docs/models.md).
        init: An agent, a `Run` or a path to start from, normalisers included. The model's settings must match, except
            that a new `log_std` replaces the learnt deviation. `Partial(agent)` takes only what fits
            (docs/starting.md).
        data: A log that "sac", "td3" or "dqn" learns from beside the environment (docs/replay.md#going-on-from-a-log).
        policies: In a game, a dict or a function that says who plays each agent (docs/games.md#policies).
        self_play: True or a `SelfPlay`, to play against earlier versions too (docs/games.md#self-play).
        compiled: True requires the compiled path and False refuses it, both for the network and for a `CompiledEnv`. By
            default it is used wherever it can be.
        device: "cpu", or "cuda" for a central learner on a GPU (docs/models.md#on-a-gpu).
        backend, address, cpus_per_worker: With `backend="ray"`, workers run on the cluster at `address`, and each
            reserves `cpus_per_worker` CPUs (docs/cluster.md).
        shared: Each `SharedValue` that environments and models read (docs/shared-values.md).
        on_update: A function that is called with an `Update` after each update, or a list of such functions.
        extra_loss: A function that adds a term to the algorithm's loss (docs/models.md#an-extra-loss).
        out: The run folder. Without it nothing is written (docs/runs.md).
        resume: With "auto", a run that is already in `out` is continued.
        checkpoint_seconds, keep_checkpoints: The time between checkpoints, and how many of the latest are kept beside
            the best.
        eval_env, eval_env_kwargs: The environment for periodic evaluation, and its arguments. By default it is a copy
            of the one for training.
        eval_every, eval_episodes: The steps between evaluations, and the episodes in each
            (docs/tools.md#while-training).
        best_by: The column of the metrics that picks the best checkpoint, and that `tune` and `report` follow. By
            default it is the return (docs/tools.md#your-own-measure).
        limits: Upper limits on costs, by their names in `info`. Each is on the mean of an episode's total
            (docs/plants.md#limits).
        duration: The name of the number in `info` that says how long a step took. The step is discounted by `gamma` to
            that power (docs/algorithms.md#steps-that-take-unequal-times).
        on_env_error: With "raise", an environment's exception ends the run. With "restart", the environment is made
            again (docs/runs.md#supervision).
        step_timeout: The seconds after which a step or a reset counts as hung. By default Sounder waits for ever.
        max_restarts: How many lost workers are replaced before the run gives up.
        track: "tensorboard", "wandb", "mlflow", an object with `log(metrics, step)`, or a list of these
            (docs/tools.md#trackers).
        progress: Whether to show progress.
    """
    algorithm = registry.resolve(algo)
    for name in misspelt.keys() & schema.names(algorithm):
        raise ConfigError(
            f"{name} is a setting of the algorithm: pass algo=sounder.{type(algorithm).__name__}({name}=...)."
        )
    schema.require_known("argument", misspelt, [*inspect.signature(train).parameters][:-1])
    config = read_config(
        env,
        algorithm,
        steps=steps,
        seconds=seconds,
        target=target,
        target_window=target_window,
        envs=envs,
        workers=workers,
        seed=seed,
        env_kwargs=env_kwargs,
        model=model,
        init=init,
        data=data,
        policies=policies,
        self_play=self_play,
        compiled=compiled,
        device=device,
        backend=backend,
        address=address,
        cpus_per_worker=cpus_per_worker,
        shared=shared,
        on_update=on_update,
        extra_loss=extra_loss,
        out=out,
        resume=resume,
        checkpoint_seconds=checkpoint_seconds,
        keep_checkpoints=keep_checkpoints,
        eval_env=eval_env,
        eval_env_kwargs=eval_env_kwargs,
        eval_every=eval_every,
        eval_episodes=eval_episodes,
        best_by=best_by,
        limits=limits,
        duration=duration,
        on_env_error=on_env_error,
        step_timeout=step_timeout,
        max_restarts=max_restarts,
        track=track,
        progress=progress,
    )
    return _launch(config)


def _launch(config: Config) -> Run:
    if not isinstance(config.algorithm, Auto):
        return launch(config, build_trainer)
    from sounder._auto.contest import Contest

    return launch(config, Contest)


def imitate(
    env: Any, teacher: Any, *, observation_space: Any = None, action_space: Any = None, **settings: Any
) -> Run:
    """Train an agent to act as `teacher` does, and return the `Run`. See docs/imitation.md.

    Args:
        env: An environment as for `train`, or None to learn from demonstrations alone. With None, the call is
            `train(Dataset(teacher, observation_space=..., action_space=...), "bc")`.
        teacher: An `Agent` or a function from an observation to an action, which is asked wherever the student goes. It
            may also be a list of episodes, each with `observations`, `actions` and, if known, `rewards`.
        observation_space, action_space: The spaces of the demonstrations, where there is no environment.
        settings: Arguments of `train`, and settings such as `lr`, `minibatch` and `updates_per_step`. Unless one of
            them sets a budget or a target, the run takes 20,000 steps.
    """
    kind, others = BC if env is None else Imitation, ("env", "algo", "data", "misspelt")
    known = [name for name in inspect.signature(train).parameters if name not in others]
    schema.require_known("argument", settings, known + schema.names(kind))
    if teacher is None:
        raise ConfigError("imitate needs a teacher: an Agent, a function or demonstrations.")
    if env is None and can_be_asked(teacher):
        raise ConfigError(
            "An agent or a function needs an environment to be asked in. Only demonstrations need none."
        )
    if env is not None and (observation_space is not None or action_space is not None):
        raise ConfigError("Spaces are for imitate(None, ...): the environment has its own.")
    algorithm = kind(**{name: settings.pop(name) for name in settings.keys() & schema.names(kind)})
    if env is None:
        from sounder._data.dataset import as_dataset

        return train(
            as_dataset(teacher, observation_space, action_space, demonstrations=True), algorithm, **settings
        )
    if all(settings.get(stop) is None for stop in STOPS):
        settings["steps"] = imitation.STEPS
    return _launch(read_config(env, algorithm, teacher=teacher, **settings))


def resume(
    path: PathLike,
    *,
    env: Any = None,
    model: Model | Callable[..., Any] | None = None,
    algo: str | Algorithm | None = None,
    shared: Iterable[SharedValue] | None = None,
    on_update: Hook | Sequence[Hook] | None = None,
    extra_loss: Callable[[Any], Any] | None = None,
    teacher: Any = None,
    data: Any = None,
    policies: Mapping[Any, Any] | Callable[[Any], Any] | None = None,
    self_play: bool | SelfPlay | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env: Any = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    progress: bool = True,
    **overrides: Any,
) -> Run:
    """Continue or extend the run in `path` from its latest checkpoint, and return the `Run`.

    Your code is never imported from the folder, so pass again whatever code the run used. Pass its `data` again too,
    unless that came from a file. `overrides` are settings of `train` or of the algorithm, and among them `steps` and
    `seconds` are totals for the whole run. Environments start new episodes. See docs/runs.md#resume.
    """
    folder = RunFolder(path)
    stored = folder.config()
    if teacher is not None and stored["algo"].get("name") == "bc":  # As `imitate` took it.
        teacher, data = None, teacher
    given = {
        "data": data,
        "env": env,
        "algo": algo,
        "on_update": on_update,
        "extra_loss": extra_loss,
        "teacher": teacher,
        "policies": policies,
        "env_kwargs": env_kwargs,
        "eval_env": eval_env,
        "eval_env_kwargs": eval_env_kwargs,
    }
    named = _shared_values.by_name(shared)
    resuming.require_code(stored, given, named)
    taught = "teacher" in stored["code"]
    if teacher is not None and not taught:
        raise ConfigError("This run has no teacher. To learn from one, call imitate with init=.")
    if data is not None and "data" not in stored | stored["code"]:
        raise ConfigError("This run has no data. To learn from a log too, call train with init= and data=.")
    algorithm, options = resuming.settings(folder, stored, Imitation if taught else algo, overrides)
    if (offline := isinstance(algorithm, Offline)) and env is not None:
        raise ConfigError("This run has no environment. To go on in one, call train with init= and data=.")
    code: dict[str, Any] = {
        name: stored.get(name) if value is None else value for name, value in given.items()
    }
    code |= {
        "env": None if offline else resolve(code["env"], code.pop("env_kwargs"), stored["atari"]),
        "algo": algorithm,
        "data": resuming.log_in(stored, data),
        "policies": policies if callable(policies) else stored["policies"] | dict(policies or {}),
        "self_play": resuming.self_play(stored, self_play),
        "model": model,
        "shared": named.values(),
    }
    return _launch(read_config(**options, **code, out=path, resume="auto", progress=progress))


def load(
    path: PathLike,
    *,
    checkpoint: str | int | None = None,
    model: Model | Callable[..., Any] | None = None,
    shared: Iterable[SharedValue] | None = None,
) -> Any:
    """Return the `Agent` in a run folder, or in a file from `Agent.save`. A game's run gives a dict of them by name.

    Args:
        checkpoint: "latest", "best" or a step count. By default it is the agent that `train` gave, which is the latest
            or, for a run with `limits`, the best within them.
        model: Your own network or encoder. It is needed for `agent.module`, or if the network did not compile.
        shared: The run's shared values, which get their saved arrays.
    """
    saved = read_saved(path, checkpoint)

    from sounder._agent.agent import Agent
    from sounder._agent.policy import Policy, saved_values

    _shared_values.restore(named := _shared_values.by_name(shared), saved_values(saved.first))
    policies = [Policy.from_saved(part, model, named) for part in saved.parts]
    if not saved.is_game:
        return Agent(policies[0])
    return {
        name: Agent(policy.seated(name))
        for team, policy in zip(saved.teams, policies, strict=True)
        for name in team
    }


def evaluate(
    agent: "Agent | Callable[..., Any] | Literal['random'] | Mapping[Any, Any]",
    env: Any,
    *,
    episodes: int = 10,
    seed: int = 0,
    deterministic: bool | None = None,
    opening: int | None = None,
    max_steps: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    step_timeout: float | None = None,
) -> Evaluation:
    """Play whole episodes, and return their `Evaluation`.

    Args:
        agent: An `Agent`, a function from an observation to an action, or "random". In a game, give one of these for
            all, or a dict with one for each agent.
        env, env_kwargs: The environment and its arguments, as for `train`.
        episodes, seed: Episode `k`, counted from 0, starts from `reset(seed=seed + k)`.
        deterministic: This is as for `Agent.act`.
        opening: How many of a game's first steps are random. By default, a match that would repeat one game varies its
            openings (docs/games.md#matches).
        max_steps: An episode is stopped after this many steps, by default 30,000.
        step_timeout: If it is given, the episodes are played in a process of their own, and an environment that hangs
            for this many seconds is an error.
    """
    from sounder._agent.policy import Policy
    from sounder._rollout.evaluation import VECTOR_WIDTH, open_evaluator
    from sounder._rollout.mapping import Players, player_of

    player = player_of(agent)
    atari, at_once = (player.atari, VECTOR_WIDTH) if isinstance(player, Policy) else (None, 1)
    episodes = schema.read("episodes", schema.integer(), episodes)
    seed = schema.read("seed", schema.integer(0), seed or 0)
    cap = schema.read("max_steps", schema.integer(), MAX_STEPS if max_steps is None else max_steps)
    timeout = None if step_timeout is None else schema.read("step_timeout", schema.positive, step_timeout)
    opening = None if opening is None else schema.read("opening", schema.integer(0), opening)
    source = resolve(env, env_kwargs, atari)
    if callable(player):  # A function was written for the observations as the environment gives them.
        source = dataclasses.replace(source, unnormalised=("rewards",))
    with contextlib.closing(open_evaluator(source, episodes, seed, timeout, at_once=at_once)) as evaluator:
        result = evaluator.run(player, deterministic, cap, opening)
    if result.capped:
        warnings.warn(
            f"{result.capped} of {episodes} episodes were stopped at max_steps={cap:,}.", stacklevel=2
        )
    players = player.by_agent.values() if isinstance(player, Players) else [player]
    return result.knowing(
        name for x in players if isinstance(x, Policy) for name in x.architecture.interface.limits
    )
