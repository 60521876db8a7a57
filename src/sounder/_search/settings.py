"""The settings of a controller and of a search. The command line makes its flags from them."""

from dataclasses import dataclass

from sounder._config.schema import Settings, choice, flag, integer, number, positive, setting, text
from sounder.errors import ConfigError

_RATE = number(0, 1000)


@dataclass(frozen=True)
class ControllerSettings(Settings):
    budget: int = setting(integer(), "how many evaluations to make")
    maximize: bool = setting(flag, "whether higher scores are better", True)
    batch: int = setting(integer(), "scores in each update (default: 32, fewer for a small budget)")
    lr: float = setting(_RATE, "Adam's learning rate (default: from the network and the budget)")
    entropy: float = setting(_RATE, "weight of the entropy bonus, in deviations of the score", 0.02)
    baseline: str = setting(
        choice("baseline", "leave-one-out", "moving-average"),
        "leave-one-out or moving-average",
        "leave-one-out",
    )
    outputs: str | None = setting(
        choice("outputs", "logits", "probs"), "what your network gives: logits or probs"
    )
    seed: int = setting(integer(0), "seed of the controller (default: a new one)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch == 1 and self.baseline == "leave-one-out":
            raise ConfigError(
                "A batch of 1 has no other score to compare with. Use baseline='moving-average'."
            )


@dataclass(frozen=True)
class SearchSettings(Settings):
    target: float | None = setting(number(), "stop at a score this good")
    seconds: float | None = setting(positive, "start no evaluation after this many seconds")
    workers: int = setting(integer(), "evaluations that run at once", 1)
    backend: str = setting(choice("backend", "local", "ray"), "where workers live: local or ray", "local")
    address: str | None = setting(text, "the Ray cluster to join")
    cpus_per_worker: float = setting(positive, "CPUs that Ray reserves for each worker", 1.0)
    timeout: float | None = setting(positive, "seconds after which a call of the function has failed")
    max_failures: int = setting(integer(), "stop when this many evaluations in a row have failed", 100)
    batched: bool = setting(flag, "the function takes many choices and returns a score for each", False)
    skip_repeats: bool = setting(flag, "the function is deterministic: evaluate no choice twice", False)
    synchronous: bool = setting(
        flag, "finish each batch first, so that workers do not change the result", False
    )
