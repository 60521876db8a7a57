"""`sounder export RUN`."""

import argparse
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sounder._cli import saved_agent
from sounder._config.schema import require_known
from sounder.errors import ConfigError

if TYPE_CHECKING:
    from sounder._agent.agent import Agent


def configure(parser: argparse.ArgumentParser) -> None:
    saved_agent.add_agent(parser)
    parser.add_argument(
        "--out", metavar="FILE", help="FILE.onnx, FILE.c, or FILE.py for NumPy (default: RUN/agent.onnx)"
    )
    parser.add_argument(
        "--agent", action="append", help="in a game, the agent to export (default: each to its own file)"
    )
    parser.add_argument(
        "--capacity",
        action="append",
        metavar="[LIST=]N",
        help="for C, the most items or nodes in each list, or in the one named (default: 128, or the most seen)",
    )


def run(arguments: argparse.Namespace) -> int:
    source = Path(arguments.run).expanduser()
    target, saved = Path(arguments.out or _beside(source)), saved_agent.agent(arguments)
    capacity = _capacity(arguments.capacity or [])
    if not isinstance(saved, dict):
        _export(saved, target, capacity)
        return 0
    agents = {str(name): agent for name, agent in saved.items()}
    require_known("agent", arguments.agent or (), agents)
    alone = arguments.out and len(set(arguments.agent or agents)) == 1
    for name, file in _files_of(list(agents), target).items():
        if name in (arguments.agent or agents):
            _export(agents[name], target if alone else file, capacity)
    return 0


def _capacity(given: list[str]) -> Any:
    by_key = {key: number for key, _, number in (each.rpartition("=") for each in given)}
    if "" in by_key and len(given) > 1:
        raise ConfigError("Give --capacity one number for all lists, or LIST=N for each.")
    return by_key.get("", by_key or None)


def _beside(source: Path) -> Path:
    """Return a name that no other saved agent would be given: `agent.v1` and `agent.v2` keep their suffixes."""
    if source.is_dir():
        return source / "agent.onnx"
    return source.with_name(f"{source.name.removesuffix('.safetensors')}.onnx")


def _files_of(agents: list[str], target: Path) -> dict[str, Path]:
    """Return a file for each agent. Names differ by more than case, which some disks and C's macros ignore."""
    is_code = target.suffix.lower() in (".c", ".py")  # Its stem has to be an identifier.
    plain, joint = (r"(?a)\w+", "_") if is_code else (r"[\w-]+", "-")
    names = Counter(name.casefold() for name in agents)
    files = {}
    for number, name in enumerate(agents):
        label = name
        if not re.fullmatch(plain, name) or names[name.casefold()] > 1:
            label = str(number)
            while label in names:
                label += f"{joint}{number}"
        files[name] = target.with_stem(f"{target.stem}{joint}{label}")
    return files


def _export(agent: "Agent", path: Path, capacity: Any) -> None:
    from sounder._agent.agent import file_at
    from sounder._agent.exports.write import export

    written = export(agent, file_at(path), capacity)
    checked = f", and checked it against the agent with {written.runtime.name}" if written.runtime else ""
    print(f"Wrote {' and '.join(map(str, written.files))}{checked}.", *written.manual, sep="\n")
