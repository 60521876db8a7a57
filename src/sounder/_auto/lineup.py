"""The candidates of a run: the user's own, or those that suit its spaces and its budget."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sounder._algorithms import registry
from sounder._algorithms.auto import Auto
from sounder._algorithms.dqn import DQN
from sounder._algorithms.ppo import PPO
from sounder._algorithms.sac import SAC
from sounder._algorithms.td3 import TD3
from sounder._config import schema
from sounder._config.schedules import functions_in
from sounder._envs.goals import has_goals
from sounder._envs.probing import Probe
from sounder._learning.base import Algorithm
from sounder._models.architecture import has_own_module, is_bounded
from sounder._models.heads import Deterministic
from sounder._models.model import Model
from sounder._runs.config import plain
from sounder._schemes.registry import scheme_of
from sounder._training import inheriting
from sounder._training.config import Config
from sounder.errors import ConfigError

FEWEST_STEPS_TO_DIVIDE = 20_000
"""With fewer, PPO would make too few updates to show what it can do, and replay needs them all."""
_SHORT_GAMMA = 0.97


class Entry(NamedTuple):
    """A candidate's settings. With None for its `model`, it has the run's. One in `reserve` waits for a stall."""

    name: str
    algorithm: Algorithm
    model: Any = None
    reserve: bool = False

    def to_saved(self) -> dict[str, Any] | None:
        """Return it as a table of a config file, or None if it has the user's code."""
        name = registry.name_of(self.algorithm)
        if name not in registry.ALGORITHMS or functions_in(self.algorithm) or has_own_module(self.model):
            return None
        table = {"name": name} | schema.chosen(self.algorithm)
        return plain(table | {"model": self.model and schema.chosen(self.model)})

    def as_algo(self) -> Algorithm:
        """Return what makes `train` do as this candidate does."""
        return self.algorithm if self.model is None else Auto(candidates=[(self.algorithm, self.model)])


ON_POLICY = Entry("ppo", PPO())


def read_candidate(given: Any) -> tuple[Algorithm, Any]:
    """Return the algorithm and the model of a name, of settings, of a pair, or of a config file's table."""
    model = None
    if isinstance(given, Mapping):
        fields = dict(given)
        model = Model(**fields.pop("model")) if "model" in fields else None
        given = registry.find(fields.pop("name", ""))(**fields)
    elif isinstance(given, tuple | list) and len(given) == 2:
        given, model = given
    algorithm = registry.resolve(given)
    if isinstance(algorithm, Auto) or not scheme_of(algorithm).collects:
        raise ConfigError(
            f"A candidate must learn in the environment, as ppo and sac do, and {given!r} does not."
        )
    return algorithm, model


def chosen_by_user(candidates: Sequence[Any]) -> list[Entry]:
    """Return the user's candidates. Those of one algorithm are numbered."""
    pairs = list(map(read_candidate, candidates))
    stems = [re.sub(r"[^\w-]", "_", registry.name_of(algorithm)).lower() for algorithm, _ in pairs]
    names = [f"{x}-{stems[: n + 1].count(x)}" if stems.count(x) > 1 else x for n, x in enumerate(stems)]
    return [Entry(name, *pair) for name, pair in zip(names, pairs, strict=True)]


def suited_to(config: Config, probe: Probe, most_steps: float) -> list[Entry]:
    """Return the candidates for a task of which the budget buys `most_steps`."""
    replay = _replay_algorithm(config, probe)
    if replay is None:
        entries = [ON_POLICY]
    else:
        entries = [Entry(registry.name_of(replay) + ("-hindsight" if replay.hindsight else ""), replay)]
        if config.init or most_steps >= FEWEST_STEPS_TO_DIVIDE:
            entries.insert(0, ON_POLICY)
    if config.init or has_own_module(config.model) or most_steps < FEWEST_STEPS_TO_DIVIDE:
        return entries
    if config.options.limits:  # A score then rises only now and then, which would pass for a stall.
        return entries
    model = config.model
    if not (model and model.memory):
        chosen: dict[str, Any] = (schema.chosen(model) if model else {}) | {"memory": "lstm"}
        entries.append(Entry("ppo-lstm", PPO(), Model(**chosen), reserve=True))
    if config.algorithm.gamma is None:
        short = PPO(gamma=_SHORT_GAMMA)
        short = dataclasses.replace(short, relative_gamma=True) if config.options.duration else short
        entries.append(Entry("ppo-short", short, reserve=True))
    return entries


def stand_in_for(entry: Entry) -> Entry | None:
    """Return the same candidate without hindsight, which asks more of an environment than its spaces show."""
    if not vars(entry.algorithm).get("hindsight"):
        return None
    return Entry(registry.name_of(entry.algorithm), type(entry.algorithm)())


def _replay_algorithm(config: Config, probe: Probe) -> DQN | SAC | TD3 | None:
    """An `extra_loss` may read advantages, which replayed steps do not have."""
    actions = [interface.actions for interface in probe.interfaces]
    if config.extra_loss or not all(map(is_bounded, actions)):
        return None
    kind: type[DQN | SAC | TD3] = SAC if any(each.continuous for each in actions) else DQN
    if config.init:
        heads = inheriting.architecture_of(config.init.first).heads
        kind = TD3 if isinstance(heads.policy, Deterministic) else SAC if heads.critics else kind
    kind = kind if kind.keeps_limits or not config.options.limits else SAC
    if kind is not DQN and any(each.dependent_parts or each.actions.picks for each in probe.interfaces):
        return None  # Critics of actions cannot value those.
    goals = not probe.is_game and has_goals(probe.interfaces[0].observations.space)
    return kind(hindsight=True) if goals else kind()


def with_common_settings(algorithm: Algorithm, auto: Algorithm) -> Algorithm:
    """Return the algorithm with the settings that were given to `Auto`, where it leaves them unset."""
    own, usual = schema.chosen(algorithm), vars(Algorithm())
    common = {name: vars(auto)[name] for name in usual if vars(auto)[name] != usual[name] and name not in own}
    return dataclasses.replace(algorithm, **common) if common else algorithm
