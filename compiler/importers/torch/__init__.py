"""Imports a PyTorch model through torch.export."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from ...errors import GraphcError
from ..base import Imported, Request
from ..to_spec.finishing import conclude
from .checkpoints import with_weights
from .exporting import exported, loaded, of_program
from .modules import blamed, copied, from_file
from .program import built


def read(source: Any, request: Request) -> Imported:
    """`source` is a module, an exported program, the path of one, or a Python file with a name in it."""
    if not hasattr(getattr(torch, "export", None), "default_decompositions"):
        raise GraphcError(f"importing from PyTorch needs torch 2.6 or later, and this is {torch.__version__}")
    if isinstance(source, tuple | torch.nn.Module):
        request.allow_only("a torch module", "example_inputs", "input_forms", "dynamic_shapes", "weights")
        module = source if isinstance(source, torch.nn.Module) else from_file(*source)
        if request.weights is not None:
            with blamed("the weights cannot be loaded"):
                module = with_weights(copied(module) if module is source else module, request.weights)
        traced = exported(module, request)
    else:
        request.allow_only("an exported program", "example_inputs", "input_forms")
        name = source.stem if isinstance(source, Path) else "model"
        traced = of_program(loaded(source) if isinstance(source, Path) else source, name, request)
    builder = built(traced)
    if isinstance(source, tuple) and request.weights is None and builder.weights:
        builder.notes.append(
            f"No --weights were given, so graphc uses the weights that {source[1]} itself loads or initialises."
        )
    return conclude(builder, traced.original)
