"""The REINFORCE controller: proposes choices, and learns from their scores."""

import dataclasses
import math
import os
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from sounder._config import schema
from sounder._health.findings import Finding
from sounder._search import saving
from sounder._search.health import SearchHealth
from sounder._search.networks import ControllerNetwork, PositionTable, SuccessorTable
from sounder._search.reinforce import Adam, Baseline, logit_gradient
from sounder._search.scores import read_scores
from sounder._search.settings import ControllerSettings
from sounder._search.spaces import Orders, Space, from_description, read_space, require_same
from sounder._seeding import derive
from sounder.errors import ConfigError, _require_pytorch

_HUGE = 1e300
"""A penalty of the largest float would overflow the mean of a batch."""


class Controller:
    """A controller proposes choices with `ask`, and learns better ones from the scores given to `tell`.

    Args:
        space: a list of sizes, a dict of name to options, or a `Permutation`.
        network: `"independent"`, `"lstm"` for choices that depend on each other, or your own `nn.Module`.
        inputs: what your module is called with; a tuple is several arguments.
        outputs: whether your module returns `"logits"` or `"probs"`.
        maximize: whether higher scores are better.
        budget: about how many scores you will tell. It limits nothing, but sets the default `batch` and `lr`.
        batch: scores in each update.
        lr: Adam's learning rate. The default suits the budget and the network, your own included.
        entropy: the weight of the entropy bonus, in standard deviations of a batch's scores.
        baseline: `"leave-one-out"` or `"moving-average"`.
        seed: by default, a new one.
    """

    def __init__(
        self,
        space: Any,
        *,
        network: Any = "independent",
        inputs: Any = None,
        outputs: str | None = None,
        maximize: bool = True,
        budget: int | None = None,
        batch: int | None = None,
        lr: float | None = None,
        entropy: float | None = None,
        baseline: str = "leave-one-out",
        seed: int | None = None,
    ) -> None:
        self._space = read_space(space)
        self._kind = "module"
        if isinstance(network, str):
            self._kind = network = schema.choice("network", "independent", "lstm")(network)
        if self._kind != "module" and (inputs is not None or outputs is not None):
            raise ConfigError(
                "inputs and outputs describe your own module. Pass it as network=, or leave them out."
            )
        given: dict[str, Any] = {"budget": budget, "maximize": maximize, "batch": batch, "lr": lr}
        given |= {"entropy": entropy, "baseline": baseline, "outputs": outputs, "seed": seed}
        settings = _with_defaults(ControllerSettings(**given), self._space)
        self._network, sensitivity = _make_network(self._space, network, inputs, settings)
        if settings.lr is None:
            settings = dataclasses.replace(settings, lr=_default_lr(settings.budget) / sensitivity)
        self._settings = settings
        self._adam = Adam(self._network.size)
        self._baseline = Baseline(moving=self._settings.baseline == "moving-average")
        self._health = SearchHealth()
        self._sign = 1.0 if self._settings.maximize else -1.0
        self._random_entropy = math.log(self._space.count())
        self._told = self._updates = 0
        # Results short of a batch, and the best so far. Their scores are signed, and NaN for a failure.
        self._waiting_rows: list[np.ndarray] = []
        self._waiting_scores: list[float] = []
        self._best_row: np.ndarray | None = None
        self._best_score = -math.inf
        self._seek(0)

    def ask(self, count: int | None = None) -> list[Any]:
        """Return `count` new choices, by default a batch. None of them has to be told."""
        count = self._settings.batch if count is None else schema.read("count", schema.integer(0), count)
        return list(self._space.decode(self._propose(count))) if count else []

    def tell(self, choices: Iterable[Any], scores: Iterable[Any]) -> None:
        """Give the scores of any choices, in any order. It updates once for each batch that they fill.

        A score of None, NaN or infinity marks a failed evaluation. One bad entry refuses them all.
        """
        if isinstance(choices, Mapping) or not isinstance(choices, Iterable):
            raise ConfigError("tell takes a list of choices and a list of scores: tell([choice], [score]).")
        rows = self._space.encode(list(choices))
        self._learn(rows, read_scores(scores, len(rows)).tolist())

    @property
    def mode(self) -> Any:
        """The choice made by taking the likeliest option at each position. Trust it when scores are noisy."""
        return self._space.decode(self._network.sample(None))[0]

    @property
    def best(self) -> Any:
        """The choice with the best score told, or None."""
        return None if self._best_row is None else self._space.decode(self._best_row[None])[0]

    @property
    def best_score(self) -> float | None:
        """The best score told, or None."""
        return None if self._best_row is None else self._sign * self._best_score

    @property
    def evaluations(self) -> int:
        """How many scores it has been told."""
        return self._told

    @property
    def updates(self) -> int:
        """How many updates it has made."""
        return self._updates

    @property
    def findings(self) -> list[Finding]:
        """Signs of trouble, each with a `code` and a `message`."""
        return list(self._health.findings)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, from which `load` goes on exactly as this controller would."""
        saving.write_controller(Path(path), *self._state())

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, space: Any = None, network: Any = None, inputs: Any = None
    ) -> Self:
        """Return a saved controller.

        Files hold no code, so pass your own `network` and its `inputs` again, and the
        `space` if it has options other than numbers, text, booleans, None and lists of those.
        """
        path = Path(path)
        header, arrays = saving.read_controller(path)
        with saving.reading(path):
            if network is None and header["network"] == "module":
                raise ConfigError(
                    f"{path} holds the weights of your own module. Pass one like it as network=."
                )
            controller = cls(
                from_description(header["space"]) if space is None else space,
                network=header["network"] if network is None else network,
                inputs=inputs,
                **header["settings"],
            )
            controller._restore(header, arrays, path)
        return controller

    # What follows is shared with the rest of this package, where a choice is a row of indices.

    @property
    def _room(self) -> int:
        """How many more scores the next update needs."""
        return max(self._settings.batch - len(self._waiting_scores), 1)

    def _reached(self, target: float) -> bool:
        return self._best_row is not None and self._best_score >= self._sign * target

    def _seek(self, proposals: int) -> None:
        """Go to just after this many proposals. Each has its own random numbers, however it is asked for."""
        self._proposals = proposals
        bits = np.random.PCG64(derive(self._settings.seed, "proposals"))
        self._generator = np.random.Generator(bits.advance(proposals * self._space.length))

    def _propose(self, count: int) -> np.ndarray:
        self._proposals += count
        return self._network.sample(self._generator.random((count, self._space.length)))

    def _learn(self, rows: Iterable[np.ndarray], scores: Iterable[float]) -> None:
        for row, score in zip(rows, scores, strict=True):
            signed = self._sign * score if math.isfinite(score) else math.nan
            if signed > self._best_score:
                self._best_row, self._best_score = row, signed
            self._told += 1
            self._waiting_rows.append(row)
            self._waiting_scores.append(signed)
            if len(self._waiting_scores) >= self._settings.batch:
                self._update()

    def _update(self) -> None:
        """One step, in which each choice is weighted by its own advantage."""
        rows, scores = np.array(self._waiting_rows), np.clip(self._waiting_scores, -_HUGE, _HUGE)
        self._waiting_rows, self._waiting_scores = [], []
        settings, network = self._settings, self._network
        advantages = self._baseline.advantages(scores)
        gradient, entropy = logit_gradient(
            network.forward(rows), self._space.allowed(rows), rows, advantages, settings.entropy
        )
        self._updates += 1
        network.move(settings.lr * self._adam.direction(network.backward(gradient), self._updates))
        share = entropy / self._random_entropy if self._random_entropy else 1.0
        self._health.observe(scores, share, updates=self._updates, told=self._told, budget=settings.budget)

    def _describe(self) -> dict[str, Any]:
        return {
            "space": self._space.describe(),
            "network": self._kind,
            "settings": dataclasses.asdict(self._settings),
        }

    def _require_like(self, saved: Mapping[str, Any], path: Path) -> None:
        """Refuse saved work, as `_describe` described it, that this controller cannot go on from."""
        require_same("space", saved["space"], self._space.describe(), path)
        require_same("network", saved["network"], self._kind, path)
        require_same("maximize", saved["settings"]["maximize"], self._settings.maximize, path)

    def _state(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        header = self._describe() | {
            "counts": [self._proposals, self._told, self._updates],
            "baseline": [self._baseline.mean, self._baseline.spread],
            "health": dataclasses.asdict(self._health),
            "best": None if self._best_row is None else [self._best_row.tolist(), self._best_score],
            "waiting": [[row.tolist() for row in self._waiting_rows], self._waiting_scores],
        }
        weights = {f"network.{name}": array for name, array in self._network.state().items()}
        return header, {"moments": self._adam.moments, **weights}

    def _restore(self, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], path: Path) -> None:
        """Take up the state that `_state` gave, and keep this controller's settings."""
        self._require_like(header, path)
        shapes = [{name: array.shape for name, array in each.items()} for each in (arrays, self._state()[1])]
        if shapes[0] != shapes[1]:
            name = max(name for name, _ in shapes[0].items() ^ shapes[1].items())
            raise ConfigError(
                f"The weights in {path} do not fit this network: {name} differs. Pass one like it."
            )
        proposals, self._told, self._updates = map(int, header["counts"])
        self._seek(proposals)
        if self._baseline.moving:
            self._baseline.mean, self._baseline.spread = header["baseline"]
        self._health = SearchHealth(**header["health"])
        self._health.findings = [Finding(**finding) for finding in header["health"]["findings"]]
        if header["best"] is not None:
            self._best_row = self._space.check(header["best"][:1])[0]
            self._best_score = float(header["best"][1])
        rows, scores = header["waiting"]
        self._waiting_rows, self._waiting_scores = list(self._space.check(rows)), list(map(float, scores))
        self._adam.moments[:] = arrays["moments"]
        self._network.restore(
            {name.removeprefix("network."): arrays[name] for name in arrays.keys() - {"moments"}}
        )


def _with_defaults(settings: ControllerSettings, space: Space) -> ControllerSettings:
    budget = settings.budget or (100_000 if space.distinct else 2000)
    return dataclasses.replace(
        settings,
        budget=budget,
        batch=settings.batch or min(max(budget // 24, 8), 32),
        seed=secrets.randbelow(2**30) if settings.seed is None else settings.seed,
    )


def _default_lr(budget: int) -> float:
    """Return the rate for a table of logits. A small budget needs bold steps, and a large one can explore."""
    return min(0.2 * math.sqrt(2000 / budget), 0.5)


def _make_network(
    space: Space, network: Any, inputs: Any, settings: ControllerSettings
) -> tuple[ControllerNetwork, float]:
    """The network, and how many times smaller than a table's its learning rate should be."""
    if network == "independent":
        by_successor = isinstance(space, Orders) and space.by == "successor"
        return SuccessorTable(space) if by_successor else PositionTable(space), 1.0
    _require_pytorch()
    from sounder._search.torch_networks import Recurrent, UserModule

    seed = derive(settings.seed, "network")
    if network == "lstm":
        return Recurrent(space, seed), 10.0
    module = UserModule(space, network, inputs, settings.outputs)
    return module, module.sensitivity(np.random.default_rng(seed))
