"""The settings of a run that are not the algorithm's or the model's."""

from dataclasses import dataclass

from sounder._config.measure import read_best_by, read_limits
from sounder._config.schema import Settings, choice, flag, integer, number, positive, setting, text
from sounder._config.track import read_names

DEFAULT_STEPS = 1_000_000
STOPS = ("steps", "seconds", "target")


@dataclass(frozen=True, kw_only=True)
class Options(Settings):
    steps: int | None = setting(
        integer(0), "stop after this many steps in all (default: 1M, if nothing else stops)"
    )
    seconds: float | None = setting(positive, "stop after this much training time")
    target: float | None = setting(number(), "stop at this mean return over a full window of episodes")
    target_window: int = setting(integer(), "episodes in the window of the mean return", 100)
    envs: int | None = setting(integer(), "environments in all, split over the workers")
    workers: int | None = setting(integer(), "processes that step environments; 1 stays in this process")
    seed: int = setting(integer(0), "seed of weights, environments and actions", 0)
    backend: str = setting(choice("backend", "local", "ray"), "where workers run: local or ray", "local")
    address: str | None = setting(text, "the Ray cluster to connect to")
    cpus_per_worker: float = setting(positive, "CPUs that each worker reserves on Ray", 1.0)
    compiled: bool | None = setting(flag, "require the compiled path, or refuse it (default: where possible)")
    device: str = setting(text, "cpu or cuda, for a central learner", "cpu")
    eval_every: int | None = setting(integer(), "steps between evaluations")
    eval_episodes: int = setting(integer(), "episodes in each evaluation", 10)
    best_by: str | None = setting(
        read_best_by, "the column that picks the best checkpoint; --best-by=-NAME if lower is better"
    )
    limits: dict[str, float] | None = setting(
        read_limits, "the most that an episode's sum of a number in info may be, in the mean: NAME=X,NAME=X"
    )
    duration: str | None = setting(
        text, "the number in info that says how long a step took; it is discounted by gamma to that power"
    )
    checkpoint_seconds: float = setting(number(0), "seconds between checkpoints", 60.0)
    keep_checkpoints: int = setting(integer(), "latest checkpoints to keep, beside the best", 3)
    on_env_error: str = setting(
        choice("on_env_error", "raise", "restart"), "if an environment raises: raise or restart", "raise"
    )
    step_timeout: float | None = setting(positive, "seconds after which a step or reset counts as hung")
    max_restarts: int = setting(integer(0), "lost workers to replace before giving up", 5)
    track: tuple[str, ...] | None = setting(read_names, "also send the run to tensorboard, wandb or mlflow")
