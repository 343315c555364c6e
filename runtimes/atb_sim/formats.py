"""Storage formats. torch_npu marks the memory of a tensor of rank 5 as NCDHW, and every view of it keeps the mark."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

NCHW, ND, NCDHW = 0, 2, 30

# By the address of the storage object. The weak reference keeps that address from being used again.
_MARKED: dict[int, StorageWeakRef] = {}


def mark_new(tensor: torch.Tensor) -> torch.Tensor:
    """Give its format to a tensor that has just been allocated on the device."""
    if tensor.dim() == 5:
        for key, reference in list(_MARKED.items()):
            if reference.expired():  # type: ignore[no-untyped-call]
                _MARKED.pop(key, None)
        reference = StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]
        _MARKED[reference.cdata] = reference
    return tensor


def format_of(tensor: torch.Tensor) -> int:
    return NCDHW if _MARKED and tensor.untyped_storage()._cdata in _MARKED else ND
