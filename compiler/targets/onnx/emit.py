"""Lays out the artifact: `model.py` holds the graph, and the files beside it are the same for every model."""

from __future__ import annotations

from pathlib import Path

from ...ir import Graph
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_files
from ..codegen.tracing import trace
from .attention import TiledAttention
from .quantized import SHIPPED_OPS
from .rules import RULES

_GLOBALS = ("op", "literal", "shape", "scalar", "TensorProto", "Path", "HERE", "OPSET", "END", "builder", "session")


def emit(graph: Graph, options: Options) -> Files:
    opset = options.settings["opset"]
    traced = trace(graph, RULES, (*_GLOBALS, "quantized", "tiles", "export", "load"), opset=opset)
    model = render("onnx", "model.py.j2", name=graph.name, opset=opset, **traced)
    shipped = shipped_files("onnx")
    if not any(isinstance(node.op, SHIPPED_OPS) for node in graph.nodes):
        del shipped["quantized.py"]
    if not any(isinstance(node.op, TiledAttention) for node in graph.nodes):
        del shipped["tiles.py"]
    return {"model.py": model, **shipped, **constants_file(graph)}


def exported(folder: Path) -> str:
    if (folder / "model.onnx.data").exists():
        return "Exported model.onnx. Its weights are external data, in model.onnx.data; keep the two together."
    return "Exported model.onnx."
