"""Runs a torch artifact."""

from __future__ import annotations

import torch
from torch import Tensor

from ...compiler.manifest import Manifest
from ..devices import kind_of
from .base import Runtime, missing_cuda_device


class TorchRuntime(Runtime):
    def missing(self, device: str) -> str | None:
        return missing_cuda_device(device) if kind_of(device) == "cuda" else None

    def caveats(self, manifest: Manifest, device: str) -> list[str]:
        if kind_of(device) == "cuda" and manifest.data["dtype"] == "float32":
            return ["TF32 was off in this run. In your own process, torch uses it for convolutions by default."]
        return []

    def use_full_float32(self, device: str) -> None:
        super().use_full_float32(device)
        torch.backends.cuda.matmul.allow_tf32 = False
        torch.backends.cudnn.allow_tf32 = False

    def place(self, tensor: Tensor, device: str) -> Tensor:
        return tensor.to(device)


RUNTIME = TorchRuntime()
