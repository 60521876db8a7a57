"""`sounder report RUN...`."""

import argparse
import sys
import warnings

import sounder


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, a search, or a folder that holds some")
    parser.add_argument(
        "--out", metavar="FILE.html", help="the page (default: RUN/report.html; for several, report.html)"
    )
    parser.add_argument("--png", metavar="FILE.png", help="also write the learning curves as a picture")


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        page = sounder.report(arguments.runs, out=arguments.out, png=arguments.png)
    for warning in caught:
        print(f"warning: {warning.message}", file=sys.stderr)
    for file in filter(None, (page, arguments.png)):
        print(f"Wrote {file}")
    return 0
