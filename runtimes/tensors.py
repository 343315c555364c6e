"""Turns what a user passes into torch tensors of a declared dtype, and tensors into numpy arrays and back."""

from __future__ import annotations

import importlib
import reprlib
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiler.errors import GraphcError, TargetError

if torch.__version__ < "2.3" and int(np.__version__.partition(".")[0]) >= 2:  # pip cannot be told of this rule
    raise TargetError(f"torch {torch.__version__} cannot use numpy {np.__version__}; run: pip install 'numpy<2'")


def as_tensor(given: Any, what: str) -> Tensor:
    """A torch tensor from a tensor, an array or nested lists. It shares the storage where it can."""
    if isinstance(given, Tensor):
        if given.is_meta or given.is_quantized or given.is_nested or given.layout != torch.strided:
            kind = next((kind for kind in ("meta", "quantized", "nested") if getattr(given, f"is_{kind}")), "sparse")
            raise GraphcError(f"{what} is a {kind} tensor, and graphc takes only dense ones with plain values")
        if name_of(given.dtype) not in ("uint16", "uint32", "uint64"):  # torch has few kernels for these
            return given.detach()
        given = given.cpu().numpy()
    try:
        array = np.asarray(given)
        if array.dtype.name == "bfloat16":
            array = array.astype(np.float32)
        if array.dtype.str == "|V2":
            raise TypeError("numpy stores bfloat16 without its type; save it as float32, or in a .safetensors file")
        if array.dtype.kind not in "biuf":
            raise TypeError(_first_stranger(given) or f"its elements are {array.dtype}")
        if array.dtype.kind == "u" and array.dtype.itemsize > 1:
            if array.size and int(array.max()) >= 2**63:
                raise GraphcError(f"{what} holds {array.max()}, which does not fit int64")
            array = array.astype(np.int64)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about read-only arrays, which graphc does not write to
            return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))
    except (TypeError, ValueError, RuntimeError) as error:
        raise GraphcError(f"{what} is not an array of numbers: {error}") from None


def _first_stranger(given: Any, place: tuple[int, ...] = ()) -> str | None:
    """In nested lists, the first element that no dtype holds."""
    if isinstance(given, list):
        return next(filter(None, (_first_stranger(item, (*place, index)) for index, item in enumerate(given))), None)
    if not place or isinstance(given, float) or (isinstance(given, int) and -(2**63) <= given < 2**63):
        return None
    return f"at {list(place)} it holds {'the text ' * isinstance(given, str)}{reprlib.repr(given)}"


def conform(given: Any, dtype: torch.dtype, what: str) -> Tensor:
    """The tensor in that dtype. Floats are rounded; an overflow, or any change to an integer, is an error."""
    tensor = as_tensor(given, what)
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex():
        raise GraphcError(f"{what} is complex, but is declared {name_of(dtype)}")
    if tensor.is_floating_point() and tensor.itemsize == 1:  # float8 can be converted, and little else
        tensor = tensor.float()
    result = tensor.to(dtype)
    if not dtype.is_floating_point:
        lost = (result.to(tensor.dtype) != tensor) | ((result < 0) != (tensor < 0))
    elif not result.numel() or (result.min().isfinite() and result.max().isfinite()):
        return result
    else:
        lost = result.isinf() & tensor.isfinite()
    if lost.any():
        verb = "overflows" if dtype.is_floating_point else "does not fit"
        raise GraphcError(f"{what} holds {tensor[lost][0].item()}, which {verb} {name_of(dtype)}")
    return result


def to_array(tensor: Tensor, *, bits: bool = False) -> Any:
    """A view, if the tensor is on the host. numpy has no bfloat16, so that is ml_dtypes', or with `bits` uint16."""
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy(force=True)
    kind = np.uint16 if bits else importlib.import_module("ml_dtypes").bfloat16
    return tensor.view(torch.int16).numpy(force=True).view(kind)


def to_arrays(tensors: Mapping[str, Tensor], *, bits: bool = False) -> dict[str, Any]:
    return {name: to_array(tensor, bits=bits) for name, tensor in tensors.items()}


def to_tensors(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    """The way back from `to_arrays`."""

    def to_tensor(array: Any) -> Tensor:
        if array.dtype.kind == "V" or array.dtype == np.uint16:  # the two forms of bfloat16
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    return {name: to_tensor(array) for name, array in arrays.items()}


def dtype_of(entry: Any) -> torch.dtype:
    """The dtype of a tensor in a manifest."""
    dtype: torch.dtype = getattr(torch, entry["dtype"])
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
