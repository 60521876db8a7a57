"""`sounder export RUN`."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from sounder._cli import saved_agent
from sounder._config.schema import require_known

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


def run(arguments: argparse.Namespace) -> int:
    source = Path(arguments.run).expanduser()
    beside = source / "agent.onnx" if source.is_dir() else source.with_suffix(".onnx")
    target, saved = Path(arguments.out or beside), saved_agent.agent(arguments)
    if not isinstance(saved, dict):
        _export(saved, target)
        return 0
    agents = {str(name): agent for name, agent in saved.items()}
    require_known("agent", arguments.agent or (), agents)
    is_code = target.suffix.lower() in (".c", ".py")  # Its stem has to be an identifier.
    plain, joint = (r"(?a)\w+", "_") if is_code else (r"[\w-]+", "-")
    for number, (name, agent) in enumerate(agents.items()):
        if name in (arguments.agent or agents):
            label = name if re.fullmatch(plain, name) else number
            alone = arguments.out and len(arguments.agent or agents) == 1
            _export(agent, target if alone else target.with_stem(f"{target.stem}{joint}{label}"))
    return 0


def _export(agent: "Agent", path: Path) -> None:
    from sounder._agent.agent import file_at
    from sounder._agent.exports.write import export

    written = export(agent, file_at(path))
    checked = f", and checked it against the agent with {written.runtime.name}" if written.runtime else ""
    print(f"Wrote {' and '.join(map(str, written.files))}{checked}.", *written.manual, sep="\n")
