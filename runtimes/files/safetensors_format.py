"""Reads and writes .safetensors files one tensor at a time.

The library's reader maps the whole file, writable, for each tensor that is kept apart, which a limit on the address
space does not survive. Its writer wants every tensor in memory at once, and refuses tensors that share storage.
"""

from __future__ import annotations

import ctypes
import functools
import json
import math
import mmap
import os
import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from torch import Tensor

from ...compiler.errors import GraphcError

Layout = Mapping[str, tuple[torch.dtype, Sequence[int]]]

METADATA = "__metadata__"
_NAMES = {"BOOL": "bool", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "C64": "complex64"}
_NAMES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu"}
_NAMES |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("float", "int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES: dict[str, torch.dtype] = {code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LONGEST_HEADER = 100_000_000
_SMALLEST_MAPPED = 1 << 16


class _Entry(NamedTuple):
    code: str
    shape: list[int]
    start: int
    size: int


class Reader:
    """Raises ValueError for a file that is not well formed."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with self._path.open("rb") as file:
            self._read_header(file)

    def tensor(self, name: str) -> Tensor:
        """Mapped, unless it is small. Writing to it does not change the file."""
        with self._path.open("rb") as file:
            if _version(file) != self._version:
                self._read_header(file)
            code, shape, start, size = self.entries[name]
            if code not in _DTYPES:
                reader = f"torch {torch.__version__}" if code in _NAMES else "graphc"
                raise GraphcError(f"{self._path} stores '{name}' as {code}, which {reader} cannot read")
            if sys.platform != "win32" and size >= _SMALLEST_MAPPED and not start % _DTYPES[code].itemsize:
                return _mapped(file, start, size).view(_DTYPES[code]).view(shape)
            tensor = torch.empty(shape, dtype=_DTYPES[code], device="cpu")
            file.seek(start)
            if size and file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != size:
                raise ValueError(f"it ends within '{name}'")
            return tensor

    def headers(self) -> dict[str, tuple[str, tuple[int, ...]]]:
        """The name of each tensor's dtype, and its shape."""
        return {name: (_NAMES.get(each.code, each.code), tuple(each.shape)) for name, each in self.entries.items()}

    def _read_header(self, file: BinaryIO) -> None:
        version, length = _version(file), int.from_bytes(file.read(8), "little")
        if length > _LONGEST_HEADER:
            raise ValueError("it does not start as a .safetensors file does")
        if (end := 8 + length) > (stored := os.fstat(file.fileno()).st_size):
            raise ValueError(f"it has {stored:,} bytes, and ends within its header")
        header = json.loads(file.read(length))
        self.metadata = header.pop(METADATA, None)
        self.entries = {name: _entry(name, entry, end) for name, entry in header.items()}
        for name, entry in sorted(self.entries.items(), key=lambda item: item[1][2:]):
            if entry.start != end:
                raise ValueError(f"'{name}' does not start where the tensor before it ends")
            end += entry.size
        if end != stored:
            raise ValueError(f"it has {stored:,} bytes, and its header describes {end:,}")
        self._version = version


def _version(file: BinaryIO) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns


def _entry(name: str, entry: Mapping[str, Any], base: int) -> _Entry:
    code, shape, (start, stop) = entry["dtype"], list(entry["shape"]), entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (*shape, start, stop)) or stop < start:
        raise ValueError(f"the header gives '{name}' sizes that are not whole numbers")
    if code in _DTYPES and math.prod(shape) * _DTYPES[code].itemsize != stop - start:
        raise ValueError(f"'{name}' is {code}{shape}, but has {stop - start:,} bytes")
    return _Entry(code, shape, base + start, stop - start)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def _mapped(file: BinaryIO, start: int, size: int) -> Tensor:
    # Python's own mmap keeps a file open for each mapping, and a model has more weights than a process may open files.
    before, access = start % mmap.ALLOCATIONGRANULARITY, mmap.PROT_READ | mmap.PROT_WRITE
    address = _libc().mmap(None, before + size, access, mmap.MAP_PRIVATE, file.fileno(), start - before)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    buffer = (ctypes.c_char * size).from_address(address + before)
    weakref.finalize(buffer, _libc().munmap, address, before + size).atexit = False
    return torch.frombuffer(buffer, dtype=torch.uint8)


def write(file: BinaryIO, tensors: Iterable[tuple[str, Tensor]], layout: Layout, metadata: Mapping[str, str]) -> None:
    """The tensors of the layout may come in any order."""
    header: dict[str, Any] = {METADATA: metadata} if metadata else {}
    offset = 0
    for name, (dtype, shape) in sorted(layout.items(), key=lambda item: -item[1][0].itemsize):
        size = math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)
    file.write(len(text).to_bytes(8, "little") + text)
    for name, tensor in tensors:
        start, stop = header.pop(name)["data_offsets"]
        assert tensor.numel() * tensor.itemsize == stop - start, f"'{name}' does not fit the layout"
        flat = tensor.detach().cpu().flatten()
        dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
        file.seek(8 + len(text) + start)
        file.write(dense.view(torch.uint8).numpy().data)
        del tensor, flat, dense  # before the next is made
    assert header.keys() <= {METADATA}, f"{list(header)} were not given"
