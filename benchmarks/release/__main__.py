"""Measure this version beside the release: python -m benchmarks.release [CASE...].

Run it on an otherwise idle machine. Each case is saved to benchmarks/results/release.json as it finishes.
"""

import argparse
import sys

from benchmarks import harness
from benchmarks.release import versions
from benchmarks.release.cases import CASES
from benchmarks.release.table import table
from benchmarks.speed.sides import take_turns


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.release", description=__doc__, epilog=f"Cases: {', '.join(CASES)}."
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no case named {', '.join(unknown)}. {parser.epilog}")
    versions.prepare()
    results = {}
    for name in names:
        print(name, file=sys.stderr)
        try:
            measured = take_turns(CASES[name].sides)
        except harness.TrialError as error:
            print(f"\n{error}", file=sys.stderr)
            continue
        results[name] = {"release": versions.COMMIT, "sides": {s.name: each for s, each in measured.items()}}
        harness.save("release", name, results[name])
    print(table(CASES, results))
    if failed := [name for name in names if name not in results]:
        print(f"Could not measure: {', '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
