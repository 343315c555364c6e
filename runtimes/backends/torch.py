"""Runs a torch artifact."""

from __future__ import annotations

from torch import Tensor

from ..devices import kind_of
from .base import Runtime, missing_cuda_device


class TorchRuntime(Runtime):
    def missing(self, device: str) -> str | None:
        return missing_cuda_device(device) if kind_of(device) == "cuda" else None

    def place(self, tensor: Tensor, device: str) -> Tensor:
        return tensor.to(device)


RUNTIME = TorchRuntime()
