"""One `.bin` file of an ATB dump: lines of `key=value` up to `$End`, and then the elements."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ....compiler.errors import GraphcError
from ..readers import reading

_DTYPES = {
    0: "float32", 1: "float16", 2: "int8", 3: "int32", 4: "uint8", 6: "int16", 7: "uint16", 8: "uint32",
    9: "int64", 10: "uint64", 11: "float64", 12: "bool", 27: "bfloat16",
}  # fmt: skip
_ND, _NCHW, _NZ = 2, 0, 29
_DEVICE, _SIMULATED = "graphc.device", "simulated"
_LONGEST_HEADER = 4096


class Unreadable(Exception):
    """The file gives no tensor. The message completes "N file(s) that ..."."""


@dataclass(frozen=True)
class TensorFile:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int | None
    """Where the elements are. None if the file has none."""
    pointer: str | None
    """The name of the file that has the elements, as `0_1_outtensor0.bin`."""
    simulated: bool

    @classmethod
    def open(cls, path: Path) -> TensorFile:
        with path.open("rb") as file:
            head, end, _ = file.read(_LONGEST_HEADER).partition(b"$End=1\n")
            size = os.fstat(file.fileno()).st_size
        try:
            fields = dict(line.split("=", 1) for line in head.decode("ascii").splitlines())
            layout, code = int(fields["format"]), int(fields["dtype"])
            shape = tuple(int(each) for each in fields["dims"].split(",") if each)
            offset, length = map(int, fields.get("$Object.data", "0,0").split(","))
        except (ValueError, KeyError):
            end = b""
        if not end or min(offset, length, *shape) < 0:
            raise Unreadable("have no valid header")
        if layout not in (_ND, _NCHW):
            raise Unreadable(f"are in the format {'NZ' if layout == _NZ else layout}, and not in ND")
        if not hasattr(torch, dtype := _DTYPES.get(code, "")):
            raise Unreadable(f"have the dtype number {code}, which graphc does not read")
        start = len(head) + len(end) + offset
        if not length or size == start:
            return cls(path, dtype, shape, None, fields.get("data"), False)
        if length != math.prod(shape) * getattr(torch, dtype).itemsize:
            raise Unreadable("state a length that does not fit their dims")
        if size < start + length:
            raise Unreadable("are cut short")
        return cls(path, dtype, shape, start, None, fields.get(_DEVICE) == _SIMULATED)

    def read(self, shape: tuple[int, ...]) -> Tensor:
        """The writer appends to a file that exists, so other bytes may follow the elements."""
        assert self.start is not None
        dtype = getattr(torch, self.dtype)
        found = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8)
        with reading(self.path), self.path.open("rb") as file:
            file.seek(self.start)
            if file.readinto(found.numpy().data) != len(found):
                raise GraphcError(f"{self.path} became shorter while graphc was reading the dump")
        return (found != 0 if dtype is torch.bool else found.view(dtype)).reshape(shape)


def write_simulated(path: Path, tensor: Tensor) -> None:
    """Each file has the mark of the simulator, so that a copy of any part of the dump keeps the mark."""
    code = {name: code for code, name in _DTYPES.items()}[str(tensor.dtype).removeprefix("torch.")]
    fields = {"$Version": "1.0", "$Object.Count": 1, "$Object.Length": tensor.nbytes, "format": _ND, "dtype": code}
    fields |= {"dims": ",".join(map(str, tensor.shape)), _DEVICE: _SIMULATED}
    fields |= {"$Object.data": f"0,{tensor.nbytes}", "$End": 1}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write("".join(f"{key}={value}\n" for key, value in fields.items()).encode())
        file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
