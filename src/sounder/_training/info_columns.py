"""The columns for the numbers in episodes' last infos.

A flag, which has only ever been true, false, 1 or 0, is counted over all episodes. Any other number is averaged over
the episodes that have it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sounder._config.measure import INFO, INFO_COUNT
from sounder._data.metrics import AGENT_EPISODES, NO_FLAG, Metrics
from sounder._rollout.outcomes import flags_among, mean_numbers


class InfoColumns:
    """It remembers the flags, so that a row in which no episode had one shows 0."""

    def __init__(self) -> None:
        self._is_flag: dict[str, bool] = {}
        self._is_flag_in_evaluation: dict[str, bool] = {}

    def of_training(self, metrics: Metrics) -> dict[str, float]:
        sums = {
            name.removeprefix(INFO): pair for name, pair in metrics.means.items() if name.startswith(INFO)
        }
        for name in sums:
            self._is_flag[name] = self._is_flag.get(name, True) and NO_FLAG + name not in metrics.totals
        episodes, columns = metrics.totals.get(AGENT_EPISODES, 0), {}
        for name, is_flag in self._is_flag.items():
            total, count = sums.get(name, (0.0, 0.0))
            if over := max(episodes, count) if is_flag else count:
                columns[INFO + name] = float(total / over)
            if 0 < over < episodes:
                columns[INFO_COUNT + name] = int(count)
        return columns

    def of_evaluation(self, infos: Sequence[Mapping[Any, Any]], is_same_env: bool) -> dict[str, float]:
        known, found = self._is_flag_in_evaluation, flags_among(infos)
        for name in mean_numbers(infos):
            known[name] = known.get(name, True) and name in found and self._is_flag.get(name, True)
        flags = [
            name for name, is_flag in ((self._is_flag if is_same_env else {}) | known).items() if is_flag
        ]
        return {f"eval_info/{name}": mean for name, mean in mean_numbers(infos, flags).items()}

    def to_saved(self) -> list[dict[str, bool]]:
        return [self._is_flag, self._is_flag_in_evaluation]

    def restore(self, saved: Sequence[Mapping[str, bool]]) -> None:
        self._is_flag, self._is_flag_in_evaluation = map(dict, saved)
