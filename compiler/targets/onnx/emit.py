"""Lays out the artifact: `model.py` holds the graph, and the two files beside it are the same for every model."""

from __future__ import annotations

from pathlib import Path

from ...errors import GraphcError
from ...ir import Graph
from ..base import Files, Options, constants_file, render
from ..codegen.tracing import Tracer
from .lowering import lower
from .rules import NEWEST_OPSET, OLDEST_OPSET, RULES

_GLOBALS = ("op", "literal", "shape", "scalar", "TensorProto", "Path", "HERE", "OPSET", "END", "builder", "session")


def emit(graph: Graph, options: Options) -> Files:
    opset = options.settings["opset"]
    if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise GraphcError(f"the opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, and is {opset!r}")
    graph = lower(graph, opset, fuse=options.fuse)
    tracer = Tracer(RULES, (*_GLOBALS, "export", "load"), options.settings)
    definitions = tracer.definitions(graph)
    return {
        "model.py": render("onnx", "model.py.j2", name=graph.name, opset=opset, definitions=definitions, tracer=tracer),
        "builder.py": render("onnx", "builder.py.j2"),
        "session.py": render("onnx", "session.py.j2"),
        **constants_file(graph),
    }


def exported(folder: Path) -> str:
    if (folder / "model.onnx.data").exists():
        return "Exported model.onnx. Its weights are external data, in model.onnx.data; keep the two together."
    return "Exported model.onnx."
