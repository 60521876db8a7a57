"""Measure Sounder's speed beside its peers': python -m benchmarks.speed [CASE...].

Run it on an otherwise idle machine. Each case is saved to benchmarks/results/speed.json as it finishes.
"""

import argparse
import sys
from typing import Any

from benchmarks import harness
from benchmarks.speed.cases import CASES
from benchmarks.speed.sides import Side, take_turns
from benchmarks.speed.table import tables

_SETS = {
    "default": [name for name, case in CASES.items() if not case.extra],
    "extra": [name for name, case in CASES.items() if case.extra],
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.speed",
        description=__doc__,
        epilog=" ".join(f"{name.capitalize()} cases: {', '.join(cases)}." for name, cases in _SETS.items()),
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="cases, `default` or `extra`")
    parser.add_argument(
        "--only", choices=["sounder"], help="retake Sounder's side against the saved peers, and save nothing"
    )
    parser.add_argument("--table", action="store_true", help="print the saved results, and measure nothing")
    options = parser.parse_args()
    asked = options.cases or (list(_SETS) if options.table else ["default"])
    names = [name for word in asked for name in _SETS.get(word, [word])]
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no case named {', '.join(unknown)}. {parser.epilog}")
    cases = {name: CASES[name] for name in names}

    results, failed = harness.load("speed"), []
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
            harness.save("speed", name, results[name], peers={side.peer for side in case.sides if side.peer})
    print(tables(cases, results))
    if failed:
        print(f"Could not measure: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
