"""Lays out the artifact: `model.py` holds the graph, and the two files beside it are the same for every model."""

from __future__ import annotations

from pathlib import Path

from ...ir import Graph
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_files
from ..codegen.tracing import trace
from .rules import RULES

_GLOBALS = ("op", "literal", "shape", "scalar", "TensorProto", "Path", "HERE", "OPSET", "END", "builder", "session")


def emit(graph: Graph, options: Options) -> Files:
    opset = options.settings["opset"]
    traced = trace(graph, RULES, (*_GLOBALS, "export", "load"), opset=opset)
    model = render("onnx", "model.py.j2", name=graph.name, opset=opset, **traced)
    return {"model.py": model, **shipped_files("onnx"), **constants_file(graph)}


def exported(folder: Path) -> str:
    if (folder / "model.onnx.data").exists():
        return "Exported model.onnx. Its weights are external data, in model.onnx.data; keep the two together."
    return "Exported model.onnx."
