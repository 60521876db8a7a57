"""`sounder export RUN`."""

import argparse
from pathlib import Path

from sounder._cli import saved_agent


def configure(parser: argparse.ArgumentParser) -> None:
    saved_agent.add_agent(parser)
    parser.add_argument("--out", metavar="FILE.onnx", help="the file to write (default: RUN/agent.onnx)")


def run(arguments: argparse.Namespace) -> int:
    source = Path(arguments.run).expanduser()
    beside = source / "agent.onnx" if source.is_dir() else source.with_suffix(".onnx")
    file = saved_agent.agent(arguments).export(arguments.out or beside)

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
    return 0
