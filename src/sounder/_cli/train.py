"""`sounder train ALGO ENV`."""

import argparse
import json
from pathlib import Path
from typing import Any

import sounder
from sounder._cli import outcome, several_runs, training_flags
from sounder._tools.interval import estimate
from sounder._tools.seeds import train_seeds
from sounder._training.results import VERDICT
from sounder.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--resume", choices=["auto"], help="continue the run in --out, if there is one")
    parser.add_argument("--seeds", metavar="N", help="train N seeds, from --seed upwards, into sub-folders")
    several_runs.add_jobs(parser)
    training_flags.configure(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.resume and not arguments.out:
        raise ConfigError("--resume auto needs --out, the folder to look in.")
    settings, out = training_flags.train_arguments(arguments), training_flags.new_folder(arguments)
    count, jobs = several_runs.count(arguments, "seeds"), several_runs.count(arguments, "jobs")
    if count is None:
        if jobs:
            raise ConfigError("--jobs is how many of --seeds run at once. For one run, use --workers.")
        return outcome.report(
            lambda: sounder.train(**settings, out=out, resume=arguments.resume), arguments.json
        )
    with several_runs.resumable(out := out.expanduser()):
        runs = train_seeds(settings, count, out, bool(arguments.resume), jobs)
        _print_seeds(runs, out, settings["best_by"], arguments.json)
    return 0


def _print_seeds(runs: list[dict[str, Any]], out: Path, best_by: str | None, as_json: bool) -> None:
    score = estimate([run["return_mean"] for run in runs])
    if as_json:
        summary = {"return_mean": score and score.mean, "interval": score and score.interval}
        print(json.dumps({"path": str(out), **summary, "runs": runs}))
        return
    print(f"{'seed':>6} {'return':>12} {'steps':>13} {'seconds':>9}  stopped by")
    for run in runs:
        value = "none" if run["return_mean"] is None else f"{run['return_mean']:,.2f}"
        codes = "".join(f"  [{finding['code']}]" for finding in run["findings"])
        spent = f"{run['steps']:>13,} {run['seconds']:>9,.1f}"
        print(f"{run['seed']:>6} {value:>12} {spent}  {run['stop_reason']}{codes}")
    for run in runs:
        if VERDICT in run:
            print(f"Seed {run['seed']}: {run[VERDICT]}")
    firsts = {each["code"]: (run["seed"], each) for run in reversed(runs) for each in run["findings"]}
    for code, (seed, finding) in firsts.items():
        print(f"Seed {seed}: [{code}] {finding['message']}")
    scored = sum(run["return_mean"] is not None for run in runs)
    spread = f" (95% t interval over {scored} seeds)" if scored > 1 else ""
    print(f"Mean return {score}{spread}." if score else "No episode ended.")
    if best_by and (own := estimate([run["score"] for run in runs])):
        print(f"Last {best_by.removeprefix('-')}: {own}.")
    print(f"Saved in {out}. See the curves with: sounder report {out}")
