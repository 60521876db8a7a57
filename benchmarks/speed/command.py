"""The command line of every benchmark that sets sides against each other."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

from benchmarks import harness
from benchmarks.speed.sides import Side, take_turns
from benchmarks.speed.table import Case, shortfalls, tables


def main(benchmark: str, description: str, known: Mapping[str, Case]) -> int:
    """Measure the cases that are asked for, and save each to benchmarks/results/BENCHMARK.json as it finishes."""
    sets = {
        "default": [name for name, case in known.items() if not case.extra],
        "extra": [name for name, case in known.items() if case.extra],
    }
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{benchmark}",
        description=f"{description} Run it on an otherwise idle machine.",
        epilog=" ".join(
            f"{name.capitalize()} cases: {', '.join(each)}." for name, each in sets.items() if each
        ),
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="cases, `default` or `extra`")
    parser.add_argument(
        "--only", choices=["sounder"], help="retake Sounder's side against the saved peers, and save nothing"
    )
    parser.add_argument("--table", action="store_true", help="print the saved results, and measure nothing")
    options = parser.parse_args()
    asked = options.cases or (list(sets) if options.table else ["default"])
    names = [name for word in asked for name in sets.get(word, [word])]
    if unknown := [name for name in names if name not in known]:
        parser.error(f"no case named {', '.join(unknown)}. {parser.epilog}")
    cases = {name: known[name] for name in names}

    results, failed = harness.load(benchmark), []
    measured: dict[Side, dict[str, Any]] = {}
    for name, case in {} if options.table else cases.items():
        print(name, file=sys.stderr)
        saved = results.pop(name, {"sides": {}})["sides"] if options.only else {}
        sides = [side for side in case.sides if side.ours or not options.only]
        try:
            measured |= take_turns([side for side in sides if side not in measured])
        except harness.TrialError as error:
            print(f"\n{error}", file=sys.stderr)
            results.pop(name, None)
            failed.append(name)
            continue
        results[name] = {"sides": saved | {side.name: measured[side] for side in sides}}
        if not options.only:
            harness.save(
                benchmark, name, results[name], peers={side.peer for side in case.sides if side.peer}
            )
    print(tables(cases, results), *shortfalls(cases, results), sep="\n\n")
    if failed:
        print(f"Could not measure: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)
