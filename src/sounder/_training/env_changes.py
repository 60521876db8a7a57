"""Noticing that a run's environment has changed: by a hook, as in a curriculum, or between a run and its resumption."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from sounder._shared_values import newest
from sounder._training.config_table import config_table
from sounder._training.digests import digest, plain
from sounder._training.fingerprint import Fingerprint, differences
from sounder._training.plan import Plan


class EnvChanges:
    """`of_model` names the shared values that a network reads. Any other is taken to be there for an environment."""

    def __init__(self, plan: Plan, of_model: Collection[str]) -> None:
        self._plan, self._fingerprints = plan, plan.fingerprints
        seen = {name for fingerprint in self._fingerprints for name in fingerprint.shared}
        self._unplaced = plan.config.shared.keys() - seen - set(of_model)
        players = [plain(getattr(each, "weights", each)) for each in plan.mapping.fixed.values()]
        self._players = {"policies": digest(players)}
        """A game's fixed players are known by their weights, or by a function's name."""
        self._changes = 0
        self._changed_at: int | None = None
        """The steps at which a hook made a change that no step has yet been taken under."""
        self.evaluation_changed = False
        """Whether the best checkpoint's evaluation is out of date."""
        self.since_checkpoint: list[str] = []
        """What a resumed run found changed in its training environment."""

    def changes(self, steps: int) -> int:
        """Return how often the training environment had changed before the run came to these steps."""
        if self._changed_at is not None and steps > self._changed_at:
            self._changes, self._changed_at = self._changes + 1, None
        return self._changes

    @contextlib.contextmanager
    def watching(self, steps: int) -> Iterator[None]:
        """Note what the user's code changes meanwhile."""
        self.changes(steps)
        shared, distinct = self._plan.config.shared, dict.fromkeys(self._fingerprints)
        before = {name: newest(value) for name, value in shared.items()}
        for fingerprint in distinct:
            fingerprint.drop_what_moves()
        yield
        moved = {name for name, value in shared.items() if (newest(value) != before[name]).any()}
        changed = {
            each: each.has_changed() or bool(moved & (each.shared | self._unplaced)) for each in distinct
        }
        training, evaluation = map(changed.__getitem__, self._fingerprints)
        self._changed_at = steps if training else self._changed_at
        self.evaluation_changed |= evaluation

    def to_saved(self) -> dict[str, Any]:
        return {
            "changes": self._changes + (self._changed_at is not None),
            "evaluation_changed": self.evaluation_changed,
            "readings": [fingerprint.reading() for fingerprint in self._fingerprints],
            "players": self._players,
        }

    def restore(self, saved: Mapping[str, Any] | None) -> None:
        """Compare with a checkpoint's readings. An older checkpoint has none, and leaves only the config to go by."""
        folder = self._plan.config.folder
        if saved:
            self._changes, self.evaluation_changed = int(saved["changes"]), bool(saved["evaluation_changed"])
            readings = zip(saved["readings"], self._fingerprints, strict=True)
            training, evaluation = (differences(before, now.reading()) for before, now in readings)
            training += differences(saved["players"], self._players)
            evaluation += {*training} & {"policies"}
        elif folder and folder.config_file.exists():
            config, now = folder.config(), config_table(self._plan)
            training = _differences(config, now, "env", self._fingerprints[0])
            evaluation = training + _differences(config, now, "eval_env", self._fingerprints[1])
        else:
            return
        self._changes += bool(training)
        self.evaluation_changed |= bool(evaluation)
        self.since_checkpoint = training


def _differences(
    before: Mapping[str, Any], now: Mapping[str, Any], env: str, fingerprint: Fingerprint
) -> list[str]:
    """Return what two configs show to differ. A lambda may make any environment, so its name shows nothing."""
    names, arguments = set(), []
    for config in (before, now):
        names.add(str(config.get(env) or config["code"].get(env)).rpartition(":")[2])
        given = config.get(f"{env}_kwargs") or config["code"].get(f"{env}_kwargs") or {}
        arguments.append(fingerprint.telling(given) if isinstance(given, Mapping) else given)
    if any(name.endswith("<lambda>") for name in names) and len(names) > 1:
        return []
    if len(names) > 1:
        return [env]
    return [f"{env}_kwargs"] if arguments[0] != arguments[1] else []
