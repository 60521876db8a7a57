"""`python -m benchmarks.page` rewrites the tables in docs/benchmarks.md and the curves in docs/images."""

import re
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks import exports, harness, offline, race, simulation, speed_limits
from benchmarks.auto import scores as auto
from benchmarks.compiled import cases as compiled_cases
from benchmarks.games import learning as games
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
from benchmarks.speed.table import summary
from benchmarks.suite import scores

_DOCS = harness.ROOT / "docs"
_COLOURS = {
    algo: f"C{n}"
    for n, algo in enumerate(("ppo", "dppo", "trpo", "a3c", "appo", "impala", "a2c", "reinforce", "nstep-q"))
}

# The rows of each table of speeds: a title, and its case or "case/side". `--table` prints a benchmark's other rows.
_SPEED = {
    "PPO, CartPole": "ppo-cartpole",
    "PPO, Pendulum": "ppo-pendulum",
    "PPO, HalfCheetah": "ppo-halfcheetah",
    "PPO with LSTM, CartPole": "lstm",
    "A3C, CartPole": "a3c",
    "IMPALA, CartPole": "impala",
    "the same, beside peers": "impala-peers",
    "IMPALA on Ray": "impala-peers/IMPALA on Ray",
    "DPPO, 2 workers, HalfCheetah": "dppo-common",
    "PPO solves CartPole, whole process": "command",
    "the same, beside a peer": "to-target/`sounder train ppo CartPole-v1 --target 475`",
    "first-run compilation": "command/first-run compilation",
    "a worker's peak memory": "memory",
}
_ACTORS = {
    "learner, 256-step rollouts": "learner-cost",
    "the same on Ray": "learner-cost/IMPALA on Ray",
    "64 actors, 20 ms steps": "sleeping",
    "the same on Ray, four nodes": "sleeping/IMPALA, 64 workers on four Ray nodes",
}
_OWN = {"MLP": "mlp", "residual MLP": "residual", "transformer": "transformer", "A3C, Pong": "pong"}
_LOOPS = {"PPO, 200k steps": "ppo", "SAC, 15k steps": "sac", "A3C, 300k steps": "a3c"}
_COMPILED = {
    "stepping 1,024 CartPoles, one core": "stepping",
    "A2C, CartPole": "a2c",
    "A3C, CartPole": "a3c",
    "PPO, CartPole": "ppo",
    "PPO, Inventory to 11,000": "inventory",
    "compiling Inventory": "compiling",
}
_REPLAY = {
    "SAC, Pendulum, width 64": "pendulum",
    "SAC, HalfCheetah, width 256": "cheetah",
    "DQN, CartPole": "cartpole-short",
}
_GAMES = {
    "PPO, simple_spread": "spread",
    "PPO, compiled connect four": "connect-four",
    "the same, one epoch": "connect-four/compiled, one epoch",
}

_TABLES: dict[str, Callable[[], str]] = {
    "speed": lambda: summary("speed", speed_cases.CASES, _SPEED),
    "race": race.table,
    "actors": lambda: summary("speed", speed_cases.CASES, _ACTORS),
    "own": lambda: summary("own", own_cases.CASES, _OWN),
    "loops": lambda: summary("loops", loop_cases.CASES, _LOOPS),
    "compiled": lambda: summary("compiled", compiled_cases.CASES, _COMPILED),
    "suite": scores.table,
    "auto": auto.table,
    "classic": learning.classic,
    "mujoco": learning.mujoco,
    "atari": learning.atari,
    "sac": learning.sac,
    "dqn": learning.dqn,
    "replay_speed": lambda: summary("replay", replay_cases.CASES, _REPLAY),
    "offline": offline.mujoco_table,
    "limits": speed_limits.table,
    "lists": lists.table,
    "lists_rates": lists_rates.table,
    "simulation": simulation.table,
    "simulation_overhead": simulation.overhead_sentence,
    "games": games.table,
    "games_speed": lambda: summary("games-speed", games_speed.CASES, _GAMES),
    "planning": planning.table,
    "search": search.table,
    "exports": exports.table,
    "findings": scores.findings,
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
