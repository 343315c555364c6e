"""Lays out the artifact: `model.py` holds the graph, and the files beside it are the same for every model."""

from __future__ import annotations

from pathlib import Path

from ...errors import GraphcError
from ...ir import Graph
from ...manifest import Manifest
from ..base import Options
from ..codegen.files import Files, constants_file, render, shipped_files
from ..codegen.tracing import trace
from .rules import RULES

_GLOBALS = ("tf", "ops", "literal", "shape", "Path", "HERE", "XLA", "formats", "session", "export", "load")


def emit(graph: Graph, options: Options) -> Files:
    if not isinstance(xla := options.settings["xla"], bool):
        raise GraphcError(f"the option xla must be true or false, and is {xla!r}")
    traced = trace(graph, RULES, _GLOBALS, xla=xla, device=options.device)
    model = render("tensorflow", "model.py.j2", name=graph.name, xla=xla, **traced)
    return {"model.py": model, **shipped_files("tensorflow"), **constants_file(graph)}


def exported(folder: Path) -> str:
    manifest = Manifest.read(folder)
    if "model.pb" in manifest.data["files"]:
        return "Exported model.pb, a frozen GraphDef."
    cause = "has state" if manifest.state else "is over protobuf's limit of 2 GB"
    return f"Exported saved_model/, a SavedModel, and no frozen model.pb: the model {cause}."
