"""Copies only the places in which a large tensor has changed, as a cache has after a call."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .lazy import Lazy
from .tensor_files import read_tensors, write_tensors

SMALLEST = 1 << 24
"""A tensor of fewer bytes is copied whole."""
_PIECE_BYTES = 512
_BYTES_AT_ONCE = 1 << 22
_PLACES, _PIECES = "places/", "pieces/"


def differing_rows(a: Tensor, b: Tensor) -> Tensor:
    """The rows of two matrices of one dtype that are not the same, bit for bit. numpy compares several times faster."""
    width = a.shape[1] * a.itemsize
    word = np.dtype(f"u{min(8, width & -width)}")
    flat = (x.detach().contiguous().as_strided([x.numel()], [1]) for x in (a, b))  # one element may have any stride
    left, right = (x.view(torch.uint8).numpy().view(word) for x in flat)
    left, right, step = left.reshape(len(a), -1), right.reshape(len(a), -1), max(1, _BYTES_AT_ONCE // width)
    differs = [(left[row : row + step] != right[row : row + step]).any(1) for row in range(0, len(a), step)]
    return torch.from_numpy(np.flatnonzero(np.concatenate(differs)))


def goes_in_pieces(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and tensor.nbytes >= SMALLEST and not tensor.nbytes % _PIECE_BYTES


def make_equal(tensor: Tensor, source: Tensor) -> None:
    """As `copy_`, for a tensor that goes in pieces. The pages that are right already are not written."""
    own, wanted = _pieces(tensor), _pieces(source.contiguous())
    places = differing_rows(own, wanted)
    own[places] = wanted[places]


def write_changes(path: Path, tensors: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> None:
    changes: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        places = differing_rows(_pieces(tensor), _pieces(before[name]))
        changes |= {_PLACES + name: places, _PIECES + name: _pieces(tensor)[places]}
    write_tensors(path, changes)


def read_changed(path: Path, before: Mapping[str, Tensor]) -> Lazy:
    """The tensors that `write_changes` was given. `before` must give a tensor of its own each time, as a file does."""
    changes = read_tensors(path)

    def changed(name: str) -> Tensor:
        tensor = before[name]
        _pieces(tensor)[changes[_PLACES + name]] = changes[_PIECES + name]
        return tensor

    names = (key.removeprefix(_PLACES) for key in changes if key.startswith(_PLACES))
    return Lazy({name: partial(changed, name) for name in names})


def _pieces(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8).view(-1, _PIECE_BYTES)
