"""The arguments that name a log, and the columns of its table."""

import argparse
from pathlib import Path
from typing import Any

import sounder
from sounder._config import user_code
from sounder.errors import ConfigError

_LISTS, _SINGLES = ("observations", "actions"), ("rewards", "episodes", "terminations", "truncations")


def add_columns(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the columns of a log's table (default: those with the usual names)")
    for part in _LISTS:
        group.add_argument(
            f"--{part}", dest=f"{part}_column", metavar="A,B", help=f"the columns of its {part}"
        )
    for part in _SINGLES:
        group.add_argument(f"--{part}", dest=f"{part}_column", metavar="A", help=f"the column of its {part}")


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", metavar="LOG", help="a log to learn from: a file, a run folder or FILE.py:NAME"
    )
    add_columns(parser)


def _columns(arguments: argparse.Namespace) -> dict[str, Any]:
    return {part: text for part in _LISTS + _SINGLES if (text := getattr(arguments, f"{part}_column"))}


def as_given(arguments: argparse.Namespace) -> list[str]:
    """Return the flags that name columns, as words of a command."""
    return [word for part, text in _columns(arguments).items() for word in (f"--{part}", text)]


def dataset(name: str | None, arguments: argparse.Namespace) -> Any:
    """Return the log of that name, read by the columns that the flags give. With no name there is none."""
    columns = _columns(arguments)
    if name is None:
        for part in columns:
            raise ConfigError(f"--{part} names a column of a log, and there is none. Give it with --data.")
        return None
    columns |= {
        part: [each.strip() for each in columns[part].split(",")] for part in _LISTS if part in columns
    }
    source = user_code.import_object(name) if ":" in name and not Path(name).exists() else name
    return sounder.Dataset(source, **columns) if columns else source
