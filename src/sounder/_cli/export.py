"""`sounder export RUN`."""

import argparse
import re
from pathlib import Path

from sounder._cli import saved_agent
from sounder._config.schema import require_known


def configure(parser: argparse.ArgumentParser) -> None:
    saved_agent.add_agent(parser)
    parser.add_argument("--out", metavar="FILE.onnx", help="the file to write (default: RUN/agent.onnx)")
    parser.add_argument(
        "--agent", action="append", help="in a game, the agent to export (default: each to its own file)"
    )


def run(arguments: argparse.Namespace) -> int:
    source = Path(arguments.run).expanduser()
    beside = source / "agent.onnx" if source.is_dir() else source.with_suffix(".onnx")
    target, saved = Path(arguments.out or beside), saved_agent.agent(arguments)
    if not isinstance(saved, dict):
        _describe(saved.export(target))
        return 0
    agents = {str(name): agent for name, agent in saved.items()}
    require_known("agent", arguments.agent or (), agents)
    for number, (name, agent) in enumerate(agents.items()):
        if name in (arguments.agent or agents):
            label = name if re.fullmatch(r"[\w-]+", name) else number
            alone = arguments.out and len(arguments.agent or agents) == 1
            _describe(agent.export(target if alone else target.with_stem(f"{target.stem}-{label}")))
    return 0


def _describe(file: Path) -> None:
    import onnx

    graph = onnx.load(file).graph
    print(f"Wrote {file}, and checked it against the agent with onnxruntime.")
    for side, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
            print(
                f"{side:<7}{value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]"
            )
