"""Turns a model of another framework into a spec. An importer's framework is imported only when it is chosen."""

from __future__ import annotations

import importlib
import os
import sys
from pathlib import Path
from typing import Any

from ..errors import GraphcError, TargetError, suggest
from .base import Imported, Request

_BY_SUFFIX = {".pt2": "torch", ".onnx": "onnx", ".pb": "tensorflow", ".pbtxt": "tensorflow"}
_SOURCES = "a .pt2, .onnx, .pb or .pbtxt file, file.py:Name, a Hugging Face folder or hf:OWNER/MODEL"
_PICKLED = ". For a PyTorch checkpoint, name the model's class too: file.py:Name --weights"


def read(source: Any, request: Request) -> Imported:
    """`source` is a path, `file.py:Name`, or a model in memory."""
    kind, source = _kind(source)
    try:
        importer = importlib.import_module(f".{kind}", __name__)
        imported: Imported = importer.read(source, request)
    except ModuleNotFoundError as error:
        if error.name not in ("onnx", "tensorflow"):
            raise
        raise TargetError(f"reading this model needs {error.name}: pip install {error.name}") from None
    return imported


def _kind(source: Any) -> tuple[str, Any]:
    if not isinstance(source, str | os.PathLike):
        torch, onnx = sys.modules.get("torch"), sys.modules.get("onnx")
        if torch and (isinstance(source, torch.nn.Module) or type(source).__name__ == "ExportedProgram"):
            return "torch", source
        if onnx and isinstance(source, onnx.ModelProto):
            return "onnx", source
        kinds = "a path, an nn.Module, an ExportedProgram or an onnx.ModelProto"
        raise GraphcError(f"the model to import must be {kinds}, not a {type(source).__name__}")
    path = Path(source)
    file, colon, name = str(source).rpartition(":")
    if colon and file.lower().endswith(".py") and not os.path.exists(path):
        return "torch", (_existing(Path(file)), name)
    if _existing(path).is_dir():
        return "hugging_face", path
    suffix = path.suffix.lower()
    if suffix == ".py":
        raise GraphcError(f"add the name of the model's class or function to the path, as in {path}:Net")
    if suffix not in _BY_SUFFIX:
        hint = f"{_PICKLED} {path}" if suffix in (".pt", ".pth", ".bin", ".ckpt", ".safetensors") else ""
        raise GraphcError(f"{path} is not a model that graphc imports: give {_SOURCES}{hint}")
    return _BY_SUFFIX[suffix], path


def _existing(path: Path) -> Path:
    if not os.path.exists(path):
        nearby = map(str, path.parent.iterdir()) if os.path.isdir(path.parent) else ()
        raise GraphcError(f"there is no file {path}" + suggest(path, nearby))
    return path
