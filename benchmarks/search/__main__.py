"""Black-box search against random search, Optuna's TPE and Nevergrad's default.

python -m benchmarks.search                        # everything
python -m benchmarks.search --only cost workers    # the timings, which need an idle machine
python -m benchmarks.search --only peers --keep    # only the peers' runs that are missing
python -m benchmarks.search --table                # print what is saved

A cell is the mean of 10 seeds. A peer gets 60 s of process CPU time a seed, and a star marks a cell in which that cut
some runs short. The peers' saved scores are from an AMD EPYC with AVX-512, which matters only there. Under noise, of
deviation 5, Sounder answers with `mode`. A peer answers with whichever did best of its best trial, its recommendation,
and a vote among the best tenth of its trials. In the chain, each of 30 choices is good only after a certain other.
"""

import argparse
from collections.abc import Callable

from benchmarks.search.cases import measure_cost, measure_peers, measure_sounder, measure_workers
from benchmarks.search.table import table


def main() -> None:
    parts: dict[str, Callable[[], None]] = {
        "sounder": measure_sounder,
        "peers": lambda: measure_peers(arguments.keep),
        "cost": measure_cost,
        "workers": measure_workers,
    }
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.search",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="what to measure")
    parser.add_argument("--keep", action="store_true", help="keep the peers' saved runs, and add the missing")
    parser.add_argument("--table", action="store_true", help="measure nothing")
    arguments: argparse.Namespace = parser.parse_args()
    for part in [] if arguments.table else arguments.only:
        parts[part]()
    print(table())


if __name__ == "__main__":
    main()
