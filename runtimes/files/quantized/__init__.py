"""Reads quantised checkpoints of several formats under one set of keys. docs/quantization.md lists both."""

from __future__ import annotations

import gc
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ....compiler.errors import GraphcError, UnsupportedError
from ..folders import has_checkpoint
from ..hub import located
from ..readers import read_folder
from . import awq, compressed_tensors, float8, gptq, modelslim
from .conversion import Conversion
from .description import Description, Linear
from .settings import MODELSLIM, Settings, find

__all__ = ["Description", "Linear", "converted", "dequantized", "describe", "needs_tensors"]

_READERS: dict[str, Callable[[Conversion, Settings], None]] = {
    MODELSLIM: modelslim.read,
    "compressed-tensors": compressed_tensors.read,
    "gptq": gptq.read,
    "awq": awq.read,
    "fp8": float8.read,
}

_log = logging.getLogger("graphc")


def describe(folder: str | os.PathLike[str]) -> Description | None:
    """What a quantised folder holds, or None for a float one. No weight is read."""
    path = located(folder)
    if (found := find(path)) is None:
        return None
    method, settings = found
    if method in _READERS and not has_checkpoint(path):
        if _is_only_float8(method, settings):
            return Description(method, [float8.NOTE])
        raise GraphcError(
            f"{path} has no tensor files; graphc needs them to find which layers of a {method} model are quantised"
        )
    return _convert(path, method, settings).description


def needs_tensors(folder: Path) -> bool:
    """Whether only the tensors can show the model's specs. Float and FP8 models have them from their configuration."""
    return bool((found := find(folder)) and found[0] in _READERS and not _is_only_float8(*found))


def _is_only_float8(method: str, settings: Settings) -> bool:
    return method == "fp8" or (method == "compressed-tensors" and compressed_tensors.is_only_float8(settings))


def converted(folder: Path) -> Mapping[str, Any]:
    """The folder's tensors, with the quantised ones in the ops' layout. Each is made when it is asked for."""
    try:
        if found := find(folder):
            return _convert(folder, *found).tensors()
    except UnsupportedError as error:  # a spec that is written for the stored tensors can still use them
        _log.warning("%s; the checkpoint's tensors are read as they are stored, without conversion", error.message)
    return read_folder(folder)


def dequantized(folder: str | os.PathLike[str]) -> Mapping[str, Any]:
    """The float model's state dict, with the weights that the quantised ones stand for, and any smoothing biases."""
    path = located(folder)
    return _convert(path, *found).dequantized() if (found := find(path)) else read_folder(path)


def _convert(folder: Path, method: str, settings: Settings) -> Conversion:
    if method not in _READERS:
        raise UnsupportedError(f"{_unknown(method, settings)}; graphc reads {', '.join(_READERS)}")
    collecting = gc.isenabled()
    gc.disable()  # a large model needs millions of small objects, and searching them for cycles would double the time
    try:
        conversion = Conversion(method, folder, read_folder(folder))
        _READERS[method](conversion, settings)
        conversion.finish()
        return conversion
    finally:
        if collecting:
            gc.enable()


def _unknown(method: str, settings: Settings) -> str:
    return f"{settings.path} gives the quantisation method {method}, which graphc does not read"
