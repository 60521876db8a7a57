"""`python -m benchmarks.page` rewrites the tables in docs/benchmarks.md and the curves in docs/images."""

import re
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks import (
    chaos,
    datasets,
    estimates,
    examples,
    exports,
    harness,
    healthy,
    imitation,
    memory,
    offline,
    simulation,
    speed_limits,
    tune,
)
from benchmarks.auto import scores as auto
from benchmarks.compiled import cases as compiled_cases
from benchmarks.games import learning as games
from benchmarks.games import poker
from benchmarks.games import speed as games_speed
from benchmarks.learning import table as learning
from benchmarks.learning.cases import CASES as LEARNING_CASES
from benchmarks.lists import learning as lists
from benchmarks.lists import rates as lists_rates
from benchmarks.loops import cases as loop_cases
from benchmarks.own import cases as own_cases
from benchmarks.planning import cases as planning
from benchmarks.replay import cases as replay_cases
from benchmarks.search import table as search
from benchmarks.speed import cases as speed_cases
from benchmarks.speed import table as speed_table
from benchmarks.suite import scores

_DOCS = harness.ROOT / "docs"
_COLOURS = {
    algo: f"C{n}"
    for n, algo in enumerate(("ppo", "dppo", "trpo", "a3c", "appo", "impala", "a2c", "reinforce", "nstep-q"))
}


_TABLES: dict[str, Callable[[], str]] = {
    "speed": lambda: speed_table.tables(speed_cases.CASES, harness.load("speed")),
    "own": lambda: speed_table.table(own_cases.CASES, harness.load("own")),
    "loops": lambda: speed_table.table(loop_cases.CASES, harness.load("loops")),
    "compiled": lambda: speed_table.tables(compiled_cases.CASES, harness.load("compiled")),
    **{
        suite: lambda suite=suite: learning.table(suite)
        for suite in ("classic", "ray", "memory", "sparse", "mujoco", "atari", "replay")
    },
    "auto": auto.table,
    "suite": scores.table,
    "findings": scores.findings,
    "replay_speed": lambda: speed_table.table(replay_cases.CASES, harness.load("replay")),
    "imitation": imitation.table,
    "datasets": datasets.table,
    "estimates": estimates.table,
    "offline_lander": offline.lander_table,
    "offline_mujoco": offline.mujoco_table,
    "offline_time": offline.time_table,
    "fine_tuning": offline.fine_tuning_table,
    "limits": speed_limits.table,
    "limits_rate": speed_limits.rates,
    "lists": lists.table,
    "lists_rates": lists_rates.table,
    "simulation": simulation.table,
    "simulation_overhead": simulation.overhead_table,
    "games": games.table,
    "poker": poker.table,
    "games_speed": lambda: speed_table.table(games_speed.CASES, harness.load("games-speed")),
    "examples": examples.table,
    "exports": exports.table,
    "planning": planning.table,
    "search": search.table,
    "healthy": healthy.table,
    "chaos": chaos.table,
    "growth": memory.table,
    "tune": tune.table,
}


def _draw(suite: str) -> None:
    """A panel for each environment, and a line for each seed."""
    cases = [
        case
        for case in LEARNING_CASES.values()
        if case.suite == suite and learning.results(case) and not case.variant
    ]
    envs = list(dict.fromkeys(case.env for case in cases))
    columns = min(3, len(envs))
    rows = -(-len(envs) // columns)
    figure = Figure(figsize=(11, 3.2 * rows + 0.4), layout="constrained")
    panels = list(np.ravel(figure.subplots(rows, columns)))
    lines = {}
    for env, panel in zip(envs, panels, strict=False):
        panel.set(title=env, xlabel="steps", ylabel="mean training return")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(alpha=0.25)
        for case in (case for case in cases if case.env == env):
            for result in learning.results(case).values():
                (lines[case.algo],) = panel.plot(
                    *learning.curve(result), color=_COLOURS[case.algo], linewidth=1.1
                )
        if suite == "classic":  # Most runs stop at their target, long before the few that do not.
            panel.set_xlim(0, min(250_000, panel.get_xlim()[1]))
    for unused in panels[len(envs) :]:
        unused.remove()
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False)
    (_DOCS / "images").mkdir(exist_ok=True)
    figure.savefig(_DOCS / "images" / f"{suite}.png", dpi=100)


def main() -> None:
    page = _DOCS / "benchmarks.md"
    between_markers = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    page.write_text(
        between_markers.sub(
            lambda m: f"<!-- {m[1]} -->\n{_TABLES[m[1]]().strip()}\n<!-- end -->", page.read_text()
        )
    )
    for suite in ("classic", "mujoco", "atari"):
        _draw(suite)


if __name__ == "__main__":
    main()
