"""The elements of an ONNX tensor, wherever they are stored."""

from __future__ import annotations

import math
import os
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto

from ...dtypes import BF16, BOOL, F16, F32, F64, I8, I32, I64, DType
from ...ops.contract.tensors import Array
from ..translate.builder import ForeignDTypeError

DTYPES: dict[int, DType] = {
    TensorProto.FLOAT16: F16,
    TensorProto.BFLOAT16: BF16,
    TensorProto.FLOAT: F32,
    TensorProto.DOUBLE: F64,
    TensorProto.INT8: I8,
    TensorProto.INT32: I32,
    TensorProto.INT64: I64,
    TensorProto.BOOL: BOOL,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class DamagedError(Exception):
    """The file is at fault and not one of its ops, so this passes by the list of unsupported nodes."""


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        name = TensorProto.DataType.Name(code).lower() if code in TensorProto.DataType.values() else code
        raise ForeignDTypeError(f"a spec has no dtype {name}")
    return DTYPES[code]


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


class Store:
    """Reads the tensors of the model at `path`. External data is mapped, so it costs no memory until it is used."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._files: dict[str, Array] = {}

    def raw(self, tensor: TensorProto) -> Array:
        """In the tensor's own dtype."""
        try:
            return self._mapped(tensor) if is_external(tensor) else onnx.numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise DamagedError(f"the tensor '{tensor.name}' {list(tensor.dims)} cannot be read: {error}") from None

    def read(self, tensor: TensorProto) -> tuple[Array, DType]:
        """As a builder takes it: bfloat16 comes as float32."""
        dtype = dtype_of(tensor.data_type)
        array = self.raw(tensor)
        return array.astype(np.float32) if dtype is BF16 else array, dtype

    def _mapped(self, tensor: TensorProto) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        length = math.prod(tensor.dims) * dtype.itemsize
        if min([offset, *tensor.dims]) < 0 or int(entries.get("length", length)) != length:
            raise ValueError(f"it takes {length} bytes, and its external data is given as {entries}")
        if location not in self._files:
            self._files[location] = self._open(location, tensor.name)
        if (size := len(self._files[location])) < offset + length:
            raise DamagedError(
                f"{location} is cut short: it has {size} bytes, and '{tensor.name}' ends at {offset + length}"
            )
        array = self._files[location][offset : offset + length].view(dtype).reshape(tuple(tensor.dims))
        return array if array.flags.aligned else array.copy()

    def _open(self, location: str, name: str) -> Array:
        if self._path is None:
            raise DamagedError(
                f"'{name}' is in the file {location}; import the model by its path, or load its external data first"
            )
        file = Path(os.path.realpath(self._path.parent / location))
        # In a Hugging Face cache the model and its data are both links, into one folder of blobs.
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        if Path(location).is_absolute() or ".." in Path(location).parts or not any(map(file.is_relative_to, folders)):
            raise DamagedError(f"the data of '{name}' is at {location}, which is outside the model's folder")
        if not os.path.isfile(file):
            raise DamagedError(f"the data of '{name}' is in {self._path.parent / location}, which is missing")
        try:
            return np.asarray(np.memmap(file, np.uint8, "c")) if file.stat().st_size else np.zeros(0, np.uint8)
        except OSError as error:
            raise DamagedError(f"{location} cannot be read: {error.strerror}") from None
