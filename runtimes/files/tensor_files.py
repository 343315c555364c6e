"""Reads and writes files of named tensors."""

from __future__ import annotations

import contextlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor

from ...compiler.atomic import whole_file
from ...compiler.errors import GraphcError
from . import safetensors_format
from .folders import leaves_its_folder
from .hub import located
from .quantized import converted
from .readers import read_file, unwrapped
from .safetensors_format import METADATA, Layout, Reader

TensorSource = str | os.PathLike[str] | Mapping[str, Any]

BEFORE = "[before]"
"""In a dump, ends the name of the value that a tensor had before the run overwrote it."""
_SIMULATED = {"graphc.device": "simulated"}
_RANKS = "graphc.ranks"
WRITABLE = (".safetensors", ".npz")


def read_tensors(source: TensorSource) -> Mapping[str, Any]:
    """The tensors of a file, a checkpoint folder or `hf:OWNER/MODEL`, or of a mapping."""
    if isinstance(source, Mapping):
        return unwrapped(source, "the mapping") if isinstance(source, dict) else source
    if not isinstance(source, str | os.PathLike):
        raise GraphcError(
            f"tensors must be given as a path or as a mapping from names to tensors, not as a {type(source).__name__}"
        )
    if not os.fspath(source):  # Path would take it for the current folder
        raise GraphcError("the name of a tensor file is empty")
    path = located(source)
    if not os.path.exists(path):
        raise GraphcError(f"there is no file {path}")
    return converted(path) if path.is_dir() else read_file(path)


def is_simulated(source: TensorSource) -> bool:
    """Whether a file that has been read was written from the ATB simulator."""
    return _SIMULATED.items() <= _marks(source).items()


def ranks_of(source: TensorSource) -> int:
    """How many ranks a file that has been read came from."""
    ranks = str(_marks(source).get(_RANKS, ""))
    return int(ranks) if ranks.isdecimal() and len(ranks) < 9 else 1


def _marks(source: TensorSource) -> Mapping[str, Any]:
    suffix = "" if isinstance(source, Mapping) or not os.path.isfile(source) else Path(source).suffix.lower()
    found: Any = Reader(Path(str(source))).metadata if suffix == ".safetensors" else None
    if suffix == ".npz":
        with zipfile.ZipFile(str(source)) as archive, contextlib.suppress(ValueError, RecursionError):
            found = json.loads(archive.comment)
    return found if isinstance(found, dict) else {}


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in WRITABLE:
        raise GraphcError(f"cannot write {path}: the name must end in {' or '.join(WRITABLE)}")


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor] | Iterator[tuple[str, Tensor]],
    layout: Layout | None = None,
    *,
    simulated: bool = False,
    ranks: int = 1,
) -> None:
    """Write the whole file or leave the old one. With the layout given, only one tensor is held at a time.

    `simulated` and `ranks` mark the file, so that a verdict on it can go by them.
    """
    check_writable(path)
    if layout is None:
        tensors = dict(tensors)
        layout = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    pairs = ((name, tensors[name]) for name in layout) if isinstance(tensors, Mapping) else tensors
    zipped = path.suffix.lower() == ".npz"
    for name in layout:
        if leaves_its_folder(name) if zipped else name == METADATA:
            other = WRITABLE[not zipped]
            raise GraphcError(f"cannot write {path}: no tensor in it may be called {name!r}; write a {other} file")
    marks = (_SIMULATED if simulated else {}) | ({_RANKS: str(ranks)} if ranks > 1 else {})
    with whole_file(path) as file:
        if zipped:
            _write_npz(file, pairs, marks)
        else:
            safetensors_format.write(file, pairs, layout, marks)


def _write_npz(file: BinaryIO, tensors: Iterable[tuple[str, Tensor]], marks: Mapping[str, str]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = json.dumps(marks).encode() if marks else b""
        for name, tensor in tensors:
            exact = tensor.float() if tensor.dtype == torch.bfloat16 else tensor  # numpy has no bfloat16
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, exact.numpy(force=True))
