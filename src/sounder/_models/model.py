"""The settings of the built-in network."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sounder._config import schema, user_code
from sounder._config.schema import setting
from sounder.errors import ConfigError

CONVOLUTIONS = ("small", "a3c", "nature")
ACTIVATIONS = ("tanh", "relu", "elu", "gelu", "silu")


def _read_encoder(value: Any) -> Any:
    if isinstance(value, str):
        return (
            user_code.import_object(value) if ":" in value else schema.choice("encoder", *CONVOLUTIONS)(value)
        )
    if not callable(value) or hasattr(value, "state_dict") and not isinstance(value, type):  # noqa: RUF021
        raise ValueError("a name, or a function from the observation space to a new nn.Module")
    return value


def _read_key(value: Any) -> str:
    return str(value).strip()


@dataclass(frozen=True)
class Model(schema.Settings):
    """The settings of the built-in network, which is an encoder, then `hidden` layers, then memory, then the heads.

    Actor and critic are separate networks, unless there is an encoder or an image, which they share. They then share
    the layers after it too, unless `critic_hidden` or `critic_only` is set. They also share the layers over lists and
    graphs (docs/lists.md#the-built-in-network), after which each has its own. See docs/models.md.

    The default layers depend on the observations and on the algorithm. The first row that fits applies:

    | case | `hidden` | `activation` |
    | --- | --- | --- |
    | images | `(256,)`, or `(512,)` after the "nature" encoder | "relu" |
    | several agents, or SAC, TD3, DQN, AlphaZero, IQL or TD3BC | `(128, 128)` | "relu" |
    | continuous actions under A2C, A3C, IMPALA, APPO or REINFORCE | `(64, 64)` | "relu" |
    | any other | `(64, 64)` | "tanh" |

    - `encoder` is "small" by default for images. Your own is a function from the observation space to an `nn.Module`
      that maps a float32 batch to `[batch, features]`.
    - `log_std` is −0.8 by default under PPO and DPPO.
    - `distribution` may be "squashed" (by tanh) or "beta" only for actions with two bounds.
    - `critic_only` names keys that `Agent.value` needs, and that `act`, `evaluate` and exports do not.
    - `images=False` reads arrays that are shaped like images as vectors. So does the default, if all of them are grids
      of whole-number codes with sides of up to 11. Giving `images=True` or an `encoder` overrides that.
    """

    hidden: tuple[int, ...] | None = setting(
        schema.several(schema.integer()), "layer widths (default: by algorithm and spaces)"
    )
    activation: str | None = setting(
        schema.choice("activation", *ACTIVATIONS),
        "tanh, relu, elu, gelu or silu (default: by algorithm and spaces)",
    )
    memory: str | None = setting(schema.choice("memory", "lstm", "gru"), "lstm or gru")
    memory_size: int | None = setting(
        schema.integer(), "units of memory (default: 64; after convolutions, 128)"
    )
    memory_layers: int = setting(schema.integer(), "layers of memory", 1)
    feedback: bool = setting(schema.flag, "also input the last action, last reward and step count", False)
    encoder: str | Callable[..., Any] | None = setting(
        _read_encoder, "convolutions (small, a3c, nature), or your own as file.py:name"
    )
    log_std: float = setting(schema.number(-20, 5), "first log deviation of continuous actions", -0.5)
    distribution: str = setting(
        schema.choice("distribution", "gaussian", "squashed", "beta"),
        "of continuous actions: gaussian or, if they are bounded, squashed or beta",
        "gaussian",
    )
    layer_norm: bool | None = setting(
        schema.flag, "normalise each hidden layer before its activation (default: only under dqn)"
    )
    residual: bool = setting(
        schema.flag, "add its input to each hidden layer as wide as the one before", False
    )
    critic_hidden: tuple[int, ...] | None = setting(
        schema.several(schema.integer()), "the critic's layer widths (default: as hidden)"
    )
    critic_only: tuple[str, ...] = setting(
        schema.several(_read_key), "keys of a Dict observation that the policy never sees", ()
    )
    item_size: int = setting(schema.integer(), "features of each item of a list, or node of a graph", 32)
    item_layers: int = setting(schema.integer(0), "layers in which items learn of each other", 2)
    attention_heads: int = setting(schema.integer(0), "heads in each item layer; 0 only pools", 2)
    images: bool = setting(schema.flag, "read arrays that are shaped like images as images", True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.encoder, str) and not self.images:
            raise ConfigError(
                f"encoder={self.encoder!r} is for images, and images=False says there are none."
            )
