"""Gets the user's module from a Python file, and gives it its weights."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from ...errors import GraphcError, suggest


@contextlib.contextmanager
def blamed(what: str) -> Iterator[None]:
    """An error in the user's code, or in torch's on it, as a GraphcError with the user's line."""
    try:
        yield
    except GraphcError:
        raise
    except (Exception, SystemExit) as error:
        folders = (f"{Path(file).parent}{os.sep}" for file in (torch.__file__, Path(__file__).parent))
        libraries = (*folders, copy.__file__, contextlib.__file__)
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(("<", *libraries))]
        place = f", at {own[-1].filename}:{own[-1].lineno}" if own else ""
        text = "\n  ".join([line for line in str(error).strip().splitlines() if line.strip()][:6])
        raise GraphcError(f"{what}{place}: {type(error).__name__}: {text}") from error


def from_file(path: Path, name: str) -> nn.Module:
    """`name` is a module, or a class or a function that makes one without arguments. The file is run."""
    spec = importlib.util.spec_from_file_location(f"graphc_source_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = code = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.absolute().parent))
    arguments, sys.argv = sys.argv, [str(path)]
    try:
        with blamed(f"{path} failed"):
            spec.loader.exec_module(code)
        if (found := getattr(code, name, None)) is None:
            raise GraphcError(f"{path} has no '{name}'" + suggest(name, vars(code)))
        if callable(found) and not isinstance(found, nn.Module):
            with blamed(
                f"{name}() failed; graphc calls it with no arguments, so if it needs some, "
                "name a function that builds the model"
            ):
                found = found()
    finally:
        sys.argv = arguments
        sys.path.remove(str(path.absolute().parent))
    if not isinstance(found, nn.Module):
        raise GraphcError(f"'{name}' in {path} gives a {type(found).__name__}, and not a torch.nn.Module")
    return found


def copied(module: nn.Module) -> nn.Module:
    with blamed(f"{type(module).__name__} cannot be copied to take the weights; load them into it first"):
        return copy.deepcopy(module)


@contextlib.contextmanager
def for_inference(module: nn.Module) -> Iterator[None]:
    """Without dropout and batch statistics. The module is left as it was."""
    modes = [(each, each.training) for each in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training
