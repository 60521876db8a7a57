"""`sounder check ENV`."""

import argparse
import dataclasses
import json

import sounder
from sounder._cli import flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("env", metavar="ENV", help="a Gymnasium id, FILE.py:NAME or package.module:NAME")
    flags.add_env_kwargs(parser)
    parser.add_argument(
        "--duration", metavar="NAME", help="the number in info that says how long a step took"
    )
    parser.add_argument("--seconds", default=2, help="the most time to spend on random play (default: 2)")
    parser.add_argument("--seed", default=0, help="seed of the environment (default: 0)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> int:
    report = sounder.check(
        arguments.env,
        env_kwargs=flags.env_kwargs(arguments),
        duration=arguments.duration,
        seconds=arguments.seconds,
        seed=arguments.seed,
        show=not arguments.json,
    )
    if arguments.json:
        print(
            json.dumps({"ok": report.ok, "random_return": report.random_return} | dataclasses.asdict(report))
        )
    return 0 if report.ok else 1
