"""`graphc.record`."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from .compiler.errors import GraphcError
from .runtimes.files.dumps.modules import recorded_modules


def record(
    module: torch.nn.Module, folder: str | os.PathLike[str], *, weights: bool = True
) -> AbstractContextManager[None]:
    """Within the `with` block, save the arguments and results of the module and of each module in it.

    `verify(..., against=folder)` then judges them. The folder has the layout of msprobe's PyTorch dumps, and each
    block adds one step to it. Without `weights` the parameters are not saved; a checkpoint brings its own.
    """
    if not isinstance(module, torch.nn.Module):
        raise GraphcError(f"record takes a torch.nn.Module, and this is a {type(module).__name__}")
    return recorded_modules(module, Path(folder).absolute(), weights=weights)
