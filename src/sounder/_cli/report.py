"""`sounder report RUN...`."""

import argparse
import sys
from pathlib import Path

from sounder._runs import files
from sounder._tools.report import charts, setups
from sounder._tools.report.page import page


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run, a search, or a folder that holds some")
    parser.add_argument(
        "--out", metavar="FILE.html", help="the page (default: RUN/report.html; for several, report.html)"
    )
    parser.add_argument("--png", metavar="FILE.png", help="also write the learning curves as a picture")


def _write(file: Path, data: bytes) -> None:
    file = file.expanduser()
    with files.writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(file.absolute(), data)
    print(f"Wrote {file}")


def run(arguments: argparse.Namespace) -> int:
    paths = [Path(run).expanduser() for run in arguments.runs]
    records, problems = setups.read(paths)
    for problem in problems:
        print(f"warning: left out: {problem}", file=sys.stderr)
    grouped = setups.group(records)
    beside = paths[0] if len(paths) == 1 else Path()
    _write(Path(arguments.out or beside / "report.html"), page(grouped, problems).encode(errors="replace"))
    if arguments.png:
        _write(Path(arguments.png), charts.png(grouped))
    return 0
