"""`sounder search FILE.py:FUNCTION`"""

import argparse
import dataclasses
import json
import re
import sys
from typing import Any

from sounder._config import schema
from sounder._config.user_code import import_module, import_object
from sounder._runs.files import unused_folder
from sounder._search.driver import search
from sounder._search.results import SearchResult
from sounder._search.settings import ControllerSettings, SearchSettings
from sounder._search.spaces import Permutation, label
from sounder.errors import ConfigError

_FIELDS = (*dataclasses.fields(ControllerSettings), *dataclasses.fields(SearchSettings))
_SPACE_FORMS = "sizes (3,4,5), 51 choices of 4 (51x4), permutation:20, or FILE.py:NAME"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("function", metavar="FILE.py:FUNCTION", help="takes a choice and returns its score")
    parser.add_argument("--space", help=f"{_SPACE_FORMS} (default: SPACE in the function's file)")
    parser.add_argument(
        "--network",
        default="independent",
        help="independent (the default), lstm, or FILE.py:NAME of an nn.Module",
    )
    parser.add_argument("--inputs", metavar="FILE.py:NAME", help="what your network is called with")
    for field in _FIELDS:
        flag, summary = f"--{field.name.replace('_', '-')}", field.metadata["help"]
        if field.name == "maximize":
            parser.add_argument(
                "--minimize", dest="maximize", action="store_false", help="lower scores are better"
            )
            parser.add_argument(flag, action="store_true", default=True, help="higher ones are (the default)")
        elif field.metadata["reader"] is schema.flag:
            parser.add_argument(flag, action="store_true", help=summary)
        else:
            default = "" if field.default is None else f" (default: {field.default})"
            parser.add_argument(flag, required=field.name == "budget", help=summary + default)
    parser.add_argument("--out", metavar="DIR", help="the search's folder (default: a new one under runs/)")
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        help="go on with the search in --out; auto: if there is one",
    )
    parser.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, default=True, help="show progress"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def run(arguments: argparse.Namespace) -> None:
    if arguments.resume and arguments.out is None:
        raise ConfigError("--resume needs --out, the folder of the search.")
    out = arguments.out or unused_folder(f"search-{arguments.function.rpartition(':')[2]}")
    try:
        result = search(
            import_object(arguments.function),
            _read_space(arguments.space, arguments.function),
            network=import_object(arguments.network) if ":" in arguments.network else arguments.network,
            inputs=arguments.inputs and import_object(arguments.inputs),
            out=out,
            resume=arguments.resume,
            progress=arguments.progress,
            **{field.name: getattr(arguments, field.name) for field in _FIELDS},
        )
    except KeyboardInterrupt as interrupt:
        if hasattr(interrupt, "result"):
            _print(interrupt.result, arguments.json)
            print(f"To go on, run the same command with --out {out} --resume", file=sys.stderr)
        raise
    _print(result, arguments.json)


def _read_space(words: str | None, function: str) -> Any:
    if words is None:
        place = function.rpartition(":")[0]
        if not hasattr(module := import_module(place), "SPACE"):
            raise ConfigError(f"Define SPACE in {place}, or give --space: {_SPACE_FORMS}.")
        return module.SPACE
    if match := re.fullmatch(r"permutation:(\d+)", words):
        return Permutation(int(match[1]))
    if match := re.fullmatch(r"(\d{1,6})x(\d+)", words):
        return [int(match[2])] * int(match[1])
    if ":" in words:
        return import_object(words)
    try:
        return schema.several(schema.integer())(words)
    except ValueError:
        raise ConfigError(f"--space must be {_SPACE_FORMS}, not {words!r}.") from None


def _as_json(choice: Any) -> Any:
    return (
        {name: label(option) for name, option in choice.items()}
        if isinstance(choice, dict)
        else label(choice)
    )


def _print(result: SearchResult, as_json: bool) -> None:
    fields = {
        "best": _as_json(result.best),
        "best_score": result.best_score,
        "mode": _as_json(result.mode),
        "evaluations": result.evaluations,
        "failures": len(result.failures),
        "stop_reason": result.stop_reason,
        "path": str(result.path),
    }
    if as_json:
        findings = [{"code": finding.code, "message": finding.message} for finding in result.findings]
        print(json.dumps(fields | {"findings": findings, "curve": result.curve}))
    else:
        print("\n".join(f"{name.replace('_', ' '):<12} {value}" for name, value in fields.items()))
